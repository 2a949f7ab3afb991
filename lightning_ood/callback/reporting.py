"""From each dataset's findings to its metrics."""

import warnings
from collections.abc import Mapping

import torch
from torch import Tensor

from lightning_ood.callback.findings import Findings, same_rows
from lightning_ood.callback.keeper import Ready
from lightning_ood.callback.settings import ID, UNKNOWN
from lightning_ood.credibility import CredibilityResult
from lightning_ood.detectors.catalogue import COMBINED
from lightning_ood.functional import augrc, aurc, drift_p_value
from lightning_ood.functional.binned import ScoreHistogram
from lightning_ood.functional.ranking import Ranking, SortedScores


class Report:
    """Everything that is logged, plotted or printed. It is the same on every rank.

    Args:
        findings: For each loader or key of `ood_data`, its ID rows and its `ood_label` rows.
        loaders: The names of the Trainer's own.
        calibrated_on_id: `id` is the calibration data, by which its own p-values are set.
    """

    def __init__(
        self,
        ready: Ready,
        findings: Mapping[str, tuple[Findings, Findings]],
        loaders: list[str],
        calibrated_on_id: bool,
    ) -> None:
        self.suite, self.layout = ready.suite.to("cpu"), ready.reader.layout
        self.datasets = {name: findings[name][0] for name in loaders}
        if loaders:
            unknown = Findings(findings[ID][0].detectors)
            for place, name in enumerate(loaders):
                unknown.append(findings[name][1], place)
            self.datasets.setdefault(UNKNOWN, unknown)
        self.datasets |= {name: pair[0] for name, pair in findings.items() if name not in loaders}
        for name in findings:
            if not len(findings[name][0]) + len(findings[name][1]):
                warnings.warn(f"{name!r} has no rows, so nothing is logged for it.", stacklevel=2)
        self.datasets = {name: found for name, found in self.datasets.items() if len(found)}
        self._tables = {name: found.table for name, found in self.datasets.items()}
        self.scores = {
            name: found.scores_in(self._tables[name]) for name, found in self.datasets.items()
        }
        self.p_values: dict[str, Tensor] = {}
        self.rankings: dict[str, dict[str, Ranking]] = {}
        self.credibility: dict[str, CredibilityResult] = {}
        self.selective: tuple[Tensor, Tensor] | None = None
        self.metrics: dict[str, dict[str, float]] = {name: {} for name in self.datasets}
        profile = self.suite.profile
        # Labels such as 10, 20, 30 make good classes, but no logit can be said to predict them.
        self._labels_index_logits = not profile or profile.classes[-1] < max(1, self.layout.outputs)
        self._rank()
        for name, found in self.datasets.items():
            self._warn_of_non_finite(name)
            self._flag(name, calibrated_on_id and name == ID)
            self._credit(name, found, labelled=name in loaders)
            self._describe(name)
        self._select()

    @property
    def alpha(self) -> float | None:
        """None where there are too few calibration rows for any row to be flagged."""
        rows = len(self.suite.calibration.get(COMBINED, ()))
        return self.suite.alpha if self.suite.alpha >= 1 / (rows + 1) else None

    def flat_metrics(self, prefix: str) -> dict[str, float]:
        return {
            f"{prefix}/{name}/{key}": value
            for name, each in self.metrics.items()
            for key, value in each.items()
        }

    def _rank(self) -> None:
        if ID not in self.datasets:
            return
        inside = self.datasets[ID]
        for name, found in self.datasets.items():
            if inside.pixels:
                self._rank_pixels(name, inside, found)
            elif name != ID:
                self.rankings[name] = {
                    detector: SortedScores(self.scores[ID][detector], scores).ranking()
                    for detector, scores in self.scores[name].items()
                }
        for name, rankings in self.rankings.items():
            for detector, ranking in rankings.items():
                self.metrics.setdefault(name, {})[f"{detector}/auroc"] = float(ranking.auroc())
                self.metrics[name][f"{detector}/fpr95"] = float(ranking.fpr_at_tpr(0.95))

    def _rank_pixels(self, name: str, inside: Findings, found: Findings) -> None:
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

    def _warn_of_non_finite(self, name: str) -> None:
        if count := int((~self._tables[name].columns["usable"]).sum()):
            warnings.warn(
                f"The model gave NaN or infinite values for {count} rows of {name!r}. They score "
                "infinity, and so count as OOD.",
                stacklevel=2,
            )

    def _flag(self, name: str, calibrated_on: bool) -> None:
        scores, calibration = self.scores[name], self.suite.calibration
        if not calibration:
            return
        self.p_values[name] = self.suite.p_value_of(scores[COMBINED])
        if calibrated_on or same_rows(scores, calibration):
            return
        if self.alpha is None:
            warnings.warn(
                f"{len(calibration[COMBINED])} calibration rows are too few to flag any row at "
                f"alpha {self.suite.alpha}, so `flagged` is left out.",
                stacklevel=2,
            )
        else:
            self.metrics[name]["flagged"] = float(
                (self.p_values[name] <= self.alpha).double().mean()
            )
        drift = drift_p_value(scores[COMBINED], calibration[COMBINED])
        self.metrics[name]["drift_p_value"] = float(drift)

    def _credit(self, name: str, found: Findings, labelled: bool) -> None:
        profile = self.suite.profile
        if profile is None:
            return
        if self._labels_index_logits:
            predicted = found.by_prediction.among(profile.classes)
            if (predicted.counts >= 2).any():
                self.credibility[name] = profile.compare(predicted)
                self.metrics[name]["creds"] = float(self.credibility[name].score.overall)
        by_label = found.by_label
        all_seen = len(by_label.among(profile.classes).classes) == len(by_label.classes)
        if (
            labelled
            and self.layout.task != "embedding"
            and all_seen
            and (by_label.counts >= 2).any()
        ):
            self.metrics[name]["creds_labelled"] = float(profile.compare(by_label).score.overall)

    def _describe(self, name: str) -> None:
        table = self._tables[name][self._tables[name].columns["usable"]]
        if "entropy" in table:
            self.metrics[name]["entropy"] = float(table.columns["entropy"].double().mean())
        if "surprise" in table:
            self.metrics[name]["typicality"] = float(
                table.columns["surprise"].double().mean().abs()
            )

    def _select(self) -> None:
        if ID not in self.datasets or "loss" not in (table := self._tables[ID]):
            return
        if not self._labels_index_logits:
            warnings.warn(
                f"The labels go beyond the model's {self.layout.outputs} outputs, so `aurc` and "
                "`creds` are left out. Map them to output indices with `get_labels=`.",
                stacklevel=2,
            )
            return
        loss = table.columns["loss"]
        if (judged := table.columns["judged"] & loss.isfinite()).any():
            self.selective = self.scores[ID][COMBINED][judged], loss[judged]
            self.metrics[ID][f"{COMBINED}/aurc"] = float(aurc(*self.selective))
            self.metrics[ID][f"{COMBINED}/augrc"] = float(augrc(*self.selective))
