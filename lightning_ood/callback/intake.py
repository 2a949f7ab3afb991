"""From a dataset's batches to blocks of rows with their targets."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor

from lightning_ood.callback.settings import Settings
from lightning_ood.checks import postponing, settle
from lightning_ood.functional.numerics import exact
from lightning_ood.model.layout import Reader
from lightning_ood.model.tasks import with_targets
from lightning_ood.rows import Buffer, Rows

_BLOCK = 1024


class Intake(ABC):
    """Only a whole block is looked at, so a GPU never waits for the host after each batch."""

    def __init__(self, settings: Settings, reader: Reader) -> None:
        self.settings, self.reader = settings, reader
        self._buffer = Buffer(_BLOCK)
        self._verdicts: dict[str, Tensor] = {}

    def __call__(self, rows: Rows, batch: Any, ids: Tensor) -> None:
        """Take the first `len(ids)` rows. The rest are a sampler's padding."""
        with exact(), postponing(self._verdicts):
            rows = self.described(rows, batch)[: len(ids)]
        rows = rows.replace(ids=ids.to(rows.any_column.device, non_blocking=True))
        # Maps of logits are blocks already, and need not share a size.
        self._take_all([rows] if rows.task == "segmentation" else self._buffer.push(rows))

    def flush(self) -> None:
        self._take_all(self._buffer.drain())

    def described(self, rows: Rows, batch: Any) -> Rows:
        settings, outputs = self.settings, self.reader.layout.outputs
        wanted = rows.task != "embedding" or settings.get_labels or not _has_extras(batch)
        targets = settings.targets(batch) if wanted else None
        return with_targets(rows, targets, outputs, settings.ood_label, settings.ignore_index)

    def _take_all(self, blocks: list[Rows]) -> None:
        for block in blocks:
            settle(self._verdicts)
            if len(block):
                with exact():
                    self._take(block)

    @abstractmethod
    def _take(self, block: Rows) -> None: ...


def _has_extras(batch: Any) -> bool:
    return isinstance(batch, tuple | list) and len(batch) > 2
