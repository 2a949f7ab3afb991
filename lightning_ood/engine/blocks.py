"""Regrouping a dataset's batches into large blocks of rows, with their targets."""

import zlib
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_ood.engine.options import Options
from lightning_ood.engine.previews import Excerpts
from lightning_ood.functional.numerics import exact
from lightning_ood.model.batches import first_tensor, tensors_in, texts_in
from lightning_ood.model.layout import Layout
from lightning_ood.model.reader import Reader
from lightning_ood.rows import Rows, Table
from lightning_ood.statistics.buffer import Buffer
from lightning_ood.statistics.sampling import row_hashes
from lightning_ood.tasks.targets import Targets, as_targets

_BLOCK = 1024


@dataclass(frozen=True, eq=False)
class Block(Table):
    rows: Rows
    targets: Targets | None = None
    excerpts: Excerpts | None = None


class BlockConsumer(ABC):
    """Buffers batches into blocks, so that a GPU need not sync with the host after each batch."""

    hashes = False
    """Whether rows need a hash of their input, to recognise inputs that were seen before."""

    def __init__(self, options: Options, reader: Reader) -> None:
        self.options, self.reader, self.task = options, reader, reader.task
        self._buffer = Buffer[Block](_BLOCK)
        self._columns: set[str] = set()

    @exact()
    def __call__(self, rows: Rows, batch: Any, ids: Tensor) -> None:
        """Take the first `len(ids)` rows. The rest are a sampler's padding."""
        block = self.block_of(rows, batch)[: len(ids)]
        hashes = _input_hashes(rows, batch, self.reader.layout)[: len(ids)] if self.hashes else None
        ids = ids.to(rows.device, non_blocking=True)
        block = block.replace(rows=block.rows.replace(ids=ids, hashes=hashes))
        if set(block.columns) != self._columns:
            self.flush()
            self._columns = set(block.columns)
        # A dense task's batch is already a block, and its logit maps may differ in size.
        for whole in [block] if self.task.dense else self._buffer.push(block):
            if len(whole):
                self._take(whole)

    @exact()
    def flush(self) -> None:
        for block in self._buffer.drain():
            self._take(block)

    def block_of(self, rows: Rows, batch: Any) -> Block:
        options = self.options
        if (found := self.reader.find_targets(batch, options.get_labels)) is None:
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


def _input_hashes(rows: Rows, batch: Any, layout: Layout) -> Tensor:
    """Hash each row's input where possible, as the model's rounding varies with the batch."""
    arguments = layout.call and layout.call.arguments(batch)
    named = tensors_in(arguments) if arguments else {"": first_tensor(batch)}
    given = [each for path, each in named.items() if "mask" not in path or len(named) == 1]
    inputs = [each for each in given if each is not None and each.ndim and each.numel()]
    texts, are_flat = texts_in(batch), all(each.ndim == 1 for each in inputs)
    if are_flat and texts is not None and len(texts) == len(rows):
        hashes = torch.tensor([zlib.crc32(text.encode(errors="replace")) for text in texts])
    elif are_flat or layout.listed or any(x.is_sparse or len(x) != len(rows) for x in inputs):
        hashes = row_hashes(rows.first_column.bfloat16())
    else:
        first, *others = inputs
        if layout.padding is not None:
            first = _rounded(first - int(layout.padding.pad or 0))
        hashes = row_hashes(first)
        for each in others:
            hashes = hashes * 31 + row_hashes(_rounded(each)).to(hashes.device)
    return hashes.to(rows.device, non_blocking=True)


def _rounded(inputs: Tensor) -> Tensor:
    """Zero-pad rows to a multiple of 256, so a hash does not depend on the batch's padding."""
    flat = inputs.reshape(len(inputs), -1)
    return pad(flat, (0, -flat.shape[1] % 256))
