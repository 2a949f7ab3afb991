"""Samples of rows that depend on neither the batch size, the order nor the number of ranks.

Each row has a pseudo-random key, and a sample is the rows with the smallest keys.
"""

from dataclasses import dataclass
from functools import cache
from typing import Self

import torch
from torch import Tensor

from lightning_ood.functional.numerics import allocate, tiles
from lightning_ood.rows import Rows
from lightning_ood.statistics.base import Statistic, require_room

BANK_SIZE = 50_000
SMALL_BANK = 4096
ROWS_A_CLASS = 128
"""How many rows of each class a bank reserves, if there is room, so that rare classes stay."""
_LANES = 64
_OFFSET = -7046029254386353131
_ROUNDS = (30, -4658895280553007687), (27, -7723592293110705685), (31, 1)


def scramble(values: Tensor) -> Tensor:
    """A bijection of int64 in which each bit affects all others: SplitMix64's finaliser."""
    values = values + _OFFSET
    for shift, factor in _ROUNDS:
        values = _mixed(values, shift) * factor
    return values


def ids_of(keys: Tensor) -> Tensor | None:
    """Recover the row ids by inverting `scramble`. None if the keys were hashed from values."""
    for shift, factor in reversed(_ROUNDS):
        inverse = (pow(factor, -1, 2**64) + 2**63) % 2**64 - 2**63
        keys = _mixed(_mixed(keys * inverse, shift), 2 * shift)
    ids = keys - _OFFSET
    return ids if ((ids >= 0) & (ids < 2**48)).all() else None


def _mixed(values: Tensor, shift: int) -> Tensor:
    return values ^ ((values >> shift) & (2 ** (64 - shift) - 1))


@cache
def _multipliers(width: int, device: torch.device) -> Tensor:
    return scramble(torch.arange(width, device=device)) | 1


def row_hashes(values: Tensor) -> Tensor:
    """An int64 hash of each row's bits, for `[N, ...]` of any dtype. It costs about one sum."""
    flat = values.detach().reshape(len(values), values.shape[1:].numel())
    flat = torch.view_as_real(flat).flatten(1) if flat.is_complex() else flat
    size = flat.element_size()
    bits = flat.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[size])
    if size < 4 and bits.numel() and bits.shape[1] * size % 4 == 0:
        # int32 words are fewer to sum, and their sums overflow less. The copy aligns them.
        bits = bits.clone(memory_format=torch.contiguous_format).view(-1).view(torch.int32)
        bits = bits.view(len(values), -1)
    if whole := bits.shape[1] // _LANES * _LANES:
        word = torch.int64 if size == 8 else torch.int32
        lanes = bits[:, :whole].unflatten(1, (-1, _LANES)).sum(1, dtype=word)
        bits = torch.cat([lanes, bits[:, whole:]], 1)
    if size == 8:  # Fold the high bits down, or multiplying would discard most of a round number.
        bits = bits ^ (bits >> 32)
    return scramble((bits * _multipliers(bits.shape[1], bits.device)).sum(1))


def keyed(rows: Rows) -> Rows:
    """The rows with a `keys` column: a hash of each row's id or, without ids, of its values."""
    if "keys" in rows:
        return rows
    if "ids" in rows:
        return rows.replace(keys=scramble(rows.ids))
    bits = rows.first_column.flatten(1).float().view(torch.int32)
    multipliers = _multipliers(bits.shape[1], bits.device)
    sums = [
        (bits[tile] * multipliers).sum(1) for tile in tiles(len(bits), bits.shape[1], budget=2**17)
    ]
    return rows.replace(keys=scramble(torch.cat(sums)))


def _smallest_distinct(keys: Tensor, count: int) -> Tensor:
    """The positions of the `count` smallest keys, in key order. A repeated key counts once."""
    keys, order = keys.sort(stable=True)
    return order[keys.diff(prepend=keys[:1] - 1) != 0][:count]


