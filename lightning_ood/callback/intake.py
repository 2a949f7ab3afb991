"""From a dataset's batches to blocks of rows with their targets."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor

from lightning_ood.callback.settings import Settings
from lightning_ood.functional.numerics import exact
from lightning_ood.model.reader import Reader
from lightning_ood.model.tasks import with_targets
from lightning_ood.rows import Rows
from lightning_ood.statistics.buffer import Buffer

_BLOCK = 1024


class Intake(ABC):
    """Only a whole block is looked at, so a GPU never waits for the host after each batch."""

    def __init__(self, settings: Settings, reader: Reader) -> None:
        self.settings, self.reader = settings, reader
        self._buffer = Buffer(_BLOCK)
        self._columns: set[str] = set()

    @exact()
    def __call__(self, rows: Rows, batch: Any, ids: Tensor) -> None:
        """Take the first `len(ids)` rows. The rest are a sampler's padding."""
        rows = self.described(rows, batch)[: len(ids)]
        rows = rows.replace(ids=ids.to(rows.any_column.device, non_blocking=True))
        if set(rows.columns) != self._columns:
            self.flush()
            self._columns = set(rows.columns)
        # Maps of logits are blocks already, and need not share a size.
        for block in [rows] if rows.task == "segmentation" else self._buffer.push(rows):
            if len(block):
                self._take(block)

    @exact()
    def flush(self) -> None:
        for block in self._buffer.drain():
            self._take(block)

    def described(self, rows: Rows, batch: Any) -> Rows:
        settings, outputs = self.settings, self.reader.layout.outputs
        has_views = isinstance(batch, tuple | list) and len(batch) > 2
        if rows.task == "embedding" and has_views and settings.get_labels is None:
            return rows
        targets = settings.targets(batch)
        return with_targets(rows, targets, outputs, settings.ood_label, settings.ignore_index)

    @abstractmethod
    def _take(self, block: Rows) -> None: ...
