"""Tables, labels and importances, whether they come with names or without."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_ood.checks import as_finite, as_labels, as_matrix, require_choice

UNLABELLED = -(2**62)
"""The class of rows that came without labels. No real class has this number."""

Groups = Sequence[Sequence[int | str]]


def columns_of(x: Any) -> list[str] | None:
    """A DataFrame's column names."""
    return [str(column) for column in x.columns] if hasattr(x, "columns") else None


def as_table(
    x: Any, names: Sequence[str] | None = None, width: int | None = None, argument: str = "x"
) -> Tensor:
    """`[rows, features]`. A DataFrame's columns are put in the order of `names`."""
    table, columns = as_matrix(x, argument), columns_of(x)
    if names is not None and columns is not None:
        table = table[:, positions_of(columns, names, argument)]
    if width not in (None, table.shape[1]):
        raise ValueError(f"`x` has {table.shape[1]} features, but the reference has {width}.")
    return table


def text_labels(y: Any) -> list[str] | None:
    """The labels, if they are text."""
    if y is None or isinstance(y, Tensor):
        return None
    labels = np.asarray(y).reshape(-1).tolist()
    return labels if labels and all(isinstance(label, str) for label in labels) else None


def as_classes(y: Any, x: Tensor, numbers: Mapping[str, int]) -> Tensor:
    """A class number for each row of `x`. Labels that are text are looked up in `numbers`."""
    if y is None:
        return x.new_full((len(x),), UNLABELLED, dtype=torch.long)
    if (labels := text_labels(y)) is not None:
        if not numbers:
            raise ValueError(
                "`y` holds text. Pass class numbers, or a profile fitted on that text."
            )
        for label in set(labels):
            require_choice(label, "y", numbers)
        y = [numbers[label] for label in labels]
    return as_labels(y, "y", len(x)).to(x.device)


def as_groups(groups: Groups, names: Sequence[str] | None, width: int) -> list[list[int]]:
    places = {name: place for place, name in enumerate(names or [])}
    found = [
        [places.get(each, each) if isinstance(each, str) else int(each) for each in group]
        for group in groups
    ]
    members = [each for group in found for each in group]
    if len(set(members) & set(range(width))) < len(members) or not all(found):
        raise ValueError(
            f"`feature_groups` must be lists of names or indices of the {width} features, with "
            f"none empty and no feature twice; found {groups}."
        )
    return [[int(each) for each in group] for group in found]


def as_importance(importance: Any, names: Sequence[str] | None, width: int) -> Tensor:
    """Non-negative weights that sum to 1. A mapping or a Series is matched to `names`."""
    if isinstance(importance, str):
        require_choice(importance, "feature_importance", ("uniform", "head"))
        importance = torch.ones(width)
    elif hasattr(importance, "items"):
        keys, importance = zip(*importance.items(), strict=True)
        if names is not None and keys != tuple(range(len(keys))):
            order = positions_of([str(key) for key in keys], names, "feature_importance")
            importance = [importance[place] for place in order]
    weights = as_finite(importance, "feature_importance").double()
    if weights.squeeze().ndim > 1 or weights.numel() != width:
        raise ValueError(
            f"`feature_importance` must hold one weight for each of the {width} features, found "
            f"shape {list(weights.shape)}."
        )
    if weights.min() < 0 or not weights.any():
        raise ValueError(
            "`feature_importance` must be non-negative and not all zero, found a minimum of "
            f"{weights.min():.3g}. Clip a permutation importance at 0."
        )
    return weights.reshape(-1) / weights.sum()


def positions_of(found: Sequence[str], names: Sequence[str], argument: str) -> list[int]:
    """The index in `found` of each of the reference's `names`."""
    if list(found) == list(names):
        return list(range(len(names)))
    places = {name: place for place, name in enumerate(found)}
    if places.keys() != set(names) or len(places) < max(len(found), len(names)):
        raise ValueError(
            f"`{argument}` must have each column of the reference once. It lacks "
            f"{sorted(set(names) - places.keys())} and adds {sorted(places.keys() - set(names))}."
        )
    return [places[name] for name in names]
