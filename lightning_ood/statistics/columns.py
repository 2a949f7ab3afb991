"""Summaries of each column on its own, and of each part of a view."""

from copy import deepcopy
from dataclasses import dataclass
from typing import Generic, Self, TypeVar

import torch
from torch import Tensor

from lightning_ood.rows import Rows
from lightning_ood.statistics.base import Statistic, require_room

S = TypeVar("S", bound=Statistic)


@dataclass(eq=False)
class ForEachView(Statistic, Generic[S]):
    """A copy of an empty statistic for each tensor in the dict that a probe returns.

    Attributes:
        parts: The copies, by the dict's keys.
    """

    empty: S

    def __post_init__(self) -> None:
        self.parts: dict[str, S] = {}

    @property
    def needs_logits(self) -> bool:
        return self.empty.needs_logits

    def check_size(self, first: Rows) -> None:
        for name in first.views:
            self.empty.check_size(first.view(name))

    def update(self, rows: Rows) -> None:
        for name in rows.views:
            self._part(name).update(rows.view(name))

    def merge(self, other: Self) -> None:
        for name, part in other.parts.items():
            self._part(name).merge(part)

    def _part(self, name: str) -> S:
        if name not in self.parts:
            self.parts[name] = deepcopy(self.empty)
        return self.parts[name]


@dataclass(eq=False)
class BinCounts(Statistic):
    """Histograms of features that are bin indices below `bins`. `counts` is `[bins, D]`."""

    bins: int

    def __post_init__(self) -> None:
        self.counts = torch.empty(0, dtype=torch.long)

    def update(self, rows: Rows) -> None:
        bins = rows.features.long()
        ones = bins.new_ones(1, 1).expand_as(bins)
        self._add(bins.new_zeros(self.bins, bins.shape[1]).scatter_add_(0, bins, ones))

    def merge(self, other: Self) -> None:
        if len(other.counts):
            self._add(other.counts)

    def _add(self, counts: Tensor) -> None:
        self.counts = self.counts + counts if len(self.counts) else counts


class ClassExtremes(Statistic):
    """The two largest distinct values in each class, of each feature and of its negative.

    A row's class is its label or, if it has no label that indexes a logit, its prediction.

    Attributes:
        first: `[C, 2 D]`, the largest values. Minus infinity for a class without rows.
        second: `[C, 2 D]`, the second largest values. Minus infinity where there is none.
    """

    def __init__(self) -> None:
        self.count = 0
        self.first = self.second = torch.empty(0)

    @property
    def needs_logits(self) -> bool:
        return True

    @staticmethod
    def both_ways(features: Tensor) -> Tensor:
        return torch.cat([features, -features], 1)

    def update(self, rows: Rows) -> None:
        classes, outputs = rows.predicted, rows.logits.shape[1]
        if "labels" in rows:
            classes = rows.labels.where((rows.labels >= 0) & (rows.labels < outputs), classes)
        self._add(self.both_ways(rows.features), classes, outputs)
        self.count += len(rows)

    def merge(self, other: Self) -> None:
        if other.count:
            classes = torch.arange(len(other.first), device=other.first.device)
            self._add(torch.cat([other.first, other.second]), classes.repeat(2), len(classes))
            self.count += other.count

    def _add(self, values: Tensor, classes: Tensor, outputs: int) -> None:
        if not self.count:
            require_room(
                2 * values.element_size() * outputs * values.shape[1],
                f"The ranges of {values.shape[1] // 2:,} values in {outputs:,} classes",
                "Choose narrower `layers`.",
            )
            self.first = self.second = values.new_full((outputs, values.shape[1]), -torch.inf)
        index = classes[:, None].expand_as(values)
        first = self.first.scatter_reduce(0, index, values, "amax")
        lesser = values.where(values < first[classes], -torch.inf)
        second = self.first.where(self.first < first, self.second)
        self.first, self.second = first, second.scatter_reduce(0, index, lesser, "amax")