def _first_of_classes(table: Tensor, most: int) -> Tensor:
    """Choose the columns of `[2, N]` keys and labels that a bank reserves, up to `most` in all.

    The classes take turns to pick their smallest remaining key, up to `ROWS_A_CLASS` each.
    """
    for line in range(2):
        table = table[:, table[line].argsort(stable=True)]
    table = table[:, table.diff(prepend=table[:, :1] - 1).any(0)]
    labels = table[1].contiguous()
    turns = torch.arange(len(labels), device=labels.device) - torch.searchsorted(labels, labels)
    order = table[0].argsort(stable=True)
    order = order[turns[order].argsort(stable=True)]
    return table[:, order[turns[order] < ROWS_A_CLASS][:most]]


@dataclass(eq=False)
class FeatureBank(Statistic):
    """Every row's features or, past `size` rows, a uniform sample of the distinct ones.

    Up to half of the bank is reserved so that every class has rows, as a class with none would
    seem OOD.
    """

    size: int = BANK_SIZE

    def __post_init__(self) -> None:
        self.seen = 0
        # `slots` holds each key's row in `store`. Rows keep their slots, so adding some moves none.
        self.store = torch.empty(0)
        self.keys = torch.empty(0, dtype=torch.long)
        self.slots = torch.empty(0, dtype=torch.long)
        self.reserved = torch.empty(2, 0, dtype=torch.long)  # Keys and labels.

    def features(self) -> Tensor:
        """A new tensor of the kept rows in key order, so that any prefix is a sample too."""
        slots = self.slots[self.keys.argsort(stable=True)]
        return torch.index_select(self.store, 0, slots, out=allocate(self.store, len(slots)))

    def update(self, rows: Rows) -> None:
        keys = keyed(rows).keys
        if "labels" in rows:
            self._reserve(torch.stack([keys, rows.labels]))
        self._add(keys, rows.features, len(rows))

    def merge(self, other: Self) -> None:
        if other.seen:
            self._reserve(other.reserved)
            self._add(other.keys, other.store[other.slots], other.seen)

    def _reserve(self, table: Tensor) -> None:
        table = torch.cat([self.reserved.to(table), table], 1)
        self.reserved = _first_of_classes(table, self.size // 2)

    def _add(self, keys: Tensor, features: Tensor, seen: int) -> None:
        """Add a sample of `seen` rows. A full bank keeps the reserved keys, then the smallest."""
        self._make_room(min(self.seen + seen, self.size), features)
        self.seen += seen
        old, keys = len(self.keys), torch.cat([self.keys.to(keys), keys])
        if self.seen <= self.size:
            self.store[old : len(keys)] = features
            self.keys, self.slots = keys, torch.arange(len(keys), device=keys.device)
            return
        chosen = _smallest_distinct(keys, len(keys))
        places = torch.searchsorted(keys[chosen], self.reserved[0].to(keys).contiguous())
        others = torch.ones_like(chosen).index_fill_(0, places, 0).bool()
        chosen = torch.cat([chosen[~others], chosen[others]])[: self.size]
        staying, entering = chosen[chosen < old], chosen[chosen >= old]
        taken = self.slots.to(keys)[staying]
        free = keys.new_ones(self.size).index_fill_(0, taken, 0).nonzero()[: len(entering), 0]
        self.store[free] = features.index_select(0, entering - old)
        self.keys, self.slots = keys[torch.cat([staying, entering])], torch.cat([taken, free])

    def _make_room(self, rows: int, like: Tensor) -> None:
        width = like.shape[1]
        require_room(
            like.element_size() * rows * width,
            f"A bank of {rows:,} rows of {width:,} features",
            "Pool the features, choose a narrower `layer`, or lower the detector's `bank_size`.",
        )
        if rows > len(self.store):
            wider = allocate(like, min(self.size, max(rows, 4 * len(self.store))))
            wider[: len(self.store)] = self.store.reshape(-1, width)
            self.store = wider


def split_smallest(rows: Rows, count: int) -> tuple[Rows, Rows]:
    """The `count` rows with the smallest distinct keys, in key order, and the rest."""
    chosen = _smallest_distinct(rows.keys, count)
    others = torch.ones_like(rows.keys, dtype=torch.bool).index_fill_(0, chosen, False)
    return rows[chosen], rows[others]
