"""From a dataset's batches to blocks of rows with their targets."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_ood.engine.options import Options
from lightning_ood.functional.numerics import exact
from lightning_ood.model.reader import Reader
from lightning_ood.rows import Rows, Table
from lightning_ood.statistics.buffer import Buffer
from lightning_ood.tasks.targets import Targets, as_targets

_BLOCK = 1024


@dataclass(frozen=True, eq=False)
class Block(Table):
    rows: Rows
    targets: Targets | None = None
    pictures: Tensor | None = None


class BlockConsumer(ABC):
    """Looks only at whole blocks, so that a GPU need not wait for the host after each batch."""

    def __init__(self, options: Options, reader: Reader) -> None:
        self.options, self.reader, self.task = options, reader, reader.task
        self._buffer = Buffer[Block](_BLOCK)
        self._columns: set[str] = set()

    @exact()
    def __call__(self, rows: Rows, batch: Any, ids: Tensor) -> None:
        """Take the first `len(ids)` rows. The rest are a sampler's padding."""
        block = self.block_of(rows, batch)[: len(ids)]
        ids = ids.to(rows.device, non_blocking=True)
        block = block.replace(rows=block.rows.replace(ids=ids))
        if set(block.columns) != self._columns:
            self.flush()
            self._columns = set(block.columns)
        # Maps of logits are blocks already, and need not share a size.
        for whole in [block] if self.task.dense else self._buffer.push(block):
            if len(whole):
                self._take(whole)

    @exact()
    def flush(self) -> None:
        for block in self._buffer.drain():
            self._take(block)

    def block_of(self, rows: Rows, batch: Any) -> Block:
        options = self.options
        if (found := self.task.find_targets(batch, options.get_labels)) is None:
            return Block(rows)
        targets = self.task.targets(
            as_targets(found).to(rows.device),
            rows,
            self.reader.layout.outputs,
            torch.nan if options.ood_label is None else options.ood_label,
            options.ignore_index,
        )
        return Block(rows.replace(labels=targets.values) if self.task.labelled else rows, targets)

    @abstractmethod
    def _take(self, block: Block) -> None: ...
