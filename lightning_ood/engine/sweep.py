"""Running the model over a whole source, with each rank on its share."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from lightning_ood import distributed
from lightning_ood.engine.data import Source
from lightning_ood.engine.passes import Engine, naming
from lightning_ood.engine.shares import interleaved, seed_for, share_of
from lightning_ood.model.batches import (
    cloned,
    rows_in,
)
from lightning_ood.model.reader import Reader
from lightning_ood.rows import Rows

_CHECK_IN_SECONDS = 2.0


def sweep(
    engine: Engine, source: Source, reader: Reader, consume: Callable[[Rows, Any, Tensor], None]
) -> None:
    """Give `consume` this rank's share of the rows, with their batch and ids. All must call."""
    share, length = share_of(source, engine.options.max_stream_rows)
    if (device := engine.runtime.model_device).type != "cpu":  # For noise made there.
        torch.get_device_module(device).manual_seed(seed_for(source, distributed.rank()))
    stored = isinstance(source.loader, list | tuple)  # Its batches outlive this pass.
    hidden = not engine.runtime.shows_progress

    def work() -> Iterator[None]:
        done = 0
        with naming(source):
            title = f"OOD: {source.name}"
            for batch, ids in tqdm(share, title, length, leave=False, disable=hidden):
                expected = rows_in(batch)
                batch = engine.runtime.transfer(cloned(batch) if stored else batch, source.index)
                rows = engine.read(reader, batch)
                if len(rows) != expected:
                    ids = interleaved(done, len(rows))
                done += len(rows)
                consume(rows, batch, ids)
                yield

    _in_step(work())


def _in_step(work: Iterator[None]) -> None:
    """Do the work, and meet the other ranks every few seconds so that any error ends them all."""
    finished = False
    while True:
        deadline = time.monotonic() + _CHECK_IN_SECONDS
        with distributed.together():
            finished = finished or not any(time.monotonic() > deadline for _ in work)
        if all(distributed.gathered(finished)):
            return
