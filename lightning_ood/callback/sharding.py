"""Giving each row of a source to exactly one rank."""

import hashlib
import math
import random
import warnings
import zlib
from collections.abc import Iterable, Iterator, Sized
from copy import copy, deepcopy
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    WeightedRandomSampler,
)

from lightning_ood.callback.sources import Source
from lightning_ood.model.batches import first_tensor, tensors_in
from lightning_ood.statistics import ranks


def reseed(source: Source, rank: int = 0) -> None:
    """So that a pass repeats exactly, and two random sources never yield the same rows."""
    seed = zlib.crc32(f"{source.name} {rank}".encode())
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def is_indexed(loader: Any) -> bool:
    """Whether we can load any rows of it that we choose."""
    return (
        isinstance(loader, DataLoader)
        and type(loader).__iter__ is DataLoader.__iter__
        and not isinstance(loader.dataset, IterableDataset)
    )


def samplers_of(loader: Any) -> tuple[Any, Any]:
    """The batch sampler, and the sampler under it with the wrapper for ranks taken off."""
    batches = getattr(loader, "batch_sampler", None)
    batches = getattr(batches, "_batch_sampler", batches)  # As `trainer.predict` wraps it.
    return batches, getattr(batches, "sampler", getattr(loader, "sampler", None))


def _unwrapped(sampler: Any) -> Any:
    """The user's own sampler, from under Lightning's wrapper for several ranks."""
    return getattr(getattr(sampler, "dataset", None), "_sampler", sampler)


def runs_in_order(loader: Any) -> bool:
    """Whether a row's place in the Trainer's own pass over it tells its place in the data."""
    batches, sampler = samplers_of(loader)
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return True
    if type(batches) is not BatchSampler:
        return batches is None and type(sampler) is SequentialSampler
    inner = _unwrapped(sampler)
    plain = type(inner) in (SequentialSampler, DistributedSampler)
    return plain and not getattr(sampler, "shuffle", False)


def real_rows(loader: Any) -> int | None:
    """How many of this rank's rows come before the copies that pad it. None without padding."""
    _, sampler = samplers_of(loader)
    if not isinstance(sampler, DistributedSampler):
        return None
    total = min(len(sampler.dataset), sampler.total_size)  # type: ignore[arg-type]
    return len(range(sampler.rank, total, sampler.num_replicas))


def interleaved(start: int, count: int) -> Tensor:
    """Ids for this rank's next rows, as if the ranks took turns, which most samplers do."""
    return torch.arange(start, start + count) * ranks.world_size() + ranks.rank()


def _indices(sampler: Any) -> list[Any]:
    """Every index that a sampler can draw, without advancing it."""
    sampler = _unwrapped(sampler)
    if type(sampler) in (SequentialSampler, RandomSampler):
        return list(range(len(sampler.data_source)))
    if type(sampler) is DistributedSampler:
        return list(range(len(sampler.dataset)))  # type: ignore[arg-type]
    if isinstance(sampler, WeightedRandomSampler):
        return sampler.weights.nonzero()[:, 0].tolist()
    return [each.tolist() if hasattr(each, "tolist") else each for each in _detached(sampler)]


def _detached(sampler: Any) -> Any:
    """A copy with its own random generator, so that drawing from it leaves training alone."""
    twin = copy(sampler)
    for name, value in getattr(twin, "__dict__", {}).items():
        if isinstance(value, torch.Generator):
            setattr(twin, name, value.clone_state())
        elif isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
            setattr(twin, name, deepcopy(value))
        elif name == "sampler":
            twin.sampler = _detached(_unwrapped(value))
    return twin


def _rebuilt(loader: DataLoader, workers: bool = True, **sampling: Any) -> DataLoader:
    """A new loader, since a pass over the live one would disturb its workers and generator."""
    if workers and loader.num_workers:
        names = ("num_workers", "worker_init_fn", "multiprocessing_context", "prefetch_factor")
        sampling |= {name: getattr(loader, name) for name in names}
    return DataLoader(
        loader.dataset, collate_fn=loader.collate_fn, pin_memory=loader.pin_memory, **sampling
    )


def _stream(loader: Any) -> Iterable[Any]:
    plain = isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__
    return _rebuilt(loader, batch_size=loader.batch_size) if plain else loader


def _batches(loader: DataLoader) -> tuple[list[Any], int | None]:
    """The indices and the batch size or, where the user's sampler decides, whole batches."""
    batches, sampler = samplers_of(loader)
    if type(batches) is BatchSampler:
        return _indices(sampler), batches.batch_size
    if batches is None:
        return _indices(sampler), None
    return [list(batch) for batch in _detached(batches)], None


def _loading(
    loader: DataLoader, units: list[Any], size: int | None, workers: bool = True
) -> DataLoader:
    if loader.batch_sampler is None:
        return _rebuilt(loader, workers, sampler=units, batch_size=None)
    batches = (
        [units[start : start + size] for start in range(0, len(units), size)] if size else units
    )
    return _rebuilt(loader, workers, batch_sampler=batches)


def peek(source: Source) -> Any:
    """The first batch, or None. It is the same on ranks that have the same data."""
    reseed(source)
    if not is_indexed(source.loader):
        return next(iter(_stream(source.loader)), None)
    units, size = _batches(source.loader)
    return next(iter(_loading(source.loader, units[: size or 1], size, workers=False)), None)


