"""Models that choose one class for each input."""

from collections.abc import Collection

import torch
from torch import Tensor

from lightning_ood.checks import are_probabilities
from lightning_ood.rows import Rows
from lightning_ood.tasks.base import Task
from lightning_ood.tasks.targets import Clues, Targets


def are_soft_labels(clues: Clues) -> bool:
    return clues.link != "sigmoid" and bool(are_probabilities(clues.targets).all())


class Multiclass(Task):
    name = "multiclass"
    softmax = labelled = True

    def matches(self, clues: Clues) -> bool:
        if not clues.labelled:
            return clues.link in ("softmax", "log_softmax")
        if clues.width == 1 < clues.outputs:
            # With float targets, the outputs may be a mean and a variance, or quantiles of a count.
            if clues.targets.is_floating_point():
                return (
                    clues.whole and clues.outputs > 2 and not (clues.targets >= clues.outputs).any()
                )
            return True
        return clues.width == clues.outputs > 1 and are_soft_labels(clues)

    def target_widths(self, outputs: int) -> Collection[int]:
        return 1, outputs

    def parse(self, table: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
        values = table.to(rows.dtype)
        if table.shape[1] > 1:
            return values.argmax(1), ~are_probabilities(values)
        # A negative label usually marks an OOD row, which must not pass for one more ID class.
        return table[:, 0].long(), (values[:, 0] < 0) | (values[:, 0].frac() != 0)

    def prediction(self, rows: Rows) -> Tensor:
        return rows.predicted

    def loss(self, rows: Rows, targets: Targets) -> Tensor:
        return (rows.predicted != targets.values).float().where(targets.judged, torch.nan)


class Binary(Multiclass):
    name = "binary"

    def matches(self, clues: Clues) -> bool:
        return clues.width == clues.outputs == 1 and clues.zero_one

    def target_widths(self, outputs: int) -> Collection[int]:
        return (1,)

    def parse(self, table: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
        values = table[:, 0].to(rows.dtype)
        return (values > 0.5).long(), ~(values.abs() <= 1)
