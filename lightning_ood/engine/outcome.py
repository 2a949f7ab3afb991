"""What an evaluation leaves for users to look up, as plain data that can cross processes."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from lightning_ood.detectors.catalogue import COMBINED
from lightning_ood.engine.results import LABEL, PREDICTION, TUNED
from lightning_ood.functional.guarantees import discoveries
from lightning_ood.suite.explanation import explanation
from lightning_ood.suite.suite import DetectorSuite, fit_of
from lightning_ood.suite.threshold import calibration_sizes


class Ranked(NamedTuple):
    """One detector's, on one OOD set or group."""

    dataset: str
    group: str
    detector: str
    auroc: float
    auroc_low: float
    auroc_high: float
    fpr95: float


@dataclass
class Outcome:
    """Each dict is by dataset, and each tensor has an entry for each of its rows."""

    scores: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    details: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    p_values: dict[str, Tensor] = field(default_factory=dict)
    flags: dict[str, Tensor] = field(default_factory=dict)
    ranked: dict[str, list[Ranked]] = field(default_factory=dict)

    def state(self) -> dict[str, Any]:
        """As pairs, since a file gives some keys a meaning."""
        return {name: list(each.items()) for name, each in vars(self).items()}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        outcome = cls(**{name: dict(pairs) for name, pairs in state.items()})
        outcome.ranked = {name: [Ranked(*row) for row in rows] for name, rows in state["ranked"]}
        return outcome

    def table(self, suite: DetectorSuite, fdr: float | None = None) -> dict[str, np.ndarray]:
        fit, counts = fit_of(suite), [len(each[COMBINED]) for each in self.scores.values()]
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
        rows = [row for each in self.ranked.values() for row in each]
        return {
            name: np.array([row[place] for row in rows], object if kind is str else kind)
            for place, (name, kind) in enumerate(Ranked.__annotations__.items())
        }

    def counts_by_class(self, dataset: str) -> dict[int, tuple[int, int]]:
        """How many rows of each predicted class were flagged, and how many there were."""
        details, flags = self.details[dataset], self.flags.get(dataset)
        if flags is None or PREDICTION not in details or details[PREDICTION].is_floating_point():
            return {}
        counted = ~details.get(TUNED, torch.zeros_like(flags))
        classes = details[PREDICTION][counted]
        rows, flagged = classes.bincount(), classes.bincount(flags[counted].long())
        return {c: (int(flagged[c]), int(rows[c])) for c in rows.nonzero()[:, 0].tolist()}

    def flagged_by_class(self) -> dict[str, dict[int, float]]:
        return {
            name: {c: flagged / rows for c, (flagged, rows) in self.counts_by_class(name).items()}
            for name in self.flags
        }


def _joined(datasets: dict[str, dict[str, Tensor]]) -> dict[str, Tensor]:
    parts = list(datasets.values())
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
