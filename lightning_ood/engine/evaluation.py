"""Turning each dataset's per-row results into a report with metrics."""

import warnings
from collections.abc import Mapping

import torch
from torch import Tensor

from lightning_ood import distributed
from lightning_ood.data.sources import UNKNOWN, Source
from lightning_ood.detectors.catalogue import COMBINED, NOVELTY, SHIFT
from lightning_ood.engine.core import Engine
from lightning_ood.engine.ranking import add_group_means, add_rankings
from lightning_ood.engine.results import DatasetResults, RowResults, Scored, same_rows
from lightning_ood.engine.scoring import Fitted, score_source
from lightning_ood.functional import augrc, aurc, risk_coverage_curve
from lightning_ood.report.report import PREDICTION, TUNED, Report
from lightning_ood.rows import ID
from lightning_ood.suite.suite import fit_of, wanted_names
from lightning_ood.suite.threshold import Threshold

_MOST_LOGGED_CLASSES = 20


def evaluate(engine: Engine, fitted: Fitted, loaders: list[Source], ood: list[Source]) -> Report:
    """Score every dataset in a pass of our own, and report on the results."""
    results = {source.name: score_source(engine, fitted, source) for source in loaders + ood}
    return report_on(engine, fitted, results, loaders)


def report_on(
    engine: Engine, fitted: Fitted, results: Mapping[str, Scored], loaders: list[Source]
) -> Report:
    """Build the report on every rank. `results` has the `loaders` first, then the OOD sets."""
    suite, layout, task = fitted.suite.to("cpu"), fitted.reader.layout, fitted.reader.task
    names = [source.name for source in loaders]
    datasets = _datasets(results, names)
    whole = {name: found.table for name, found in datasets.items()}
    counted = {name: _untuned(name, table) for name, table in whole.items()}
    report = Report(
        suite,
        scores={name: table.scores for name, table in whole.items()},
        details={name: table.details for name, table in whole.items()},
        measures={name: {} for name in datasets},
        named=[*wanted_names(suite), *layout.extra_scores],
        has_importance=engine.options.feature_importance is not None,
    )
    add_rankings(report, datasets, counted, "sequence" if task.padded else "image")

    # `get_labels` fixes targets that disagree, so it overrides a saved layout's `targets_agree`.
    agree = layout.targets_agree or engine.options.get_labels is not None
    agree = all(distributed.gathered(agree and engine.lessons.targets_agree))
    # Labels such as 10, 20 and 30 are valid classes, but are not indices into the logits.
    are_indices = not suite.profile or bool(suite.profile.classes[-1] < max(1, layout.outputs))
    predicts_classes = are_indices and (agree or not task.softmax)

    calibrated_on = fitted.calibration and fitted.calibration[0].loader
    for name, found in datasets.items():
        _add_flags(report, name)
        if name != ID or calibrated_on is not loaders[0].loader:
            _add_flagged_share(report, name, counted[name], layout.outputs)
        if predicts_classes:
            _add_credibility(report, name, found, is_table=layout.profiled is not None)
        if name in names and task.softmax:
            _add_labelled_credibility(report, name, found)
        report.measures[name] |= task.summary(_means(name, counted[name]), agree)
        if found.previews:
            places = torch.searchsorted(
                whole[name].ids, torch.tensor([p.row for p in found.previews])
            )
            pairs = zip(found.previews, places.tolist(), strict=True)
            report.previews[name] = [preview._replace(row=place) for preview, place in pairs]
    if ID in counted and (loss := counted[ID].loss) is not None:
        if agree and are_indices:
            _add_selective_risk(report, counted[ID].scores[COMBINED], loss)
        else:
            warnings.warn(
                f"The batch's targets are not what the model's {layout.outputs} outputs predict, "
                "so `aurc` and what else compares them is left out. Give them as the step's loss "
                "takes them, with `get_labels=`.",
                stacklevel=2,
            )
    add_group_means(report, [name for name in report.ranked if name not in names])

    # A ranking is several times the size of its scores, so only those to be plotted are kept.
    plotted = {COMBINED, NOVELTY, SHIFT, *report.whole_input, *report.named}
    for name, rankings in report.rankings.items():
        report.rankings[name] = {
            score: each for score, each in rankings.items() if score in plotted
        }
    return report


