"""Looking inside a DataLoader, and rebuilding it over rows of our choice."""

import random
from collections.abc import Callable, Iterable, Iterator, Set, Sized
from copy import copy, deepcopy
from functools import reduce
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


def is_plain(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__


def is_indexed(loader: Any) -> bool:
    """Whether we can load any rows of it that we choose."""
    return is_plain(loader) and not isinstance(loader.dataset, IterableDataset)


def length_of(loader: Any) -> int | None:
    dataset = loader.dataset if isinstance(loader, DataLoader) else loader
    return len(loader) if isinstance(dataset, Sized) else None


def samplers_of(loader: Any) -> tuple[Any, Any]:
    """The batch sampler and the sampler, either of which may be None."""
    batches = own_batch_sampler(getattr(loader, "batch_sampler", None))
    return batches, getattr(batches, "sampler", getattr(loader, "sampler", None))


def runs_in_order(loader: Any) -> bool:
    """Whether a row's place in a plain pass over it tells its place in the data."""
    batches, sampler = samplers_of(loader)
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return True
    if type(batches) is not BatchSampler:
        return batches is None and type(sampler) is SequentialSampler
    inner = own_sampler(sampler)
    plain = type(inner) in (SequentialSampler, DistributedSampler)
    return plain and not getattr(sampler, "shuffle", False)


def real_rows(loader: Any) -> int | None:
    """How many of this rank's rows come before the copies that pad it. None without padding."""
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
    """Rows of an indexed loader."""

    loader: DataLoader
    units: list[Any]
    """Indices or, where the user's own batch sampler groups them, whole batches of them."""
    size: int
    """How many units make a batch."""

    @classmethod
    def of(cls, loader: DataLoader) -> "Selection":
        """Every row that the loader can yield, found without advancing its sampler."""
        batches, sampler = samplers_of(loader)
        if batches is not None and type(batches) is not BatchSampler:
            return cls(loader, [_plain(batch) for batch in _drawn(batches, loader)], 1)
        sampler = own_sampler(sampler)
        if type(sampler) in _WHOLE_DATASET:
            indices = list(range(len(getattr(sampler, "data_source", loader.dataset))))  # type: ignore[arg-type]
        elif isinstance(sampler, WeightedRandomSampler):
            indices = sampler.weights.nonzero()[:, 0].tolist()
        else:
            indices = [_plain(index) for index in _drawn(sampler, loader)]
        return cls(loader, indices, getattr(batches, "batch_size", 1))

    def distinct(self, without: Set[int] = frozenset()) -> "Selection":
        """Each index once: sorted or, among whole batches, where it first came."""
        if not self.units or not isinstance(self.units[0], list):
            return self._replace(units=sorted(set(self.units) - without))
        seen: set[Any] = set(without)
        batches = []
        for batch in self.units:
            batches.append([index for index in dict.fromkeys(batch) if index not in seen])
            seen.update(batch)
        return self._replace(units=[batch for batch in batches if batch])

    def indices(self) -> list[Any]:
        return [
            index for unit in self.units for index in (unit if isinstance(unit, list) else [unit])
        ]

    def batches(self, workers: bool = True) -> Iterator[tuple[Any, Any]]:
        """Each batch with its indices."""
        units, size = self.units, self.size
        if self.loader.batch_sampler is None:
            sampling: dict[str, Any] = {"sampler": units, "batch_size": None}
        else:
            if units and not isinstance(units[0], list):
                units = [units[start : start + size] for start in range(0, len(units), size)]
            sampling = {"batch_sampler": units}
        return zip(_rebuilt(self.loader, workers, **sampling), units, strict=True)


def shared_indices(loader: Any, other: Any) -> frozenset[int]:
    """Those of the first loader's rows that the other draws from the same underlying dataset."""
    if not (is_indexed(loader) and is_indexed(other)):
        return frozenset()
    (ours, own_places), (theirs, their_places) = _underlying(loader), _underlying(other)
    if ours is not theirs:
        return frozenset()
    drawn = {their_places(index) for index in Selection.of(other).indices()}
    return frozenset(i for i in Selection.of(loader).indices() if own_places(i) in drawn)


def _underlying(loader: DataLoader) -> tuple[Any, Callable[[Any], Any]]:
    """The dataset under any `Subset`s, and the map from the loader's indices to its own."""
    dataset, layers = loader.dataset, []
    while isinstance(dataset, Subset):
        layers.append(_plain(dataset.indices))
        dataset = dataset.dataset
    return dataset, lambda index: reduce(lambda place, indices: indices[place], layers, index)


def restarted(loader: Any) -> Iterable[Any]:
    """For a loader that is not indexed."""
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
    """A copy with its own random generator, so that drawing from it leaves training alone."""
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
