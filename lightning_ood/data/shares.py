"""Giving each row of a source to exactly one rank."""

import hashlib
import math
import pickle
import random
import sys
import warnings
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import compress, cycle, islice
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.data import DistributedSampler

from lightning_ood import distributed
from lightning_ood.data import loaders
from lightning_ood.data.loaders import Selection
from lightning_ood.data.sources import Source
from lightning_ood.model.batches import rows_in, tensors_in, texts_in
from lightning_ood.randomness import seed_host

_SPREAD_ROWS = 16


class Share(NamedTuple):
    """The batches that this rank reads in a pass."""

    batches: Iterator[tuple[Any, Tensor]]
    """Each batch, with an id for each of its rows."""
    length: int | None = None
    start: int = 0
    """The number from which rows without an index are counted, so that passes share no ids."""


def seed_for(source: Source, rank: int = 0) -> int:
    """A seed by source and rank, so that passes repeat and two random sources differ."""
    return zlib.crc32(f"{source.name} {rank}".encode())


def reseed(source: Source, rank: int = 0) -> None:
    seed_host(seed_for(source, rank))


def in_turn(places: Tensor) -> Tensor:
    """Global ids for positions on this rank, as if rows were dealt to the ranks in turn."""
    return places * distributed.world_size() + distributed.rank()


def interleaved(start: int, count: int) -> Tensor:
    """Global ids for this rank's `count` rows from position `start`."""
    return in_turn(torch.arange(start, start + count))


def peek(source: Source) -> Any:
    """The first batch, or None. It is the same on ranks that have the same data."""
    reseed(source)
    if not loaders.is_indexed(source.loader):
        return next(iter(loaders.restarted(source.loader)), None)
    everything = Selection.of(source.loader)
    first = everything._replace(units=everything.units[: everything.size])
    return next((batch for batch, _ in first.batches(workers=False)), None)


def spread_rows(source: Source) -> tuple[Any, list[Any]]:
    """What identifies the data: a checksum of its indices, and a few rows from all over it.

    A stream gives its length and its first batch instead.
    """
    if not loaders.is_indexed(source.loader):
        return loaders.length_of(source.loader), [peek(source)]
    reseed(source)
    selection = Selection.of(source.loader).distinct()
    units = selection.units
    few = selection._replace(units=units[:: len(units) // _SPREAD_ROWS + 1], size=1)
    described = units.tobytes() if isinstance(units, np.ndarray) else repr(units).encode()
    return zlib.crc32(described), [batch for batch, _ in few.batches(workers=False)]


def share_of(source: Source, max_stream_rows: int) -> Share:
    """This rank's share of all the source's rows."""
    shared = is_shared(source)
    if not loaders.is_indexed(source.loader):
        return Share(from_stream(source, shared, max_stream_rows))
    return from_selection(source, shared, selected(source, shared))


def is_shared(source: Source) -> bool:
    """Whether every rank has the same data, rather than a shard of its own."""
    if distributed.world_size() == 1:
        return True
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
    their_mark, their_first = distributed.from_rank((mark, first))
    # Augmentation may have a generator of its own. Copies of one row then differ between the ranks
    # as much as they do between two loads, and other rows by more.
    agrees = their_mark == mark and all(
        (ours - theirs).norm() <= 1.3 * (ours - repeated).norm()
        for ours, repeated, theirs in zip(first, again, their_first, strict=True)
    )
    return distributed.on_all(agrees)


def _glimpse(source: Source) -> tuple[list[str], list[Tensor]]:
    """A sample of rows from all over a dataset: their text, and some values of each field."""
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


def selected(source: Source, shared: bool) -> Selection:
    """The rows within the source's limit: all ranks' rows if `shared`, or else this rank's."""
    reseed(source)
    with distributed.together():
        selection = Selection.of(source.loader).distinct(source.without)
    units = selection.units
    if shared and not loaders.covers_dataset(source.loader):  # Its sampler may draw by rank.
        units = distributed.reduced(units, selection.union)
    world = distributed.world_size() if shared else 1
    batches = limited(math.ceil(len(units) / world / selection.size), source.limit)
    if (count := batches * selection.size * world) < len(units):
        # Data may be sorted by class, so shuffled or calibration data is sampled at random.
        in_order = loaders.runs_in_order(source.loader) and not source.calibrates
        lots = random.Random(seed_for(source))
        places = range(count) if in_order else sorted(lots.sample(range(len(units)), count))
        units = loaders.taken(units, places)
    return selection._replace(units=units)


def limited(batches: int, limit: float | None) -> int:
    if limit is None or (isinstance(limit, float) and limit == 1):
        return batches
    return min(batches, limit if isinstance(limit, int) else max(1, int(limit * batches)))


def own_part(selection: Selection, shared: bool) -> Selection:
    turn = slice(distributed.rank(), None, distributed.world_size())
    return selection._replace(units=selection.units[turn]) if shared else selection


def from_selection(source: Source, shared: bool, selection: Selection, start: int = 0) -> Share:
    own = own_part(selection, shared)

    def batches() -> Iterator[tuple[Any, Tensor]]:
        reseed(source, distributed.rank())
        done = start
        for batch, indices in own.batches():
            count = rows_in(batch)
            if isinstance(indices, list) and len(indices) == count and isinstance(indices[0], int):
                yield batch, torch.tensor(indices) if shared else in_turn(torch.tensor(indices))
            else:
                yield batch, interleaved(done, count)
            done += count

    return Share(batches(), own.length, start)


def from_stream(
    source: Source, shared: bool, max_rows: int, wanted: Callable[[Any], bool] | None = None
) -> Iterator[tuple[Any, Tensor]]:
    """This rank's batches of a loader that cannot be indexed, with their rows' ids.

    `wanted` is called on every batch that this rank loads, even those that other ranks will run.
    """
    reseed(source)
    length, world = loaders.length_of(source.loader), distributed.world_size()
    limit = limited(length or source.stream_limit or sys.maxsize, source.limit)
    real = loaders.real_rows(source.loader)
    done, turns = 0, cycle(range(world))
    batches: Iterator[Any] = islice(loaders.restarted(source.loader), limit)
    if source.calibrates and length is not None and limit < length and real is None:
        chosen = set(random.sample(range(length), limit))
        batches = compress(loaders.restarted(source.loader), (n in chosen for n in range(length)))
    for batch in batches:
        if length is None and done * (1 if shared else world) >= max_rows:
            warnings.warn(
                f"Stopped reading {source.name!r} after `max_stream_rows`, {max_rows:,}, as it has "
                "no length and may be endless.",
                stacklevel=2,
            )
            return
        count = rows_in(batch)
        if wanted is None or wanted(batch):
            if not shared:
                kept = count if real is None else min(count, max(0, real - done))
                yield batch, interleaved(done, kept)
            elif next(turns) == distributed.rank():
                yield batch, torch.arange(done, done + count)
        done += count
