"""Samples of rows that depend on neither the batch size, the order nor the number of ranks.

Each row has a pseudo-random key, and a sample is the rows with the smallest keys.
"""

from dataclasses import dataclass
from functools import cache
from typing import Self

import torch
from torch import Tensor

from lightning_ood.functional.numerics import tiles
from lightning_ood.rows import Rows
from lightning_ood.statistics.base import Statistic, require_room

BANK_SIZE = 50_000


def scramble(values: Tensor) -> Tensor:
    """A bijection of int64 in which each bit affects all others: SplitMix64's finaliser."""
    values = values + -7046029254386353131
    for shift, factor in ((30, -4658895280553007687), (27, -7723592293110705685), (31, 1)):
        values = (values ^ ((values >> shift) & (2 ** (64 - shift) - 1))) * factor
    return values


@cache
def _multipliers(width: int, device: torch.device) -> Tensor:
    return scramble(torch.arange(width, device=device)) | 1


def keyed(rows: Rows) -> Rows:
    """With a column `keys`: a hash of each row's id or, without ids, of its values."""
    if "keys" in rows:
        return rows
    if "ids" in rows:
        return rows.replace(keys=scramble(rows.ids))
    bits = rows.any_column.flatten(1).float().view(torch.int32)
    multipliers = _multipliers(bits.shape[1], bits.device)
    sums = [
        (bits[tile] * multipliers).sum(1) for tile in tiles(len(bits), bits.shape[1], budget=2**17)
    ]
    return rows.replace(keys=scramble(torch.cat(sums)))


def _smallest_distinct(keys: Tensor, count: int) -> Tensor:
    """The positions of the `count` smallest keys, rising. A repeated row is taken once."""
    keys, order = keys.sort(stable=True)
    return order[keys.diff(prepend=keys[:1] - 1) != 0][:count]


@dataclass(eq=False)
class FeatureBank(Statistic):
    """Every row's features or, past `size` rows, a uniform sample of the distinct ones."""

    size: int = BANK_SIZE

    def __post_init__(self) -> None:
        self.parts: list[Rows] = []
        self.seen = 0
        self.ceiling = torch.iinfo(torch.int64).max

    @property
    def rows(self) -> Rows:
        """The kept rows in key order, so that any prefix is a uniform sample too."""
        self._trim()
        keys = self._keys()
        if len(self.parts) > 1 or not (keys[:-1] <= keys[1:]).all():
            joined, self.parts = Rows.cat(self.parts), []
            self.parts = [joined[keys.argsort(stable=True)]]
        return self.parts[0]

    def update(self, rows: Rows) -> None:
        self.seen += len(rows)
        self._add(keyed(rows).only("features", "keys"))

    def merge(self, other: Self) -> None:
        self.seen += other.seen
        for part in other.parts:
            self._add(part)

    def _add(self, rows: Rows) -> None:
        kept, width = min(self.seen, self.size), rows.features.shape[1]
        require_room(
            4 * kept * width,
            f"A bank of {kept:,} rows of {width:,} features",
            "Pool the features, choose a narrower `layer`, or lower the detector's `bank_size`.",
        )
        if len(wanted := (rows.columns["keys"] <= self.ceiling).nonzero()[:, 0]):
            self.parts.append(rows[wanted])
        # Trimming copies the bank, so it waits until enough rows have come to pay for that.
        if sum(map(len, self.parts)) > 1.2 * self.size:
            self._trim()

    def _keys(self) -> Tensor:
        return torch.cat([part.columns["keys"] for part in self.parts])

    def _trim(self) -> None:
        if self.seen <= self.size:
            return
        keys = self._keys()
        chosen = _smallest_distinct(keys, self.size)
        if len(chosen) == self.size:
            self.ceiling = int(keys[chosen[-1]])
        keep = torch.zeros_like(keys, dtype=torch.bool).index_fill_(0, chosen, True)
        for place, mask in enumerate(keep.split([len(part) for part in self.parts])):
            if not mask.all():  # One part at a time, so that the bank is never held twice.
                self.parts[place] = self.parts[place][mask]
        self.parts = [part for part in self.parts if len(part)]


def split_smallest(rows: Rows, count: int) -> tuple[Rows, Rows]:
    """The `count` rows with the smallest distinct keys, in key order, and the rest."""
    keys = rows.columns["keys"]
    chosen = _smallest_distinct(keys, count)
    others = torch.ones_like(keys, dtype=torch.bool).index_fill_(0, chosen, False)
    return rows[chosen], rows[others]
