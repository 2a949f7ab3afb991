"""Running the model over a whole source, with each rank on its share."""

import math
import time
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from tqdm.auto import tqdm

from lightning_ood import distributed
from lightning_ood.data.shares import Share, interleaved, seed_for, share_of
from lightning_ood.data.sources import Source
from lightning_ood.engine.core import Engine, naming
from lightning_ood.model.batches import cloned, rows_in
from lightning_ood.model.reader import Reader
from lightning_ood.randomness import seed_accelerator
from lightning_ood.rows import Rows

_CHECK_IN_SECONDS = 2.0


def sweep(
    engine: Engine,
    source: Source,
    reader: Reader,
    consume: Callable[[Rows, Any, Tensor], None],
    share: Share | None = None,
) -> None:
    """Call `consume(rows, batch, ids)` on each batch of this rank's share. All ranks must call."""
    share = share or share_of(source, engine.options.max_stream_rows)
    seed_accelerator(engine.runtime.model_device, seed_for(source, distributed.rank()))
    done = share.start

    def run(batch: Any, ids: Tensor) -> None:
        nonlocal done
        expected, batch = rows_in(batch), transferred(engine, source, batch)
        rows = engine.read(reader, batch)
        consume(rows, batch, ids if len(rows) == expected else interleaved(done, len(rows)))
        done += len(rows)

    walk(engine, source, share, run)


def transferred(engine: Engine, source: Source, batch: Any) -> Any:
    stored = isinstance(source.loader, list | tuple)  # Its batches are reused, so copy them.
    return engine.runtime.transfer(cloned(batch) if stored else batch, source.index)


def walk(
    engine: Engine, source: Source, share: Share, visit: Callable[[Any, Tensor], None]
) -> None:
    """Visit each batch, and sync the ranks every few seconds so that an error on one stops all."""

    def steps() -> Iterator[None]:
        title, hidden = f"OOD: {source.name}", not engine.runtime.shows_progress
        with naming(source):
            for batch, ids in tqdm(share.batches, title, share.length, leave=False, disable=hidden):
                visit(batch, ids)
                yield

    # In lockstep, ranks sync at each batch, and a timer would desync tensor-parallel ranks.
    patience = math.inf if distributed.lockstep.get() else _CHECK_IN_SECONDS
    work, finished = steps(), False
    while True:
        deadline = time.monotonic() + patience
        with distributed.together():
            finished = finished or not any(time.monotonic() > deadline for _ in work)
        if distributed.on_all(finished):
            return
