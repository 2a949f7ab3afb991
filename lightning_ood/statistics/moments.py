"""Class means and covariances."""

import math
from copy import copy
from dataclasses import dataclass
from typing import Literal, Self

import torch
from torch import Tensor

from lightning_ood.functional.numerics import allocate, inner, length, typical
from lightning_ood.rows import Rows
from lightning_ood.statistics.base import Statistic, require_room, spread_over

_PANEL = 256


@dataclass(eq=False)
class Moments(Statistic):
    """The count and mean of each class and, if asked for, the covariance about those means.

    Attributes:
        of: Which attribute of the rows to summarise.
        by: What makes a class. `"correct"` is the label, over the rightly classified rows.
            With None, or without labels, all rows are one class.
        spread: No covariance, one `"pooled"` over the classes, or one for each `"class"`.
        classes: `[C]`, sorted.
        counts: `[C]`, in float64 as everything here is.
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
        self.usual_reach, self.longest_reach = math.inf, 0.0  # Of the rows, from the origin.

    @property
    def needs_logits(self) -> bool:
        return self.of == "probabilities" or self.by in ("predicted", "correct")

    @property
    def means(self) -> Tensor:
        """`[C, D]`."""
        return self.origin + self.offsets

    @property
    def mean(self) -> Tensor:
        """`[D]`, over all rows."""
        return self.origin + self.counts @ self.offsets / self.counts.sum()

    @property
    def covariance(self) -> Tensor:
        """About the class means, over the number of rows: `[D, D]`, or `[C, D, D]` by class."""
        rows = self.counts[:, None, None] if self.spread == "class" else self.counts.sum()
        return self.scatter.triu().add_(self.scatter.triu(1).mT).div_(rows)

    @property
    def spread_within(self) -> Tensor:
        """The trace of the pooled covariance."""
        return self.scatter.trace() / self.counts.sum()

    @property
    def total_covariance(self) -> Tensor:
        """`[D, D]`, about the mean of all rows. Needs `spread="pooled"`."""
        between = (self.means - self.mean) * (self.counts / self.counts.sum()).sqrt()[:, None]
        return self.covariance.addmm_(between.T, between)

    def check_size(self, first: Rows) -> None:
        if self.spread and "features" in first:
            by_class = self.spread == "class" and "labels" in first
            classes = len(first.labels.unique()) if by_class else 1
            self._require_room(first.features.shape[1], classes)

    def _require_room(self, width: int, classes: int) -> None:
        if self.spread == "class":
            require_room(
                8 * classes * width**2,
                f"A covariance for each of {classes:,} classes over {width:,} features",
                "Use a detector with one pooled covariance, such as 'mahalanobis'.",
            )
        elif self.spread == "pooled":
            require_room(
                8 * width**2,
                f"A covariance over {width:,} features",
                "Pool the features, choose a narrower `layer`, or use a detector such as 'knn'.",
            )

    def update(self, rows: Rows) -> None:
        values = getattr(rows, self.of)
        if self.by == "predicted":
            self.add(values, rows.predicted)
        elif self.by == "correct":
            if len(right := (rows.predicted == rows.labels).nonzero()[:, 0]):
                self.add(values.index_select(0, right), rows.labels[right])
        else:
            self.add(values, rows.labels if self.by else None)

    def add(self, values: Tensor, labels: Tensor | None = None) -> None:
        if self.by is None and not self.spread:
            # One pass with no origin, as torch sums a whole column in accurate cascades.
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
        values, spare = self._from_origin(values)
        sums = values.new_zeros(len(classes), values.shape[1]).index_add_(0, inverse, values)
        offsets = sums.double() / counts[:, None]
        shift, old_share = self._pool(index, counts, offsets)
        if self.spread:
            # About this point, the block's own scatter already includes the means' shift.
            centres = (offsets - old_share.sqrt() * shift).to(values.dtype)
            values -= torch.index_select(centres, 0, inverse, out=spare)
            if values.dtype == torch.float32:  # `inner` wants each column in one piece.
                values = spare.view(values.T.shape).copy_(values.T).T
            self._add_scatter(values, index[inverse])

    def _from_origin(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """`values - origin` in a precision that is enough, and spare room of that size."""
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
        """The same rows without their labels. Needs `spread="class"`."""
        total = Moments(spread="class")
        for place in range(len(self.classes)):
            part = copy(self)
            part.classes = self.classes.new_zeros(1)
            for name in ("counts", "offsets", "scatter"):
                setattr(part, name, getattr(self, name)[place : place + 1])
            total.merge(part)
        return total

    def merge(self, other: Self) -> None:
        if not len(other.classes):
            return
        index = self._include(other.classes, other.origin[None])
        self._note_reach(other.usual_reach, other.longest_reach)
        offsets = other.offsets + (other.origin - self.origin)
        shift, old_share = self._pool(index, other.counts, offsets)
        if self.spread == "class":
            self.scatter[index] += other.scatter
        elif self.spread:
            self.scatter += other.scatter
        if self.spread:
            self._add_scatter(shift * (old_share * other.counts[:, None]).sqrt(), index)

    def _include(self, classes: Tensor, values: Tensor) -> Tensor:
        """Make room for `classes`, and return their rows in the tables."""
        width = values.shape[1]
        known = torch.cat([self.classes.to(classes.device), classes]).unique()
        self._require_room(width, len(known))
        if not len(self.classes):
            self.origin = typical(values).double()
            if self.of == "probabilities":  # Beside an origin near 1, tiny ones would round away.
                self.origin.zero_()
            self.classes = known[:0]
            self.counts, self.offsets = self.origin.new_zeros(0), self.origin.new_zeros(0, width)
            shapes = {None: (0,), "pooled": (width, width), "class": (0, width, width)}
            self.scatter = self.origin.new_zeros(shapes[self.spread])
        self.counts = spread_over(self.counts, self.classes, known)
        self.offsets = spread_over(self.offsets, self.classes, known)
        if self.spread == "class":
            self.scatter = spread_over(self.scatter, self.classes, known)
        self.classes = known
        return torch.searchsorted(known, classes)

    def _pool(self, index: Tensor, counts: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        """Pool new class means with the old. Returns new minus old, and the old rows' share."""
        old_share = (self.counts[index] / (self.counts[index] + counts))[:, None]
        shift = offsets - self.offsets[index]
        self.counts[index] += counts
        self.offsets[index] = offsets - old_share * shift
        return shift, old_share

    def _add_scatter(self, residuals: Tensor, index: Tensor) -> None:
        if self.spread == "pooled":
            _add_upper_gram(self.scatter, residuals)
            return
        present, counts = index.unique(return_counts=True)
        groups = residuals[index.argsort()].split(counts.tolist())
        for row, group in zip(present.tolist(), groups, strict=True):
            _add_upper_gram(self.scatter[row], group)


def _add_upper_gram(total: Tensor, rows: Tensor) -> None:
    """Add the upper triangle of `rows.T @ rows`, at little over half the whole product's cost."""
    for start in range(0, rows.shape[1], _PANEL):
        panel = slice(start, start + _PANEL)
        total[: panel.stop, panel] += inner(rows.T[: panel.stop], rows.T[panel])