def _datasets(results: Mapping[str, Scored], loaders: list[str]) -> dict[str, DatasetResults]:
    """The non-empty datasets: the loaders, their `ood_label` rows pooled, then the OOD sets."""
    unknown = DatasetResults()
    for place, name in enumerate(loaders):
        unknown.append(results[name].unknown, place)
    datasets = {name: results[name].known for name in loaders}
    datasets.setdefault(UNKNOWN, unknown)
    datasets |= {name: scored.known for name, scored in results.items() if name not in loaders}
    for name, scored in results.items():
        if not any(scored):
            warnings.warn(f"{name!r} has no rows, so nothing is logged for it.", stacklevel=2)
    return {name: found for name, found in datasets.items() if len(found)}


def _untuned(name: str, table: RowResults) -> RowResults:
    """The rows that metrics may count, which are those that tuning did not learn from."""
    if (tuned := table.details.get(TUNED)) is None:
        return table
    if name != ID and tuned.any():
        warnings.warn(
            f"{int(tuned.sum())} of the {len(table)} rows of {name!r} were tuned on, so its "
            "figures leave them out.",
            stacklevel=2,
        )
    return table[~tuned]


def _add_flags(report: Report, name: str) -> None:
    suite, fit, details = report.suite, fit_of(report.suite), report.details[name]
    if not fit.calibration:
        return
    predicted = details.get(PREDICTION)
    report.p_values[name] = fit.p_value(report.scores[name][COMBINED], COMBINED, predicted)
    # With too few calibration rows, `confidence` and `per_class` raise. A plain alpha only warns.
    if not (fit.can_flag_at(suite.alpha) or suite.confidence or suite.per_class):
        return
    threshold = Threshold.of(fit, suite.alpha, suite.confidence)
    flags = report.flags[name] = threshold(report.p_values[name], predicted)
    report.class_counts[name] = {}
    if predicted is not None and not predicted.is_floating_point():
        counted = ~details.get(TUNED, torch.zeros_like(flags))
        rows, flagged = (predicted[counted].bincount(x) for x in (None, flags[counted].long()))
        present = rows.nonzero()[:, 0].tolist()
        report.class_counts[name] = {c: (int(flagged[c]), int(rows[c])) for c in present}


def _add_flagged_share(report: Report, name: str, counted: RowResults, outputs: int) -> None:
    """Add the flagged share and the drift p-value, unless these are the calibration rows."""
    fit, measures = fit_of(report.suite), report.measures[name]
    if not fit.calibration or not len(counted) or same_rows(counted.scores, fit.calibration):
        return
    if (flags := report.flags.get(name)) is None:
        warnings.warn(
            f"{len(fit.calibration[COMBINED])} calibration rows are too few to flag any row "
            f"at alpha {report.suite.alpha}, so `flagged` is left out.",
            stacklevel=2,
        )
    else:
        tuned = report.details[name].get(TUNED, torch.zeros_like(flags))
        measures["flagged"] = float(flags[~tuned].double().mean())
        if name == ID and outputs <= _MOST_LOGGED_CLASSES:
            for label, (flagged, rows) in report.class_counts[name].items():
                measures[f"flagged_class_{label}"] = flagged / rows
    measures["drift_p_value"] = float(fit.drift_p_value(counted.scores[COMBINED]))


def _add_credibility(report: Report, name: str, found: DatasetResults, is_table: bool) -> None:
    """Add CREDS, and keep its details for plots if features are weighted or a table's columns."""
    if (profile := report.suite.profile) is None:
        return
    if ((predicted := found.by_prediction.among(profile.classes)).counts >= 2).any():
        result = profile.compare(predicted)
        report.measures[name]["creds"] = float(result.score.overall)
        if report.has_importance or (is_table and name != ID):
            report.credibility[name] = result


def _add_labelled_credibility(report: Report, name: str, found: DatasetResults) -> None:
    profile, by_label = report.suite.profile, found.by_label
    if (
        profile
        and (by_label.counts >= 2).any()
        and torch.isin(by_label.classes, profile.classes).all()
    ):
        report.measures[name]["creds_labelled"] = float(profile.compare(by_label).score.overall)


def _means(name: str, table: RowResults) -> dict[str, float]:
    if count := int((~table.finite).sum()):
        warnings.warn(
            f"The model gave NaN or infinite values for {count} rows of {name!r}. They score "
            "infinity, and so count as OOD.",
            stacklevel=2,
        )
    return {key: float(v[table.finite].double().mean()) for key, v in table.measures.items()}


def _add_selective_risk(report: Report, scores: Tensor, loss: Tensor) -> None:
    if (judged := loss.isfinite()).any():
        scores, loss = scores[judged], loss[judged]
        report.measures[ID][f"{COMBINED}/aurc"] = float(aurc(scores, loss))
        report.measures[ID][f"{COMBINED}/augrc"] = float(augrc(scores, loss))
        report.risk_coverage = risk_coverage_curve(scores, loss)
