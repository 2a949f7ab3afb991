"""Looking inside a DataLoader, and rebuilding it over rows of our choice."""

import math
import random
from collections.abc import Iterable, Iterator, Set, Sized
from copy import copy, deepcopy
from functools import reduce
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    WeightedRandomSampler,
)

from lightning_ood.private import own_batch_sampler, own_sampler

_WHOLE_DATASET = (SequentialSampler, RandomSampler, DistributedSampler)
_CHUNK = 2**16

Indices = range | np.ndarray | list[Any]
"""Dataset indices. Integers are a range or an array, as a list takes five times the memory."""


def is_plain(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__


def is_indexed(loader: Any) -> bool:
    """Whether the loader's rows can be loaded by index, in any order."""
    return is_plain(loader) and not isinstance(loader.dataset, IterableDataset)


def length_of(loader: Any) -> int | None:
    dataset = loader.dataset if isinstance(loader, DataLoader) else loader
    return len(loader) if isinstance(dataset, Sized) else None


def samplers_of(loader: Any) -> tuple[Any, Any]:
    """The batch sampler and the sampler, either of which may be None."""
    batches = own_batch_sampler(getattr(loader, "batch_sampler", None))
    return batches, getattr(batches, "sampler", getattr(loader, "sampler", None))


def batch_size_of(loader: Any) -> int | None:
    return getattr(samplers_of(loader)[0], "batch_size", None)


def runs_in_order(loader: Any) -> bool:
    """Whether the loader yields its rows in order, so that a position identifies a row."""
    batches, sampler = samplers_of(loader)
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return True
    if type(batches) is not BatchSampler:
        return batches is None and type(sampler) is SequentialSampler
    inner = own_sampler(sampler)
    plain = type(inner) in (SequentialSampler, DistributedSampler)
    return plain and not getattr(sampler, "shuffle", False)


def real_rows(loader: Any) -> int | None:
    """This rank's row count before a `DistributedSampler`'s padding. None for other samplers."""
    _, sampler = samplers_of(loader)
    if not isinstance(sampler, DistributedSampler):
        return None
    total = min(len(sampler.dataset), sampler.total_size)  # type: ignore[arg-type]
    return len(range(sampler.rank, total, sampler.num_replicas))


def covers_dataset(loader: DataLoader) -> bool:
    """Whether `Selection.of` gives every rank the same rows, whatever its sampler draws."""
    batches, sampler = samplers_of(loader)
    return type(batches) is BatchSampler and type(own_sampler(sampler)) in _WHOLE_DATASET


class Selection(NamedTuple):
    """A choice of rows from an indexed loader."""

    loader: DataLoader
    units: Indices
    """Indices or, where the user's own batch sampler groups them, whole batches of them."""
    size: int
    """How many units make a batch."""

    @classmethod
    def of(cls, loader: DataLoader) -> "Selection":
        """Every row that the loader can yield, found without advancing its sampler."""
        batches, sampler = samplers_of(loader)
        if batches is not None and type(batches) is not BatchSampler:
            return cls(loader, [[*_plain(batch)] for batch in _drawn(batches, loader)], 1)
        sampler = own_sampler(sampler)
        indices: Indices
        if type(sampler) in _WHOLE_DATASET:
            indices = range(len(getattr(sampler, "data_source", loader.dataset)))  # type: ignore[arg-type]
        elif isinstance(sampler, WeightedRandomSampler):
            weights = sampler.weights.cpu()
            indices = range(len(weights)) if weights.all() else weights.nonzero()[:, 0].numpy()
        else:
            indices = _compact(map(_plain, _drawn(sampler, loader)))
        return cls(loader, indices, getattr(batches, "batch_size", 1))

    @property
    def is_grouped(self) -> bool:
        """Whether its units are whole batches."""
        return bool(len(self.units)) and isinstance(self.units[0], list)

    @property
    def length(self) -> int:
        """The number of batches."""
        return math.ceil(len(self.units) / self.size)

    def distinct(self, without: Set[int] = frozenset()) -> "Selection":
        """Drop repeated indices and those in `without`. Indices are sorted unless grouped."""
        if isinstance(self.units, range) and not without:
            return self
        if not isinstance(self.units, list):
            return self._replace(units=np.setdiff1d(self.units, as_array([*without])))
        if not self.is_grouped:
            return self._replace(units=sorted(set(self.units) - without))
        seen: set[Any] = set(without)
        batches = []
        for batch in self.units:
            batches.append([index for index in dict.fromkeys(batch) if index not in seen])
            seen.update(batch)
        return self._replace(units=[batch for batch in batches if batch])

    def union(self, ours: Indices, theirs: Indices) -> Indices:
        """The union of the distinct units that two ranks have for this loader."""
        if isinstance(ours, list) or isinstance(theirs, list):
            return self._replace(units=[*ours, *theirs]).distinct().units
        if isinstance(ours, range) and isinstance(theirs, range):
            return max(ours, theirs, key=len)
        return np.union1d(as_array(ours), as_array(theirs))

    def indices(self) -> Indices:
        units: Any = self.units
        return _compact(chain.from_iterable(units)) if self.is_grouped else units

    def only(self, indices: Indices) -> "Selection":
        """The selection cut down to these sorted indices. Whole batches keep their grouping."""
        if not self.is_grouped:
            return self._replace(units=indices)
        wanted, units = set(_plain(indices)), _plain(self.units)
        batches = ([index for index in batch if index in wanted] for batch in units)
        return self._replace(units=[*filter(None, batches)])

    def batches(self, workers: bool = True) -> Iterator[tuple[Any, Any]]:
        """Each batch with its indices."""
        if self.loader.batch_sampler is None:
            sampling: dict[str, Any] = {"sampler": _Draws(self), "batch_size": None}
        else:
            sampling = {"batch_sampler": _Draws(self)}
        return zip(_rebuilt(self.loader, workers, **sampling), _Draws(self), strict=True)


class _Draws:
    """A sampler over a selection, which yields plain Python indices lazily."""

    def __init__(self, selection: Selection) -> None:
        self.selection = selection

    def __iter__(self) -> Iterator[Any]:
        loader, units, size = self.selection
        if loader.batch_sampler is None or self.selection.is_grouped:
            return map(_plain, units)
        return (list(_plain(chunk)) for chunk in chunks(units, size))


def chunks(indices: Indices, size: int = _CHUNK) -> Iterator[Indices]:
    return (indices[start : start + size] for start in range(0, len(indices), size))


def taken(indices: Indices, places: Indices) -> Indices:
    """`indices[places]`, for a list, a range or an array."""
    if isinstance(indices, list):
        return [indices[place] for place in places]
    if isinstance(indices, range):
        return indices.start + indices.step * as_array(places)
    return indices[as_array(places)]


def as_array(indices: Any) -> np.ndarray:
    if isinstance(indices, range):
        return np.arange(indices.start, indices.stop, indices.step)
    return np.asarray(indices, np.int64)


def _compact(indices: Iterator[Any]) -> Indices:
    first = [*islice(indices, 1)]
    if first and not isinstance(first[0], int):
        return [*first, *indices]
    return np.fromiter(chain(first, indices), np.int64)


def shared_indices(loader: Any, other: Any) -> frozenset[int]:
    """The indices of `loader` whose rows `other` also draws from the same underlying dataset."""
    if not (is_indexed(loader) and is_indexed(other)):
        return frozenset()
    (ours, own_layers), (theirs, their_layers) = _underlying(loader), _underlying(other)
    if ours is not theirs:
        return frozenset()
    own = Selection.of(loader).indices()
    places = _plain(reduce(_through, own_layers, own))
    unseen = set(places)
    for chunk in chunks(Selection.of(other).indices()):
        unseen.difference_update(_plain(reduce(_through, their_layers, chunk)))
    return frozenset(i for i, place in zip(_plain(own), places, strict=True) if place not in unseen)


def _underlying(loader: DataLoader) -> tuple[Any, list[Any]]:
    """The dataset under any `Subset`s, and the indices of each, from the outermost."""
    dataset, layers = loader.dataset, []
    while isinstance(dataset, Subset):
        indices = dataset.indices
        layers.append(indices if isinstance(indices, range | list) else np.asarray(indices))
        dataset = dataset.dataset
    return dataset, layers


def _through(places: Indices, layer: Indices) -> Indices:
    return taken(layer, places)


def restarted(loader: Any) -> Iterable[Any]:
    """A fresh copy of a plain DataLoader over a stream. Any other iterable is returned as is."""
    return _rebuilt(loader, True, batch_size=loader.batch_size) if is_plain(loader) else loader


def _plain(indices: Any) -> Any:
    if hasattr(indices, "tolist"):
        return indices.tolist()
    return [_plain(each) for each in indices] if isinstance(indices, list) else indices


def _drawn(sampler: Any, loader: DataLoader) -> Iterator[Any]:
    """What a sampler yields. An endless one is stopped once it has had time to cover the data."""
    budget = 8 * len(loader.dataset) if isinstance(loader.dataset, Sized) else float("inf")
    for unit in _detached(sampler):
        yield unit
        if (budget := budget - (len(unit) if isinstance(unit, list) else 1)) <= 0:
            return


def _detached(sampler: Any) -> Any:
    """A copy of the sampler with its own generator, so that drawing leaves training alone."""
    twin = copy(sampler)
    for name, value in getattr(twin, "__dict__", {}).items():
        if isinstance(value, torch.Generator):
            setattr(twin, name, value.clone_state())
        elif isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
            setattr(twin, name, deepcopy(value))
        elif name == "sampler":
            twin.sampler = _detached(own_sampler(value))
    return twin


def _rebuilt(loader: DataLoader, workers: bool, **sampling: Any) -> DataLoader:
    """A new loader, since a pass over the live one would disturb its workers and generator."""
    if workers and loader.num_workers:
        names = ("num_workers", "worker_init_fn", "multiprocessing_context", "prefetch_factor")
        sampling |= {name: getattr(loader, name) for name in names}
    return DataLoader(
        loader.dataset, collate_fn=loader.collate_fn, pin_memory=loader.pin_memory, **sampling
    )
