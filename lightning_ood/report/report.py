"""The results of an evaluation, as data that outlives the model and can cross processes."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_ood.credibility import CredibilityResult
from lightning_ood.detectors.catalogue import COMBINED
from lightning_ood.functional.guarantees import discoveries
from lightning_ood.functional.ranking import Ranking
from lightning_ood.functional.selective import RiskCoverage
from lightning_ood.report.tables import printed
from lightning_ood.suite import storage
from lightning_ood.suite.explanation import explanation
from lightning_ood.suite.suite import DetectorSuite, fit_of
from lightning_ood.suite.threshold import calibration_sizes

if TYPE_CHECKING:
    from matplotlib.figure import Figure

LABEL, PREDICTION, TUNED = "label", "prediction", "tuned_on"
PreviewKind = Literal["image", "text", "tokens", "table"]


class Ranked(NamedTuple):
    """How well one score tells one OOD set, or a group of them, from the ID rows."""

    dataset: str
    group: str
    detector: str
    auroc: float
    auroc_low: float
    auroc_high: float
    fpr95: float


class Preview(NamedTuple):
    """One row's input, cut down to what a report shows."""

    row: int
    score: float
    kind: PreviewKind
    content: Any
    """A thumbnail `[channels, height, width]`, a string, token ids, or a table's values."""
    score_map: Tensor | None = None


@dataclass(eq=False, repr=False)
class Report:
    """The results of an evaluation, the same on every rank. Print it for a summary.

    Attributes:
        suite: The fit that gave these results.
        scores: `scores[dataset][detector]` has one score for each row, in dataset order.
        p_values: `p_values[dataset]` has the p-values of the combined score, in the same order.
    """

    suite: DetectorSuite
    scores: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    p_values: dict[str, Tensor] = field(default_factory=dict)

    # The other fields serve tables and figures. Each dict is keyed by dataset.
    details: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    flags: dict[str, Tensor] = field(default_factory=dict)
    class_counts: dict[str, dict[int, tuple[int, int]]] = field(default_factory=dict)
    measures: dict[str, dict[str, float]] = field(default_factory=dict)
    ranked: dict[str, dict[str, Ranked]] = field(default_factory=dict)
    rankings: dict[str, dict[str, Ranking]] = field(default_factory=dict)
    credibility: dict[str, CredibilityResult] = field(default_factory=dict)
    previews: dict[str, list[Preview]] = field(default_factory=dict)
    risk_coverage: RiskCoverage | None = None
    named: list[str] = field(default_factory=list)  # The scores that the user asked for by name.
    whole_input: list[str] = field(default_factory=list)  # The per-input key of a `combined` map.
    has_importance: bool = False  # The user gave `feature_importance`, so wants CREDS plots.

    @property
    def metrics(self) -> dict[str, float]:
        """Each metric under the callback's log key less its prefix, as `svhn/combined/auroc`."""
        flat = [(f"{n}/{key}", v) for n, each in self.measures.items() for key, v in each.items()]
        if len(dict(flat)) < len(flat):
            raise ValueError(
                "Two results have one key, as both a dataset's and a detector's name hold a '/'. "
                "Rename either."
            )
        return dict(flat)

    @property
    def flagged_by_class(self) -> dict[str, dict[int, float]]:
        """`flagged_by_class[dataset][predicted class]`: the share of its rows that was flagged."""
        return {
            name: {c: flagged / rows for c, (flagged, rows) in counts.items()}
            for name, counts in self.class_counts.items()
        }

    def table(self, fdr: float | None = None) -> dict[str, np.ndarray]:
        """Every row's results, as columns for `pandas.DataFrame`.

        The columns are `dataset`, `row`, each score, the columns of `GuardedModel.explain` and,
        if the model predicts one number for each row, `label` and `prediction`.

        Args:
            fdr: Set `is_ood` so that at most this share of the flagged rows is ID, in expectation.
        """
        fit, counts = fit_of(self.suite), [len(each[COMBINED]) for each in self.scores.values()]
        scores, details = _joined(self.scores), _joined(self.details)
        table = {
            "dataset": np.repeat(np.array(list(self.scores), dtype=object), counts),
            "row": np.concatenate([np.arange(count) for count in counts]),
        }
        table |= {name: each.numpy() for name, each in scores.items()}
        if self.p_values:
            table["p_value"] = np.concatenate(list(self.p_values.values()))
        if fdr is not None:
            rows = int(calibration_sizes(fit).max())
            table["is_ood"] = discoveries(torch.from_numpy(table["p_value"]), fdr, rows).numpy()
        elif self.flags:
            table["is_ood"] = np.concatenate(list(self.flags.values()))
        if LABEL in details and details[LABEL].isfinite().all():
            details[LABEL] = details[LABEL].to(details[PREDICTION].dtype)
        reasons = explanation(fit, scores, details)
        return table | {name: each for name, each in reasons.items() if name not in table}

    def summary(self) -> dict[str, np.ndarray]:
        """Each detector's metrics on each OOD set and group, as columns for `pandas.DataFrame`.

        The columns are `dataset`, `group`, `detector`, `auroc`, its 95% interval as `auroc_low` and
        `auroc_high`, and `fpr95`. For a group's means and for pixel metrics the interval is NaN.
        """
        rows = [row for each in self.ranked.values() for row in each.values()]
        return {
            name: np.array([row[place] for row in rows], object if kind is str else kind)
            for place, (name, kind) in enumerate(Ranked.__annotations__.items())
        }

    def figures(self) -> dict[str, "Figure"]:
        """The report's Matplotlib figures by tag, with the most actionable first."""
        from lightning_ood.report.figures import figures, input_figures

        return figures(self) | input_figures(self)

    def save(self, path: storage.Path, tokenizer: Any = None) -> None:
        """Write one self-contained HTML page, which includes the most OOD inputs themselves.

        Args:
            path: A local path, or any that fsspec knows.
            tokenizer: Turns token ids into text with its `decode`, if the data held no text.
        """
        from lightning_ood.report.figures import figures
        from lightning_ood.report.page import page

        storage.write_bytes(path, page(self, figures(self), tokenizer))

    def __repr__(self) -> str:
        return printed(self)


def _joined(datasets: dict[str, dict[str, Tensor]]) -> dict[str, Tensor]:
    parts = list(datasets.values())
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
