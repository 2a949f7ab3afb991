"""Each feature's moments within each class, which is all that credibility needs."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from lightning_ood.functional.numerics import tiles
from lightning_ood.rows import Rows
from lightning_ood.statistics.base import Statistic, spread_over
from lightning_ood.statistics.moments import Moments

_MOMENTS_STATE = ("classes", "counts", "origin", "offsets", "scatter")


class Marginals(Statistic):
    """Per class and feature, the mean and the sums of the residuals' 2nd to 4th powers, in float64.

    Args:
        groups: Sets of features whose covariance within each class is kept too.
    """

    def __init__(self, groups: Sequence[Sequence[int]] = ()) -> None:
        self.groups = [list(group) for group in groups]
        self.covariances = [Moments(spread="class") for _ in groups]
        self.classes = torch.empty(0, dtype=torch.long)
        self.counts = torch.empty(0)
        self.table = torch.empty(0)  # [classes, 4, features]

    @property
    def means(self) -> Tensor:
        return self.table[:, 0]

    @property
    def variances(self) -> Tensor:
        return self.table[:, 1] / self.counts[:, None]

    @property
    def kurtoses(self) -> Tensor:
        """`[classes, features]`, the kurtosis of each feature. It is NaN for a constant one."""
        return self.table[:, 3] / self.counts[:, None] / self.variances**2

    def update(self, rows: Rows) -> None:
        self.add(rows.features, rows.labels)

    def add(self, values: Tensor, labels: Tensor | None = None) -> None:
        if labels is None:
            labels = values.new_zeros(len(values), dtype=torch.long)
        self._pool(*_summarise(values, labels))
        for group, moments in zip(self.groups, self.covariances, strict=True):
            moments.add(values[:, group], labels)

    def merge(self, other: Self) -> None:
        if len(other.classes):
            self._pool(other.classes, other.counts, other.table)
        for moments, theirs in zip(self.covariances, other.covariances, strict=True):
            moments.merge(theirs)

    def as_one_class(self) -> "Marginals":
        """The moments of the same rows, with all classes pooled into one."""
        counts = self.counts[:, None]
        mean = self.means[0] + (counts * (self.means - self.means[0])).sum(0) / counts.sum()
        total = Marginals(self.groups)
        total.classes, total.counts = self.classes.new_zeros(1), counts.sum(0)
        total.table = torch.cat([mean[None], _about(mean, self.table, counts).sum(0)])[None]
        total.covariances = [moments.as_one_class() for moments in self.covariances]
        return total

    def among(self, classes: Tensor) -> "Marginals":
        """The moments of these classes alone, without the groups' covariances."""
        kept = torch.isin(self.classes, classes)
        return Marginals.of_tensors([self.classes[kept], self.counts[kept], self.table[kept]], ())

    def tensors(self) -> list[Tensor]:
        """The whole state as a flat list, from which `of_tensors` rebuilds it."""
        grouped = [getattr(each, name) for each in self.covariances for name in _MOMENTS_STATE]
        return [self.classes, self.counts, self.table, *grouped]

    @classmethod
    def of_tensors(cls, tensors: Sequence[Tensor], groups: Sequence[Sequence[int]]) -> Self:
        """Rebuild from copies of what `tensors()` returned. An empty list gives empty moments."""
        marginals = cls(groups)
        if tensors:
            copies = (tensor.clone() for tensor in tensors)
            marginals.classes, marginals.counts, marginals.table = (next(copies) for _ in range(3))
            for moments in marginals.covariances:
                vars(moments).update({name: next(copies) for name in _MOMENTS_STATE})
        return marginals

    def abridged(self, centre: Tensor, scale: Tensor) -> list[Tensor]:
        """Compress `table` to a third of its bytes: standardised, in float32 and float16."""
        deviations, counts = self.variances.sqrt(), self.counts[:, None]
        shapes = [self.table[:, power - 1] / counts / deviations**power for power in (3, 4)]
        spreads = torch.stack([deviations / scale, *shapes]).nan_to_num(0, 0, 0)
        means = ((self.means - centre) / scale).float()
        return [centre, scale, means, spreads.clamp(-6e4, 6e4).half()]

    @staticmethod
    def unabridged(counts: Tensor, abridged: Sequence[Tensor]) -> Tensor:
        """Rebuild `table` from the result of `abridged`."""
        centre, scale, means, spreads = (each.double() for each in abridged)
        deviations, shapes = spreads[0] * scale, (torch.ones_like(means), *spreads[1:])
        sums = [counts[:, None] * deviations ** (n + 2) * each for n, each in enumerate(shapes)]
        return torch.stack([centre + scale * means, *sums], 1)

    def _pool(self, classes: Tensor, counts: Tensor, table: Tensor) -> None:
        """Merge in the counts and moments of more rows, which belong to `classes`."""
        if not len(self.classes):
            self.classes, self.counts, self.table = classes, counts.clone(), table.clone()
            return
        known = torch.cat([self.classes, classes]).unique()
        self.counts = spread_over(self.counts, self.classes, known)
        self.table = spread_over(self.table, self.classes, known)
        self.classes = known
        places = torch.searchsorted(known, classes)
        for tile in tiles(len(places), table.shape[2], budget=2**16):
            index = places[tile]
            old, old_count = self.table[index], self.counts[index, None]
            new, new_count = table[tile], counts[tile, None]
            mean = old[:, 0] + (new[:, 0] - old[:, 0]) * (new_count / (old_count + new_count))
            sums = _about(mean, old, old_count) + _about(mean, new, new_count)
            self.table[index] = torch.cat([mean[:, None], sums], 1)
        self.counts[places] += counts


def _summarise(values: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The classes of these rows, their counts, and their `[classes, 4, features]` moments."""
    classes, inverse, counts = labels.unique(return_inverse=True, return_counts=True)
    parts = tiles(len(values), values.shape[1], budget=2**17)
    table = values.new_zeros(4, len(classes), values.shape[1], dtype=torch.float64)
    # Measured from the first row, a constant feature keeps exactly its value and no variance.
    origin = values[0].double()
    for part in parts:
        table[0].index_add_(0, inverse[part], values[part].double() - origin)
    table[0].div_(counts[:, None]).add_(origin)
    for part in parts:
        residuals = values[part].double() - table[0].index_select(0, inverse[part])
        squares = residuals * residuals
        table[1].index_add_(0, inverse[part], squares)
        table[2].index_add_(0, inverse[part], residuals.mul_(squares))
        table[3].index_add_(0, inverse[part], squares.square_())
    return classes, counts.double(), table.transpose(0, 1)


def _about(centre: Tensor, table: Tensor, count: Tensor) -> Tensor:
    """The sums of 2nd to 4th powers about `centre` instead of the mean (binomial theorem)."""
    mean, second, third, fourth = table.unbind(1)
    shift = mean - centre
    moved_second = second + count * shift**2
    moved_third = third + shift * (2 * second + moved_second)
    moved_fourth = fourth + shift * (3 * third + 3 * shift * second + moved_third)
    return torch.stack([moved_second, moved_third, moved_fourth], 1)
