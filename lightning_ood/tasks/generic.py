"""Any model whose output is not understood. Its features and views are read all the same."""

from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from lightning_ood.detectors import KNN, Detector, Mahalanobis
from lightning_ood.model.batches import rows_in
from lightning_ood.model.layout import Layout, Reading
from lightning_ood.model.trace import Prediction, Trace
from lightning_ood.rows import Rows
from lightning_ood.statistics.sampling import SMALL_BANK
from lightning_ood.tasks.base import Task
from lightning_ood.tasks.targets import Targets


def distances() -> list[Detector]:
    """The default detectors for features without classes, whose norms matter too."""
    return [Mahalanobis(0.01), KNN(normalize=False, bank_size=SMALL_BANK)]


class Generic(Task):
    """The fallback when no other task matches."""

    name = "generic"
    has_logits = predicts = False

    def locate(self, layout: Layout, prediction: Prediction, trace: Trace) -> None:
        pass

    def read(self, reading: Reading) -> Rows:
        return Rows(self, features=reading.features)

    def find_targets(self, batch: Any, get_labels: Callable[[Any], Any] | None) -> Any:
        """The targets if they have one entry for each row. They only mark OOD or ignored rows."""
        with suppress(ValueError):
            found = super().find_targets(batch, get_labels)
            if isinstance(found, Tensor) and found.shape[:1] == (rows_in(batch),):
                return found
        return None

    def targets(
        self, given: Tensor, rows: Rows, outputs: int, ood_label: float, ignore_index: int
    ) -> Targets:
        never = torch.zeros(len(rows), dtype=torch.bool, device=given.device)
        if len(given) != len(rows) or not given.numel():
            return Targets(never, never, never, never)
        table = given.reshape(len(given), -1)
        return Targets(never, (table == ood_label).all(1), (table == ignore_index).all(1), never)

    def default_detectors(self, available: Collection[str]) -> list[Detector]:
        return distances() if "features" in available else []
