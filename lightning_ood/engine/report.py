"""From each dataset's results to its metrics."""

import math
import warnings
from collections import defaultdict
from collections.abc import Mapping
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from lightning_ood import distributed
from lightning_ood.credibility import CredibilityResult
from lightning_ood.detectors.catalogue import COMBINED
from lightning_ood.engine.data import ID, UNKNOWN, Source
from lightning_ood.engine.outcome import Outcome, Ranked
from lightning_ood.engine.passes import Engine
from lightning_ood.engine.results import (
    PREDICTION,
    TUNED,
    DatasetResults,
    RowResults,
    Scored,
    same_rows,
)
from lightning_ood.engine.scoring import Fitted, score_source
from lightning_ood.engine.tables import printed
from lightning_ood.functional import augrc, aurc
from lightning_ood.functional.binned import ScoreHistogram
from lightning_ood.functional.intervals import ranking_interval
from lightning_ood.functional.ranking import Ranking, SortedScores
from lightning_ood.suite.suite import fit_of
from lightning_ood.suite.threshold import Threshold

_NO_INTERVAL = math.nan, math.nan
_MOST_LOGGED_CLASSES = 20


class Report:
    """The results of an evaluation, the same on every rank. Print it for a summary.

    Attributes:
        scores: `scores[dataset][detector]`: one a row, in dataset order.
        p_values: `p_values[dataset]` of the combined score, likewise.
    """

    def __init__(
        self, engine: Engine, fitted: Fitted, results: Mapping[str, Scored], loaders: list[Source]
    ) -> None:
        self.suite, self._task = fitted.suite.to("cpu"), fitted.reader.task
        self._outputs = fitted.reader.layout.outputs
        # The remedy is `get_labels`, which outranks what a saved fit remembers.
        agree = fitted.reader.layout.targets_agree or engine.options.get_labels is not None
        self._targets_agree = all(distributed.gathered(agree and engine.lessons.targets_agree))
        names = [source.name for source in loaders]
        self.datasets = _datasets(results, names)
        whole = {name: found.table for name, found in self.datasets.items()}
        self.ids = {name: table.ids for name, table in whole.items()}
        self.outcome = Outcome(
            {name: table.scores for name, table in whole.items()},
            {name: table.details for name, table in whole.items()},
        )
        self.scores, self.p_values = self.outcome.scores, self.outcome.p_values
        self._tables = {name: _untuned(name, table) for name, table in whole.items()}
        self.rankings: dict[str, dict[str, Ranking]] = {}
        self.credibility: dict[str, CredibilityResult] = {}
        self.selective: tuple[Tensor, Tensor] | None = None
        self._metrics: dict[str, dict[str, float]] = defaultdict(
            dict, {n: {} for n in self.datasets}
        )
        calibrated_on = fitted.calibration and fitted.calibration[0].loader
        self._rank()
        for name, found in self.datasets.items():
            self._flag(name, name == ID and calibrated_on is loaders[0].loader)
            self._credit(name, found, labelled=name in names)
            self._describe(name)
        self._select()
        self._average_groups([name for name in self.rankings if name not in names])

    @property
    def metrics(self) -> dict[str, float]:
        """By the callback's log keys without their prefix, such as `svhn/combined/auroc`."""
        flat = [(f"{n}/{key}", v) for n, each in self._metrics.items() for key, v in each.items()]
        if len(dict(flat)) < len(flat):
            raise ValueError(
                "Two results have one key, as both a dataset's and a detector's name hold a '/'. "
                "Rename either."
            )
        return dict(flat)

    @property
    def flagged_by_class(self) -> dict[str, dict[int, float]]:
        """`flagged_by_class[dataset][predicted class]`: the share of its rows that was flagged."""
        return self.outcome.flagged_by_class()

    def table(self, fdr: float | None = None) -> dict[str, np.ndarray]:
        """Every row's results, as columns for `pandas.DataFrame`.

        They are `dataset`, `row`, each score, those of `GuardedModel.explain` and, where it is one
        number, the `label` and the `prediction`.

        Args:
            fdr: Set `is_ood` so that at most this share of the flagged rows is ID, in expectation.
        """
        return self.outcome.table(self.suite, fdr)

    def summary(self) -> dict[str, np.ndarray]:
        """Each detector's figures on each OOD set and group, as columns for `pandas.DataFrame`.

        They are `dataset`, `group`, `detector`, `auroc`, its 95% interval as `auroc_low` and
        `auroc_high`, and `fpr95`. A group's means, and figures over pixels, have no interval.
        """
        return self.outcome.summary()

    def __str__(self) -> str:
        return printed(self._metrics, self.outcome, self.suite.alpha)

    @property
    def _labels_index_logits(self) -> bool:
        """Labels such as 10, 20, 30 make good classes, but no logit can be said to predict them."""
        profile = self.suite.profile
        if self._task.softmax and not self._targets_agree:
            return False
        return not profile or bool(profile.classes[-1] < max(1, self._outputs))

    def _rank(self) -> None:
        if not len(self._tables.get(ID, ())):
            return
        usual = self._tables[ID].scores
        inside, whole = self.datasets[ID], "sequence" if self._task.padded else "image"
        for name, found in self.datasets.items():
            if inside.pixels:
                self._rank_pixels(name, inside, found)
            if name != ID and len(self._tables[name]):
                # Beside a segmenter's figures over pixels stand those over whole images.
                rankings, pixels = self.rankings.setdefault(name, {}), inside.pixels
                for score, values in self._tables[name].scores.items():
                    key = f"{score}_per_{whole}" if score in pixels else score
                    if score not in pixels or score == COMBINED:
                        rankings[key] = SortedScores(usual[score], values).ranking()
        for name, rankings in self.rankings.items():
            for detector, ranking in rankings.items():
                # The pixels of one image are not the independent rows that an interval assumes.
                low, high = _NO_INTERVAL if detector in inside.pixels else ranking_interval(ranking)
                self._note(name, detector, ranking.auroc(), ranking.fpr_at_tpr(0.95), low, high)

    def _note(self, name: str, detector: str, *figures: Tensor | float) -> None:
        auroc, fpr95, low, high = map(float, figures)
        self._metrics[name] |= {f"{detector}/auroc": auroc, f"{detector}/fpr95": fpr95}
        group = name.partition("/")[0] if "/" in name else ""
        row = Ranked(name, group, detector, auroc, low, high, fpr95)
        self.outcome.ranked.setdefault(name, []).append(row)

    def _average_groups(self, sets: list[str]) -> None:
        """Each set counts alike, as in OpenOOD. A group's members are named `group/member`."""
        groups = dict.fromkeys(name.partition("/")[0] for name in sets if "/" in name)
        for group in (each for each in groups if each not in self._metrics):
            members = [name for name in sets if name.startswith(f"{group}/")]
            found = [self._metrics[name] for name in members]
            means = {
                key: fmean(each[key] for each in found)
                for key in found[0]
                if all(key in each for each in found)
            }
            for detector in self.rankings[members[0]]:
                figures = means[f"{detector}/auroc"], means[f"{detector}/fpr95"]
                self._note(group, detector, *figures, *_NO_INTERVAL)
            if "flagged" in means:
                self._metrics[group]["flagged"] = means["flagged"]

    def _rank_pixels(self, name: str, inside: DatasetResults, found: DatasetResults) -> None:
        """OOD pixels are those with `ood_label` or, in another dataset that has none, all."""
        marked = bool(found.pixels[COMBINED].counts[1].any())
        if name == ID and marked:
            self.rankings[UNKNOWN] = {d: each.ranking() for d, each in found.pixels.items()}
        elif name != ID:
            self.rankings[name] = {}
            for detector, (counts, span) in found.pixels.items():
                own = ScoreHistogram(counts if marked else counts.flip(0), span)
                both, span = inside.pixels[detector]
                unmarked = ScoreHistogram(both * torch.tensor([[1], [0]]), span)
                self.rankings[name][detector] = own.merged(unmarked).ranking()

    def _flag(self, name: str, calibrated_on: bool) -> None:
        fit, predicted = fit_of(self.suite), self.outcome.details[name].get(PREDICTION)
        if not fit.calibration:
            return
        p_values = self.p_values[name] = fit.p_value(
            self.scores[name][COMBINED], COMBINED, predicted
        )
        # Too few rows for an explicit request raise an error, and for the usual one a warning.
        if fit.can_flag_at(self.suite.alpha) or self.suite.confidence or self.suite.per_class:
            threshold = Threshold.of(fit, self.suite.alpha, self.suite.confidence)
            self.outcome.flags[name] = threshold(p_values, predicted)
        counted = self._tables[name]
        if calibrated_on or not len(counted) or same_rows(counted.scores, fit.calibration):
            return
        if (flags := self.outcome.flags.get(name)) is None:
            warnings.warn(
                f"{len(fit.calibration[COMBINED])} calibration rows are too few to flag any row "
                f"at alpha {self.suite.alpha}, so `flagged` is left out.",
                stacklevel=2,
            )
        else:
            flags = flags[torch.isin(self.ids[name], counted.ids)]
            self._metrics[name]["flagged"] = float(flags.double().mean())
            if name == ID and self._outputs <= _MOST_LOGGED_CLASSES:
                for label, (flagged, rows) in self.outcome.counts_by_class(name).items():
                    self._metrics[name][f"flagged_class_{label}"] = flagged / rows
        self._metrics[name]["drift_p_value"] = float(fit.drift_p_value(counted.scores[COMBINED]))

    def _credit(self, name: str, found: DatasetResults, labelled: bool) -> None:
        profile, by_label = self.suite.profile, found.by_label
        if profile is None:
            return
        if self._labels_index_logits:
            predicted = found.by_prediction.among(profile.classes)
            if (predicted.counts >= 2).any():
                self.credibility[name] = profile.compare(predicted)
                self._metrics[name]["creds"] = float(self.credibility[name].score.overall)
        all_seen = len(by_label.among(profile.classes).classes) == len(by_label.classes)
        if labelled and self._task.softmax and all_seen and (by_label.counts >= 2).any():
            self._metrics[name]["creds_labelled"] = float(profile.compare(by_label).score.overall)

    def _describe(self, name: str) -> None:
        table = self._tables[name]
        if count := int((~table.finite).sum()):
            warnings.warn(
                f"The model gave NaN or infinite values for {count} rows of {name!r}. They score "
                "infinity, and so count as OOD.",
                stacklevel=2,
            )
        means = {key: float(v[table.finite].double().mean()) for key, v in table.measures.items()}
        self._metrics[name] |= self._task.summary(means, self._targets_agree)

    def _select(self) -> None:
        if ID not in self.datasets or (loss := self._tables[ID].loss) is None:
            return
        if not (self._labels_index_logits and self._targets_agree):
            warnings.warn(
                f"The batch's targets are not what the model's {self._outputs} outputs predict, so "
                "`aurc` and what else compares them is left out. Give them as the step's loss "
                "takes them, with `get_labels=`.",
                stacklevel=2,
            )
        elif (judged := loss.isfinite()).any():
            self.selective = self._tables[ID].scores[COMBINED][judged], loss[judged]
            self._metrics[ID][f"{COMBINED}/aurc"] = float(aurc(*self.selective))
            self._metrics[ID][f"{COMBINED}/augrc"] = float(augrc(*self.selective))


def _untuned(name: str, table: RowResults) -> RowResults:
    """The rows that figures may count, which are those that tuning did not learn from."""
    if (tuned := table.details.get(TUNED)) is None:
        return table
    if name != ID and tuned.any():
        warnings.warn(
            f"{int(tuned.sum())} of the {len(table)} rows of {name!r} were tuned on, so its "
            "figures leave them out.",
            stacklevel=2,
        )
    return table[~tuned]


def _datasets(results: Mapping[str, Scored], loaders: list[str]) -> dict[str, DatasetResults]:
    """Those with rows: the loaders, all of their rows that have `ood_label`, then the rest."""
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


def evaluate(engine: Engine, fitted: Fitted, loaders: list[Source], ood: list[Source]) -> Report:
    """In passes of our own."""
    results = {source.name: score_source(engine, fitted, source) for source in loaders + ood}
    return Report(engine, fitted, results, loaders)
