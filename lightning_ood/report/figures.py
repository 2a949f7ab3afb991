"""Which figures a report has."""

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from lightning_ood.detectors.catalogue import COMBINED, NOVELTY, SHIFT
from lightning_ood.plots.flags import flagged_by_class_figure, flagged_figure
from lightning_ood.plots.images import as_pixels, heat, images_figure
from lightning_ood.plots.scores import histograms_figure, risk_coverage_figure, roc_figure
from lightning_ood.plots.style import text
from lightning_ood.report.report import PREDICTION, TUNED, Report
from lightning_ood.report.tables import best_first
from lightning_ood.rows import ID
from lightning_ood.suite.explanation import explanation
from lightning_ood.suite.suite import DetectorSuite, fit_of
from lightning_ood.suite.threshold import Threshold

_MOST_NAMED = 6
_FEWEST_OF_A_CLASS = 20  # In a smaller class, one false alarm would look like a fault.


def figures(report: Report) -> dict[str, Figure]:
    """The figures that show no input data, by tag, with the most actionable first."""
    found, alpha = {}, report.suite.alpha
    counted = [name for name in report.flags if "flagged" in report.measures[name]]
    if counted:
        found["flagged"] = flagged_figure(
            {name: _by_cause(report, name) for name in counted}, alpha
        )
    named = (best_first(report, report.named) or report.named)[:_MOST_NAMED]
    if report.scores:
        present = next(iter(report.scores.values()))
        shown = [each for each in (COMBINED, NOVELTY, SHIFT, *named) if each in present]
        found["scores"] = histograms_figure(report.scores, shown, _thresholds(report.suite))
    if report.rankings:
        shown = [COMBINED, *report.whole_input, NOVELTY, SHIFT, *named]
        found["roc"] = roc_figure(report.rankings, shown)
    counts = report.class_counts[ID] if ID in counted else {}
    counts = {label: each for label, each in counts.items() if each[1] >= _FEWEST_OF_A_CLASS}
    if len(counts) > 1:
        found[f"{ID}/flagged_by_class"] = flagged_by_class_figure(counts, alpha)
    if report.risk_coverage:
        found[f"{ID}/risk_coverage"] = risk_coverage_figure(report.risk_coverage)[0]
    for name, result in report.credibility.items():
        found[f"{name}/creds_features"] = _titled(result.plot_features(), name)
        if report.has_importance:
            found[f"{name}/creds_curves"] = _titled(result.plot_curves(), name)
    return found


def input_figures(report: Report) -> dict[str, Figure]:
    """A grid of each dataset's most OOD images."""
    found = {}
    for name, previews in report.previews.items():
        if cells := pictures(report, name):
            rows = [each.row for each in previews]
            captions = list(map(_caption, rows, verdicts(report, name, rows)))
            tag = "most_ood" if previews[0].score_map is None else "score_maps"
            found[f"{name}/{tag}"] = images_figure(cells, captions, f"{name}: the most OOD rows")
    return found


def pictures(report: Report, dataset: str) -> list[list[np.ndarray]]:
    """For each preview, its image and any score map. Empty if the inputs are not images."""
    previews = report.previews[dataset]
    if any(each.kind != "image" for each in previews):
        return []
    usual = [each.content for each in report.previews.get(ID, ()) if each.kind == "image"]
    layers = [as_pixels([each.content for each in previews], usual)]
    if maps := [each.score_map for each in previews if each.score_map is not None]:
        layers.append(heat(maps))
    return [list(cell) for cell in zip(*layers, strict=True)]


def verdicts(report: Report, dataset: str, rows: list[int]) -> list[dict]:
    """For each of these rows, its entries in the report's table."""
    columns = _explained(report, dataset, torch.tensor(rows))
    for name, table in ("p_value", report.p_values), ("is_ood", report.flags):
        columns |= {name: table[dataset][rows].numpy()} if dataset in table else {}
    found = [{name: each.item(row) for name, each in columns.items()} for row in range(len(rows))]
    for verdict, score in zip(found, report.scores[dataset][COMBINED][rows], strict=True):
        if score.isinf():  # The model gave NaN, and so no prediction.
            verdict.pop(PREDICTION, None)
    return found


def predicted(verdict: dict) -> str:
    """The model's prediction as a phrase for a caption, or an empty string."""
    value = verdict.get(PREDICTION)
    if value is None:
        return ""
    return f"predicts {value:.4g}" if isinstance(value, float) else f"predicts class {value}"


def _titled(figure: Figure, dataset: str) -> Figure:
    figure.suptitle(f"{text(dataset)}: {figure.get_suptitle() or 'what has changed most'}")
    return figure


def _explained(report: Report, dataset: str, rows: Tensor) -> dict[str, np.ndarray]:
    scores, details = (
        {name: column[rows] for name, column in each[dataset].items()}
        for each in (report.scores, report.details)
    )
    return explanation(fit_of(report.suite), scores, details)


def _caption(row: int, verdict: dict) -> str:
    cause = verdict.get("cause", "") if verdict.get("is_ood", True) else "not flagged"
    return "\n".join(filter(None, [f"row {row}", predicted(verdict), cause]))


def _by_cause(report: Report, dataset: str) -> dict[str, float]:
    """The share of the rows that was flagged for each cause."""
    flags = report.flags[dataset]
    counted = ~report.details[dataset].get(TUNED, torch.zeros_like(flags))
    causes = _explained(report, dataset, flags & counted)["cause"]
    return {cause: (causes == cause).sum() / int(counted.sum()) for cause in (NOVELTY, SHIFT)}


def _thresholds(suite: DetectorSuite) -> dict[str, float]:
    """The combined score above which a row is flagged, unless that depends on its class."""
    if suite.per_class or not fit_of(suite).can_flag_at(suite.alpha):
        return {}
    level = float(Threshold.of(fit_of(suite), suite.alpha, suite.confidence).levels)
    above = max(1, int(level * (len(suite.calibration[COMBINED]) + 1)))
    return {COMBINED: float(suite.calibration[COMBINED][-above])}
