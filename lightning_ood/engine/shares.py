"""Giving each row of a source to exactly one rank."""

import hashlib
import math
import pickle
import random
import sys
import warnings
import zlib
from collections import defaultdict
from collections.abc import Iterator
from itertools import compress, islice
from numbers import Number
from typing import Any

import numpy as np
import torch
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.data import DistributedSampler

from lightning_ood import distributed
from lightning_ood.engine import loaders
from lightning_ood.engine.data import Source
from lightning_ood.engine.loaders import Selection
from lightning_ood.model.batches import rows_in, tensors_in, texts_in

_SPREAD_ROWS = 16


def seed_for(source: Source, rank: int = 0) -> int:
    """So that a pass repeats exactly, and two random sources never yield the same rows."""
    return zlib.crc32(f"{source.name} {rank}".encode())


def reseed(source: Source, rank: int = 0) -> None:
    seed = seed_for(source, rank)
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def interleaved(start: int, count: int) -> Tensor:
    """Ids for this rank's next rows, as if the ranks took turns, which most samplers do."""
    return torch.arange(start, start + count) * distributed.world_size() + distributed.rank()


def peek(source: Source) -> Any:
    """The first batch, or None. It is the same on ranks that have the same data."""
    reseed(source)
    if not loaders.is_indexed(source.loader):
        return next(iter(loaders.restarted(source.loader)), None)
    everything = Selection.of(source.loader)
    first = everything._replace(units=everything.units[: everything.size])
    return next((batch for batch, _ in first.batches(workers=False)), None)


def spread_rows(source: Source) -> tuple[Any, list[Any]]:
    """What tells this data from other data: which rows it selects, and a few from all over it."""
    if not loaders.is_indexed(source.loader):
        return loaders.length_of(source.loader), [peek(source)]
    reseed(source)
    selection = Selection.of(source.loader).distinct()
    units = selection.units
    few = selection._replace(units=units[:: len(units) // _SPREAD_ROWS + 1], size=1)
    return zlib.crc32(repr(units).encode()), [batch for batch, _ in few.batches(workers=False)]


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
    loader = source.loader
    mark: object = None
    first: list[Tensor] = []
    again = first
    with distributed.together():
        if not loaders.is_indexed(loader):
            mark = digest(peek(source))
        elif not isinstance(loaders.samplers_of(loader)[1], DistributedSampler):
            (texts, first), (texts_again, again) = (_glimpse(source) for _ in range(2))
            shapes = [each.shape for each in first]
            mark = len(loader.dataset), shapes, texts == texts_again and texts
    marks, firsts = zip(*distributed.gathered((mark, first)), strict=True)
    # Augmentation may have a generator of its own. Copies of one row then differ between the ranks
    # as much as they do between two loads, and other rows by more.
    agrees = all(theirs == mark for theirs in marks) and all(
        (ours - theirs).norm() <= 1.3 * (ours - repeated).norm()
        for ours, repeated, theirs in zip(first, again, firsts[0], strict=True)
    )
    return all(distributed.gathered(agrees))


def _glimpse(source: Source) -> tuple[list[str], list[Tensor]]:
    """Of rows from all over a dataset: their text, and some values of each of their fields."""
    reseed(source)
    dataset = source.loader.dataset
    rows = [dataset[n] for n in range(0, len(dataset), len(dataset) // _SPREAD_ROWS + 1)]
    texts: list[str] = []
    fields = defaultdict(list)
    for row in rows:
        parts = apply_to_collection(row, (np.ndarray, Number), _as_numbers, allow_frozen=True)
        apply_to_collection(row, str, texts.append, allow_frozen=True)
        for path, tensor in tensors_in(parts).items():
            values = tensor.detach().cpu().to_dense().flatten().double().nan_to_num(0, 0, 0)
            fields[path].append(pad(values[:: len(values) // 256 + 1], (0, 256))[:256])
    return texts, [torch.cat(values) for values in fields.values()]


def _as_numbers(value: Any) -> Tensor | None:
    array = np.asarray(value)
    return torch.tensor(array.astype(float)) if array.dtype.kind in "biuf" else None


def digest(batch: Any) -> str:
    tensors = (tensor.detach().cpu().to_dense() for tensor in tensors_in(batch).values())
    parts = [tensor.double().numpy().tobytes() for tensor in tensors]
    parts += [text.encode(errors="replace") for text in texts_in(batch) or ()]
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
    units = selection.distinct(source.without).units
    world, rank = (distributed.world_size(), distributed.rank()) if shared else (1, 0)
    batches = _limited(math.ceil(len(units) / world / selection.size), source.limit)
    if (count := batches * selection.size * world) < len(units):
        # Data may be stored class by class.
        in_order = loaders.runs_in_order(source.loader) and not source.calibrates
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
    batches: Iterator[Any] = islice(loaders.restarted(source.loader), limit)
    if source.calibrates and length is not None and limit < length and real is None:
        chosen = set(random.sample(range(length), limit))
        batches = compress(loaders.restarted(source.loader), (n in chosen for n in range(length)))
    for place, batch in enumerate(batches):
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
