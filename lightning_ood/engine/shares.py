"""Giving each row of a source to exactly one rank."""

import hashlib
import math
import pickle
import random
import sys
import warnings
import zlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DistributedSampler

from lightning_ood import distributed
from lightning_ood.engine import loaders
from lightning_ood.engine.data import Source
from lightning_ood.engine.loaders import Selection
from lightning_ood.model.batches import first_tensor, tensors_in


def reseed(source: Source, rank: int = 0) -> None:
    """So that a pass repeats exactly, and two random sources never yield the same rows."""
    seed = zlib.crc32(f"{source.name} {rank}".encode())
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def interleaved(start: int, count: int) -> Tensor:
    """Ids for this rank's next rows, as if the ranks took turns, which most samplers do."""
    return torch.arange(start, start + count) * distributed.world_size() + distributed.rank()


def rows_in(batch: Any) -> int:
    """How many rows a batch seems to have: by its first tensor or, as for raw text, its list."""
    if (tensor := first_tensor(batch)) is not None:
        return len(tensor)
    parts = list(batch.values()) if isinstance(batch, Mapping) else batch
    if not isinstance(parts, Sequence) or not parts:
        return 1
    return len(parts[0]) if isinstance(parts[0], list | tuple) else len(parts)


def peek(source: Source) -> Any:
    """The first batch, or None. It is the same on ranks that have the same data."""
    reseed(source)
    if not loaders.is_indexed(source.loader):
        return next(iter(loaders.restarted(source.loader)), None)
    everything = Selection.of(source.loader)
    first = everything._replace(units=everything.units[: everything.size])
    return next((batch for batch, _ in first.batches(workers=False)), None)


def share_of(
    source: Source, max_stream_rows: int
) -> tuple[Iterator[tuple[Any, Tensor]], int | None]:
    """This rank's batches, each with an id for each of its rows, and their number if known."""
    shared = distributed.world_size() == 1 or _is_shared(source)
    if not loaders.is_indexed(source.loader):
        return _from_stream(source, shared, max_stream_rows), None
    selection = _selected(source, shared)
    return _from_selection(source, shared, selection), math.ceil(
        len(selection.units) / selection.size
    )


def _is_shared(source: Source) -> bool:
    """Whether every rank has the same data, rather than a shard of its own."""
    loader, mark = source.loader, None
    with distributed.together():
        if not loaders.is_indexed(loader):
            mark = _digest(peek(source))
        elif not isinstance(loaders.samplers_of(loader)[1], DistributedSampler):
            firsts = set()
            for _ in range(2 if len(loader.dataset) else 0):
                reseed(source)
                firsts.add(_digest(loader.dataset[0]))
            # Augmentation with a generator of its own leaves only the length to go by.
            mark = f"{len(loader.dataset)} {firsts if len(firsts) == 1 else ''}"
    return all(theirs == mark for theirs in distributed.gathered(mark))


def _digest(batch: Any) -> str:
    parts = [
        tensor.detach().cpu().double().numpy().tobytes() for tensor in tensors_in(batch).values()
    ]
    return hashlib.sha256(b"".join(parts) or pickle.dumps(batch)).hexdigest()


def _selected(source: Source, shared: bool) -> Selection:
    reseed(source)
    with distributed.together():
        selection = Selection.of(source.loader)
    if shared and not loaders.covers_dataset(source.loader):  # Its sampler may draw by rank.
        parts = [
            distributed.from_rank(selection.units, each) for each in range(distributed.world_size())
        ]
        selection = selection._replace(units=[unit for part in parts for unit in part])
    units = selection.distinct().units
    world, rank = (distributed.world_size(), distributed.rank()) if shared else (1, 0)
    batches = _limited(math.ceil(len(units) / world / selection.size), source.limit)
    if (count := batches * selection.size * world) < len(units):
        # Data that is to be shuffled may be stored class by class.
        in_order = loaders.runs_in_order(source.loader)
        places = range(count) if in_order else sorted(random.sample(range(len(units)), count))
        units = [units[place] for place in places]
    return selection._replace(units=units[rank::world])


def _limited(batches: int, limit: float | None) -> int:
    if limit is None or (isinstance(limit, float) and limit == 1):
        return batches
    return min(batches, limit if isinstance(limit, int) else max(1, int(limit * batches)))


def _from_selection(
    source: Source, shared: bool, selection: Selection
) -> Iterator[tuple[Any, Tensor]]:
    reseed(source, distributed.rank())
    done = 0
    for batch, indices in selection.batches():
        count = rows_in(batch)
        row_each = (
            isinstance(indices, list) and len(indices) == count and isinstance(indices[0], int)
        )
        yield batch, torch.tensor(indices) if shared and row_each else interleaved(done, count)
        done += count


def _from_stream(source: Source, shared: bool, max_rows: int) -> Iterator[tuple[Any, Tensor]]:
    reseed(source)
    length, world = loaders.length_of(source.loader), distributed.world_size()
    limit = _limited(length or source.stream_limit or sys.maxsize, source.limit)
    real = loaders.real_rows(source.loader)
    done = 0
    for place, batch in enumerate(islice(loaders.restarted(source.loader), limit)):
        if length is None and done * (1 if shared else world) >= max_rows:
            warnings.warn(
                f"Stopped reading {source.name!r} after `max_stream_rows`, {max_rows:,}, as it has "
                "no length and may be endless.",
                stacklevel=2,
            )
            return
        count = rows_in(batch)
        if not shared:
            yield (
                batch,
                interleaved(done, count if real is None else min(count, max(0, real - done))),
            )
        elif place % world == distributed.rank():
            yield batch, torch.arange(done, done + count)
        done += count
