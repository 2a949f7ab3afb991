"""Class means and covariances."""

import math
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass
from typing import Literal, Self

import torch
from torch import Tensor

from lightning_ood.functional.compact import along, are_few, span
from lightning_ood.functional.numerics import allocate, inner, length, typical
from lightning_ood.rows import Rows
from lightning_ood.statistics.base import Statistic, require_room, spread_over

_PANEL = 256


@dataclass(eq=False)
class Moments(Statistic):
    """The count and mean of each class and, if asked for, the covariance about those means.

    The covariance comes from the scatter, which is the sum of the residuals' outer products. While
    there are few rows for their width, `update` keeps the rows instead of the scatter, and `about`
    gives the covariance within their span.

    Attributes:
        of: Which attribute of the rows to summarise.
        by: What defines a class. `"correct"` uses the label, and skips misclassified rows.
            With None, or without labels, all rows are one class.
        spread: No covariance, one `"pooled"` over the classes, or one for each `"class"`.
        classes: `[C]`, the class numbers in rising order.
        counts: `[C]`, the rows in each class. Counts, means and covariances are float64.
    """

    of: Literal["features", "unit_features", "lengths", "probabilities"] = "features"
    by: Literal["labels", "predicted", "correct"] | None = "labels"
    spread: Literal["pooled", "class"] | None = None

    def __post_init__(self) -> None:
        self.classes = torch.empty(0, dtype=torch.long)
        self.counts = torch.empty(0)
        # Means are kept relative to a typical row, so that no digits go to a large common offset.
        self.origin = torch.empty(0)
        self.offsets = torch.empty(0)
        self.scatter = torch.empty(0)  # Only its upper triangle is kept up to date.
        self.kept: list[tuple[Tensor, Tensor]] = []  # Rows and labels, until there is a scatter.
        # The median and the greatest distance of rows from the origin, for `_has_outlier`.
        self.usual_reach, self.longest_reach = math.inf, 0.0

    @property
    def needs_logits(self) -> bool:
        return self.of == "probabilities" or self.by in ("predicted", "correct")

    @property
    def means(self) -> Tensor:
        """`[C, D]`, the mean of each class."""
        return self.origin + self.offsets

    @property
    def mean(self) -> Tensor:
        """`[D]`, the mean of all rows."""
        return self.origin + self.counts @ self.offsets / self.counts.sum()

    @property
    def covariance(self) -> Tensor:
        """The biased covariance about the class means: `[D, D]` if pooled, or else `[C, D, D]`."""
        rows = self.counts[:, None, None] if self.spread == "class" else self.counts.sum()
        scatter = self._summed()
        return scatter.triu().add_(scatter.triu(1).mT).div_(rows)

    @property
    def total_covariance(self) -> Tensor:
        """`[D, D]`, the covariance about the mean of all rows. Needs `spread="pooled"`."""
        between = (self.means - self.mean) * (self.counts / self.counts.sum()).sqrt()[:, None]
        return self.covariance.addmm_(between.T, between)

    def about(self, centre: Tensor) -> tuple[Tensor | None, "Moments"]:
        """Centre on `centre`, and return axes that span the rows and the pooled moments along them.

        With many rows the axes are None, and the moments are those of the centred columns.
        """
        axes, pooled = None, copy(self)
        pooled.spread, pooled.origin, pooled.kept = "pooled", self.origin - centre, []
        if self.kept:
            axes = span(torch.cat([values for values, _ in self.kept]).double() - centre)
            residuals = along(self._residuals()[0], axes)
            pooled.origin, pooled.offsets = along(pooled.origin, axes), along(self.offsets, axes)
            pooled.scatter = residuals.T @ residuals
        elif self.spread == "class":
            pooled.scatter = self.scatter.sum(0)
        return axes, pooled

    def of_each_class(self) -> Iterator["Moments"]:
        """Yield the moments of each class on its own. Needs `spread="class"`."""
        if self.kept:
            kept = list(_grouped(*map(torch.cat, zip(*self.kept, strict=True))))
        for place in range(len(self.classes)):
            part = copy(self)
            for name in ("classes", "counts", "offsets", "scatter"):
                setattr(part, name, getattr(self, name)[place : place + 1])
            if self.kept:
                values = kept[place][1]
                part.kept = [(values, part.classes.expand(len(values)))]
            yield part

    def check_size(self, first: Rows) -> None:
        if self.spread and "features" in first:
            counts = torch.tensor([len(first)])
            if self.by == "labels" and "labels" in first:
                counts = first.labels.unique(return_counts=True)[1]
            width = first.features.shape[1]
            self._require_room(width, len(counts), self._few_rows(counts, width))

    def _few_rows(self, counts: Tensor, width: int) -> int | None:
        """The row count of the largest covariance, or None if that is not few for `width`."""
        rows = int(counts.max() if self.spread == "class" else counts.sum())
        return rows if are_few(rows, width) else None

    def _require_room(self, width: int, classes: int, few_rows: int | None = None) -> None:
        if self.spread == "class":
            require_room(
                8 * classes * width * (few_rows or width),
                f"A covariance for each of {classes:,} classes over {width:,} features",
                "Use a detector with one pooled covariance, such as 'mahalanobis'.",
            )
        elif self.spread == "pooled":
            require_room(
                8 * width * (few_rows or width),
                f"A covariance over {width:,} features",
                "Pool the features, choose a narrower `layer`, or use a detector such as 'knn'.",
            )

    def update(self, rows: Rows) -> None:
        values, labels = getattr(rows, self.of), rows.labels if self.by else None
        if self.by == "predicted":
            labels = rows.predicted
        elif self.by == "correct":
            right = (rows.predicted == rows.labels).nonzero()[:, 0]
            values, labels = values.index_select(0, right), rows.labels[right]
        if len(values):
            self.add(values, labels, may_keep=True)

    def add(self, values: Tensor, labels: Tensor | None = None, may_keep: bool = False) -> None:
        """Add rows. `may_keep` allows storing them instead of their scatter while they are few."""
        if self.by is None and not self.spread:
            # A plain mean takes one pass and needs no shift, as torch's cascade sum is accurate.
            if not len(self.classes):
                self._include(values.new_zeros(1, dtype=torch.long), values)
            self.counts += len(values)
            shift = values.mean(0) - self.origin - self.offsets
            self.offsets += shift * (len(values) / self.counts)
            return
        if labels is None:
            labels = values.new_zeros(len(values), dtype=torch.long)
        classes, inverse, counts = labels.unique(return_inverse=True, return_counts=True)
        index = self._include(classes, values)
        if keeps := self._settle_form(index, counts, may_keep):
            self.kept.append((values.clone(), labels.clone()))
        values, spare = self._from_origin(values)
        sums = values.new_zeros(len(classes), values.shape[1]).index_add_(0, inverse, values)
        offsets = sums.double() / counts[:, None]
        shift, old_share = self._pool(index, counts, offsets)
        if self.spread and not keeps:
            # Centring here makes the block's scatter include the term for the shift of the means.
            centres = (offsets - old_share.sqrt() * shift).to(values.dtype)
            values -= torch.index_select(centres, 0, inverse, out=spare)
            if values.dtype == torch.float32:  # `inner` needs each column to be contiguous.
                values = spare.view(values.T.shape).copy_(values.T).T
            self._add_scatter(self.scatter, values, index[inverse])

    def _from_origin(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """`values - origin`, in float64 where needed, and a scratch tensor of the same size."""
        # float32 products are twice as fast, but blur the zero eigenvalues that few rows leave and
        # drown the other rows in an outlier's rounding. Narrow features cost little either way.
        width = values.shape[1]
        few = self.counts.sum() + len(values) <= width
        if self.spread and (width <= 256 or few or self._has_outlier or self.spread == "class"):
            values = values.double()
        # One allocation, as glibc would hand several back to the system after every block.
        shifted, spare = allocate(values, 2 * len(values)).chunk(2)
        torch.sub(values, self.origin.to(values.dtype), out=shifted)
        if self.spread and values.dtype == torch.float32:
            lengths = length(shifted)
            self._note_reach(float(lengths.median()), float(lengths.max()))
            if self._has_outlier:
                return self._from_origin(values)
        return shifted, spare

    def _note_reach(self, usual: float, longest: float) -> None:
        self.usual_reach = min(self.usual_reach, usual)
        self.longest_reach = max(self.longest_reach, longest)

    @property
    def _has_outlier(self) -> bool:
        return self.longest_reach > 32 * self.usual_reach

    def as_one_class(self) -> "Moments":
        """The moments of the same rows with all classes pooled into one. Needs `spread="class"`."""
        total = Moments(spread="class")
        for part in self.of_each_class():
            part.classes = torch.zeros_like(part.classes)
            part.kept = [(values, torch.zeros_like(labels)) for values, labels in part.kept]
            total.merge(part)
        return total

    def merge(self, other: Self) -> None:
        if not len(other.classes):
            return
        index = self._include(other.classes, other.origin[None])
        keeps = self._settle_form(index, other.counts, may_keep=bool(other.kept))
        self._note_reach(other.usual_reach, other.longest_reach)
        offsets = other.offsets + (other.origin - self.origin)
        shift, old_share = self._pool(index, other.counts, offsets)
        if keeps:
            self.kept += other.kept
        elif self.spread:
            self.scatter[index if self.spread == "class" else ...] += other._summed()
            shift *= (old_share * other.counts[:, None]).sqrt()
            self._add_scatter(self.scatter, shift, index)

    def _include(self, classes: Tensor, values: Tensor) -> Tensor:
        """Add any new `classes` to the per-class tensors, and return the classes' indices there."""
        width = values.shape[1]
        known = torch.cat([self.classes.to(classes.device), classes]).unique()
        if not len(self.classes):
            self.origin = typical(values).double()
            if self.of == "probabilities":  # Beside an origin near 1, tiny ones would round away.
                self.origin.zero_()
            self.classes = known[:0]
            self.counts, self.offsets = self.origin.new_zeros(0), self.origin.new_zeros(0, width)
        self.counts = spread_over(self.counts, self.classes, known)
        self.offsets = spread_over(self.offsets, self.classes, known)
        if self.scatter.ndim == 3:
            self._require_room(width, len(known))
            self.scatter = spread_over(self.scatter, self.classes, known)
        self.classes = known
        return torch.searchsorted(known, classes)

    def _settle_form(self, index: Tensor, counts: Tensor, may_keep: bool) -> bool:
        """Whether to store the new rows themselves. If not, make sure that the scatter exists."""
        if not self.spread or self.scatter.ndim > 1:
            return False
        width = len(self.origin)
        few_rows = self._few_rows(self.counts.index_add(0, index, counts.double()), width)
        if may_keep and few_rows:
            self._require_room(width, len(self.classes), few_rows)
            return True
        self.scatter, self.kept = self._summed(), []
        return False

    def _summed(self) -> Tensor:
        """The scatter. While only rows are kept, it is computed from them."""
        if self.scatter.ndim > 1:
            return self.scatter
        classes, width = self.offsets.shape
        self._require_room(width, classes)
        tables = [classes] if self.spread == "class" else []
        scatter = self.origin.new_zeros(*tables, width, width)
        if self.kept:
            self._add_scatter(scatter, *self._residuals())
        return scatter

    def _residuals(self) -> tuple[Tensor, Tensor]:
        """The kept rows minus their class means, and the index of each row's class."""
        values, labels = map(torch.cat, zip(*self.kept, strict=True))
        values, index = values.double().sub_(self.origin), torch.searchsorted(self.classes, labels)
        # Recomputing the means from these values gives a class's only row a residual of exactly 0.
        sums = torch.zeros_like(self.offsets).index_add_(0, index, values)
        return values.sub_(sums.div_(self.counts[:, None])[index]), index

    def _pool(self, index: Tensor, counts: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        """Merge in new class means. Returns new minus old means, and the old rows' share."""
        old_share = (self.counts[index] / (self.counts[index] + counts))[:, None]
        shift = offsets - self.offsets[index]
        self.counts[index] += counts
        self.offsets[index] = offsets - old_share * shift
        return shift, old_share

    def _add_scatter(self, scatter: Tensor, residuals: Tensor, index: Tensor) -> None:
        if self.spread == "pooled":
            _add_upper_gram(scatter, residuals)
            return
        for place, group in _grouped(residuals, index):
            _add_upper_gram(scatter[place], group)


def _grouped(values: Tensor, labels: Tensor) -> Iterator[tuple[int, Tensor]]:
    present, counts = labels.unique(return_counts=True)
    return zip(present.tolist(), values[labels.argsort()].split(counts.tolist()), strict=True)


def _add_upper_gram(total: Tensor, rows: Tensor) -> None:
    """Add the upper triangle of `rows.T @ rows`, at little over half the whole product's cost."""
    for start in range(0, rows.shape[1], _PANEL):
        panel = slice(start, start + _PANEL)
        total[: panel.stop, panel] += inner(rows.T[: panel.stop], rows.T[panel])