def _digest(batch: Any) -> str:
    parts = [tensor.cpu().double().numpy().tobytes() for tensor in tensors_in(batch).values()]
    return hashlib.sha256(b"".join(parts) or repr(batch).encode()).hexdigest()


def _is_shared(source: Source) -> bool:
    """Whether every rank has the same data, rather than a shard of its own."""
    loader = source.loader
    with ranks.together():
        if not is_indexed(loader):
            mark: object = _digest(peek(source))
        elif isinstance(samplers_of(loader)[1], DistributedSampler):
            mark = None
        else:
            length = len(loader.dataset)
            first = [reseed(source) or _digest(loader.dataset[0]) for _ in range(2 * bool(length))]  # type: ignore[func-returns-value]
            mark = length, first if len(set(first)) == 1 else "randomly augmented"
    return all(theirs == mark for theirs in ranks.gathered(mark))


class Share:
    """This rank's batches of a source, each with a function from its row count to row ids."""

    def __init__(self, source: Source, max_stream_rows: int) -> None:
        self.source, self.max_stream_rows = source, max_stream_rows
        self.world = ranks.world_size()
        self.shared = self.world == 1 or _is_shared(source)
        self.length: int | None = None
        if is_indexed(source.loader):
            self._choose_indices()

    def __iter__(self) -> Iterator[tuple[Any, Tensor]]:
        """Each batch, with an id for each row that it seems to have."""
        if not is_indexed(self.source.loader):
            yield from self._from_stream()
            return
        reseed(self.source, ranks.rank())
        loader = _loading(self.source.loader, self._units, self._size)
        done = 0
        drawn = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        for batch, indices in zip(loader, drawn, strict=True):
            count = rows_in(batch)
            known = self.shared and isinstance(indices, list) and len(indices) == count
            yield (
                batch,
                torch.tensor(indices)
                if known and isinstance(indices[0], int)
                else interleaved(done, count),
            )
            done += count

    def _choose_indices(self) -> None:
        reseed(self.source)
        with ranks.together():
            units, self._size = _batches(self.source.loader)
        _, sampler = samplers_of(self.source.loader)
        whole = (
            type(_unwrapped(sampler)) in (SequentialSampler, RandomSampler, DistributedSampler)
            and self._size
        )
        if self.shared and not whole:  # A sampler of the user's may give each rank a part.
            units = [unit for part in ranks.gathered([units]) for unit in part[0]]
        units = _distinct(units)
        world, rank = (self.world, ranks.rank()) if self.shared else (1, 0)
        limit, size = self.source.limit, self._size or 1
        if limit is not None and not (isinstance(limit, float) and limit == 1):
            if isinstance(limit, float):
                limit = max(1, int(limit * math.ceil(len(units) / world / size)))
            places = range(len(units))
            count = min(len(units), limit * size * world)
            # Shuffled data may be stored class by class, so its first rows would be one class.
            chosen = (
                places[:count]
                if runs_in_order(self.source.loader)
                else sorted(random.sample(places, count))
            )
            units = [units[place] for place in chosen]
        self._units = units[rank::world]
        self.length = math.ceil(len(self._units) / size)

    def _from_stream(self) -> Iterator[tuple[Any, Tensor]]:
        source, loader = self.source, self.source.loader
        reseed(source)
        length = _length(loader)
        limits = [length, source.stream_limit if length is None else None]
        if isinstance(source.limit, int):
            limits.append(source.limit)
        elif source.limit and length:
            limits.append(int(source.limit * length))
        # Where the loader pads for the ranks and we cannot rebuild it, the copies come last.
        real = real_rows(loader)
        done = 0
        batches = islice(_stream(loader), min((n for n in limits if n is not None), default=None))
        for place, batch in enumerate(batches):
            count = rows_in(batch)
            if length is None and done * (1 if self.shared else self.world) >= self.max_stream_rows:
                warnings.warn(
                    f"Stopped reading {source.name!r} after `max_stream_rows`, "
                    f"{self.max_stream_rows:,}, as it has no length and may be endless.",
                    stacklevel=2,
                )
                return
            if not self.shared:
                ids = interleaved(done, count)
                yield batch, ids if real is None else ids[: max(0, real - done)]
            elif place % self.world == ranks.rank():
                yield batch, torch.arange(done, done + count)
            done += count


def _distinct(units: list[Any]) -> list[Any]:
    """Each index once: sorted or, within the batches of a user's sampler, where it first came."""
    if not units or not isinstance(units[0], list):
        return sorted(set(units))
    seen: set[Any] = set()
    batches = []
    for batch in units:
        batches.append([index for index in dict.fromkeys(batch) if index not in seen])
        seen.update(batch)
    return [batch for batch in batches if batch]


def _length(loader: Any) -> int | None:
    dataset = loader.dataset if isinstance(loader, DataLoader) else loader
    return len(loader) if isinstance(dataset, Sized) else None


def rows_in(batch: Any) -> int:
    """By its first tensor or, as for raw text, its first list."""
    if (tensor := first_tensor(batch)) is not None:
        return len(tensor)
    parts = list(batch.values()) if hasattr(batch, "values") else list(batch)
    return len(parts[0]) if isinstance(parts[0], list | tuple) else len(parts)
