"""Turning data as users give it into named sources of batches."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from lightning_ood.checks import as_tensor
from lightning_ood.credibility.naming import columns_of, positions_of
from lightning_ood.model.batches import first_tensor, is_text
from lightning_ood.model.weights import dtype_of
from lightning_ood.private import own_loader
from lightning_ood.rows import ID

UNKNOWN = "unknown"
"""The name of the dataset of rows with `ood_label`."""


class Labels(Enum):
    """What a dataset's labels mean to the model."""

    ID = auto()
    """The labels are the model's targets, and an invalid one is an error."""
    OTHER = auto()
    """The labels may be the model's targets, as in an evaluation's further loaders."""
    FOREIGN = auto()
    """The labels mean nothing to the model, as in `ood_data`."""


@dataclass(frozen=True)
class Source:
    """A loader, with its name in results and errors, and limits on what is read of it."""

    name: str
    loader: Any
    labels: Labels = Labels.ID
    limit: float | None = None
    """The most batches to read on each rank: a number, or a fraction of them."""
    stream_limit: int | None = None
    """How many batches training took, which bounds data that may be endless."""
    index: int = 0
    """The loader's position among the loaders of an evaluation."""
    calibrates: bool = False
    """Whether it is calibration data. A limit then takes a random sample, not the first rows."""
    without: frozenset[int] = frozenset()
    """The dataset indices to leave out."""
    trained_rows: int | None = None
    """How many rows training has seen on all ranks, repeats included."""


class Datasets(Protocol):
    """Where a job's data comes from. Each is asked for only when needed, as it may be costly."""

    def reference(self) -> Source | None: ...

    def calibration(self) -> Source | None: ...

    def tuning(self) -> Source | None: ...

    def evaluated(self) -> list[Source]: ...


def as_loader(
    name: str, data: Any, like: DataLoader | None, model: nn.Module, columns: list[str] | None
) -> Any:
    """Batch a dataset, an array or a list of texts as `like` does. Other data is already batched.

    Args:
        model: A floating-point array is cast to this model's dtype.
        columns: The order in which to put a DataFrame's columns.
    """
    if isinstance(data, Iterator | str):
        problem = "is text" if isinstance(data, str) else "can be read only once"
        raise ValueError(f"{name!r} {problem}. Pass a loader, a dataset or a list.")
    if is_array(data):
        data = as_inputs(name, data, model, columns)
    if not isinstance(data, Dataset | Tensor) and not _is_map(data) and not is_text(data):
        return own_loader(data)
    dataset: Any = data
    if like is None:
        return DataLoader(dataset, 64)
    return DataLoader(
        dataset, like.batch_size, num_workers=like.num_workers, collate_fn=like.collate_fn
    )


def is_array(data: Any) -> bool:
    return isinstance(data, np.ndarray) or columns_of(data) is not None


def as_inputs(name: str, table: Any, model: nn.Module, columns: list[str] | None) -> Any:
    """An array or a DataFrame as the model takes it: a tensor, or a list of texts."""
    if isinstance(table, np.ndarray) and table.dtype.kind in "OU" and is_text(table.tolist()):
        return table.tolist()
    inputs, found = as_tensor(table, name), columns_of(table)
    if columns is not None and found is not None:
        inputs = inputs[:, positions_of(found, columns, name)]
    return inputs.to(dtype_of(model) or torch.float32) if inputs.is_floating_point() else inputs


def _is_map(data: Any) -> bool:
    """Whether it has the methods of a map-style dataset, as Hugging Face's datasets do."""
    return hasattr(data, "__getitems__") or (
        hasattr(data, "__getitem__") and not hasattr(data, "__iter__")
    )


def first_batched(loaders: Any) -> DataLoader | None:
    """The first of any nested loaders that makes its own batches."""
    plain = (own_loader(each) for each in flattened(loaders).values())
    return next((each for each in plain if isinstance(each, DataLoader) and each.batch_size), None)


def flattened(loaders: Any, name: str = "") -> dict[str, Any]:
    """Nested loaders as a flat dict, named by their keys or indices joined with slashes."""
    if isinstance(loaders, Mapping):
        parts = list(loaders.items())
    elif isinstance(loaders, list | tuple) and first_tensor(loaders[:1]) is None:
        parts = list(enumerate(loaders))
    else:  # A list that holds tensors is a list of batches.
        return {} if loaders is None else {name: loaders}
    flat = (flattened(part, f"{name}/{key}" if name else str(key)) for key, part in parts)
    return {name: loader for each in flat for name, loader in each.items()}


def named_loaders(loaders: Any) -> dict[str, Any]:
    """An evaluation's loaders in their own order. The first is `id`."""
    names = flattened(loaders)
    if ID in names and next(iter(names)) != ID:
        raise ValueError(f"The loader named {ID!r} must come first, found {list(names)}.")
    return {name if place else ID: loader for place, (name, loader) in enumerate(names.items())}


def ungrouped(ood_data: Any) -> dict[str, Any]:
    """`ood_data` as a flat dict, in which a member of a group is named `group/member`."""
    if not isinstance(ood_data := {} if ood_data is None else ood_data, Mapping):
        raise ValueError(
            f"`ood_data` must map names to data, found {type(ood_data).__name__}. "
            "Pass `{'name': loader}`."
        )
    sets = []
    for name, data in ood_data.items():
        members = data.items() if isinstance(data, Mapping) else [(None, data)]
        sets += [(str(name) if key is None else f"{name}/{key}", each) for key, each in members]
    if nested := [name for name, data in sets if isinstance(data, Mapping)]:
        raise ValueError(
            f"`ood_data` takes one level of groups, but {nested[0]!r} is a further one."
        )
    require_distinct([ID], [name for name, _ in sets], None)
    return dict(sets)


def require_distinct(
    loaders: Collection[str], ood_data: Collection[str], ood_label: float | None
) -> None:
    names = [*loaders, *([] if ood_label is None else [UNKNOWN]), *ood_data]
    if len(set(names)) < len(names):
        raise ValueError(
            f"Each dataset needs its own name, found {names}. {ID!r} is the first evaluated "
            f"loader and {UNKNOWN!r} the rows with `ood_label`; rename the key in `ood_data`."
        )
