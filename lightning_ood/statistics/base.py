"""The statistic interface."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from copy import deepcopy
from dataclasses import dataclass, fields
from inspect import signature
from typing import Any, Self

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn

from lightning_ood.rows import Rows, Table

MAX_BYTES = 2**31


@dataclass(eq=False)
class Statistic(ABC):
    """A summary of rows that stays bounded in size, and that merges exactly with another.

    A subclass is a dataclass whose fields are its options. Its other attributes are its state.
    """

    @property
    def key(self) -> Hashable:
        """What identifies an empty statistic: its class, and its attributes with plain values."""
        return type(self), repr([each for each in sorted(vars(self).items()) if _is_plain(each)])

    @property
    def shareable(self) -> bool:
        """Whether `key` covers every option, so that detectors can share one with an equal key."""
        options = [getattr(self, option.name, self) for option in fields(self)]
        return takes_only_fields(type(self)) and _is_plain(options)

    @property
    def needs_logits(self) -> bool:
        return False

    def check_size(self, first: Rows) -> None:  # noqa: B027
        """Raise early if the first batch shows that this statistic would not fit in memory."""

    @abstractmethod
    def update(self, rows: Rows) -> None:
        """Add a block of rows. Copy any tensor that you keep."""

    @abstractmethod
    def merge(self, other: Self) -> None:
        """Add the rows that `other` has seen, without changing `other`."""

    def to(self, device: torch.device | str) -> Self:
        vars(self).update(moved(vars(self), device))
        return self


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return isinstance(value, str | int | float | None)


def takes_only_fields(kind: Any) -> bool:
    """Whether the fields of this dataclass are all that its constructor takes."""
    return signature(kind).parameters.keys() <= {option.name for option in fields(kind)}


def moved(value: Any, device: torch.device | str) -> Any:
    """`value`, with every tensor in it on `device`. Statistics move in place."""

    def move(part: Any) -> Any:
        return (deepcopy(part) if isinstance(part, nn.Module) else part).to(device)

    return apply_to_collection(value, (Tensor, Table, Statistic, nn.Module), move)


def require_room(size: int, what: str, way_out: str) -> None:
    if size > MAX_BYTES:
        raise ValueError(
            f"{what} would need {size / 2**30:,.1f} GiB, above the limit of "
            f"{MAX_BYTES // 2**30} GiB. {way_out}"
        )


def spread_over(table: Tensor, classes: Tensor, all_classes: Tensor) -> Tensor:
    """Expand a table with a row for each of `classes` to `all_classes`, adding rows of zeros."""
    if len(classes) == len(all_classes):
        return table
    wide = table.new_zeros(len(all_classes), *table.shape[1:])
    wide[torch.searchsorted(all_classes, classes)] = table
    return wide
