"""Models that say yes or no to each of several labels."""

import torch
from torch import Tensor
from torch.nn.functional import softplus

from lightning_ood.detectors import Detector, Energy
from lightning_ood.functional.entropy import categorical_entropy, split_entropy, two_sided
from lightning_ood.rows import Rows
from lightning_ood.tasks.base import Task
from lightning_ood.tasks.classification import are_soft_labels
from lightning_ood.tasks.targets import Clues, Targets


class Multilabel(Task):
    name = "multilabel"

    def matches(self, clues: Clues) -> bool:
        return clues.width == clues.outputs > 1 and clues.zero_one and not are_soft_labels(clues)

    def targets(
        self, given: Tensor, rows: Rows, outputs: int, ood_label: float, ignore_index: int
    ) -> Targets:
        """A single label that has `ignore_index` becomes NaN, and the row's others still count."""
        found = super().targets(given, rows, outputs, ood_label, ignore_index)
        values = found.values.masked_fill(found.values == ignore_index, torch.nan)
        return found.replace(values=values, odd=found.odd & (values > 1).any(1))

    def parse(self, table: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
        return table.to(rows.dtype), (table > 1).any(1)

    def loss(self, rows: Rows, targets: Targets) -> Tensor:
        wrong = (rows.logits > 0) != (targets.values > 0.5)
        known = wrong.float().masked_fill(targets.values.isnan(), torch.nan)
        return known.nanmean(1).where(targets.judged, torch.nan)

    def confidence_detector(self) -> Detector:
        return Energy()

    def energy(self, logits: Tensor) -> Tensor:
        return -softplus(logits).sum(1)

    def entropy(self, rows: Rows, temperature: float) -> Tensor:
        each_label = two_sided(rows.logits[..., None] / temperature)
        return categorical_entropy(each_label.log_softmax(-1)).sum(1)

    def disagreement(self, members: Tensor) -> Tensor:
        return split_entropy(two_sided(members[..., None])).epistemic.sum(1)
