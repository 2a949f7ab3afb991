"""Encoders, of which only the features are read."""

from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor

from lightning_ood.model.layout import Layout, Reading
from lightning_ood.model.trace import Prediction, Trace
from lightning_ood.rows import Rows
from lightning_ood.tasks.base import Task
from lightning_ood.tasks.targets import Clues


class Embedding(Task):
    name = "embedding"
    labelled, predicts = True, False

    def matches(self, clues: Clues) -> bool:
        if clues.labelled or clues.named_logits or clues.over_vocabulary:
            return False
        return clues.link is None and clues.prediction.ndim in (2, 3)

    def locate(self, layout: Layout, prediction: Prediction, trace: Trace) -> None:
        if trace.named_heads:
            layout.set_heads(prediction.calls, trace.calls)
        elif layout.layer is None:
            layout.output = prediction.path, "identity"

    def read(self, reading: Reading) -> Rows:
        return Rows(self, features=reading.features)

    def find_targets(self, batch: Any, get_labels: Callable[[Any], Any] | None) -> Any:
        """Class labels only, as an encoder's batch may hold anything, such as augmented copies."""
        if get_labels is None and isinstance(batch, tuple | list) and len(batch) > 2:
            return None
        found = super().find_targets(batch, get_labels)
        are_classes = isinstance(found, Tensor) and found.ndim == 1
        return found if are_classes and not found.is_floating_point() else None

    def target_widths(self, outputs: int) -> Collection[int]:
        return (1,)

    def parse(self, table: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
        return table[:, 0].long(), table.new_zeros(len(table)).bool()
