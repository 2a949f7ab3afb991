"""Detectors that compare a row with a bank of reference rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_ood.checks import require_count, require_fraction
from lightning_ood.detectors.base import Detector
from lightning_ood.functional.compact import InSpan, along, inner_packed, packed, span, split
from lightning_ood.functional.density import Kernels, check_bandwidth
from lightning_ood.functional.gaussian import whiten
from lightning_ood.functional.neighbours import Index
from lightning_ood.functional.numerics import inner, length, logsumexp, squared_length, typical
from lightning_ood.rows import Head, Rows
from lightning_ood.statistics import FeatureBank, Statistic
from lightning_ood.statistics.sampling import BANK_SIZE, ids_of


@dataclass(eq=False)
class BankDetector(Detector):
    """A detector that reads a bank of at most `bank_size` reference rows."""

    bank_size: int = field(default=BANK_SIZE, kw_only=True)

    def statistics(self) -> dict[str, Statistic]:
        require_count(self.bank_size, "bank_size")
        return {"bank": FeatureBank(self.bank_size)}


class _Searching(BankDetector):
    """A detector that searches the bank for each row's `k` best matches."""

    k: int
    sketch: Sequence[Tensor] = ()

    def __post_init__(self) -> None:
        require_count(self.k, "k")


@dataclass(eq=False)
class KNN(InSpan, _Searching):
    """The distance to the `k`-th nearest reference row (arXiv:2204.06507).

    Attributes:
        k: Which neighbour to use. If the bank has fewer rows than this, the farthest is used.
        normalize: Scale the features to unit length, after any whitening.
        whiten: Whiten by the bank's covariance, so that neither the columns' units nor their
            correlations matter. This suits tabular data.
        shrinkage: How far whitening first moves the columns' correlations towards zero.
    """

    k: int = 1
    normalize: bool = True
    whiten: bool = False
    shrinkage: float = 1e-3

    bulk = ("points",)
    ids = None  # Each point's index in the reference data, if the rows came with ids.

    def __post_init__(self) -> None:
        super().__post_init__()
        require_fraction(self.shrinkage, "shrinkage")

    @property
    def index(self) -> Index:
        return Index(self.points, self.half_norms, self.sketch)

    @property
    def least_spread(self) -> float:
        """2% of the points' median length, as near copies like video frames all score about 0."""
        return 0.02 * float((-2 * self.half_norms).median().sqrt())

    def fit(self, bank: FeatureBank) -> None:
        points, self.ids = bank.features(), ids_of(bank.keys.sort().values)
        if self.normalize and not self.whiten:
            points /= length(points)[:, None]
        self.centre = points.mean(0) if self.normalize else typical(points)
        self.points = points.sub_(self.centre)
        if self.whiten:
            self._whiten_points()
            self.points = (
                self.points / length(self.points)[:, None] if self.normalize else self.points
            )
        self.half_norms = -squared_length(self.points) / 2
        self.sketch = self.index.best_sketch(self.k)

    def _whiten_points(self) -> None:
        """Whiten the points, standardising each column first so that shrinkage treats all alike."""
        points, sizes = self.points.double(), self.centre.double().abs()
        scales = (points - points.mean(0)).square_().mean(0).sqrt()
        # A constant column gets a tiny scale, so that any clear change in it scores high.
        scales = scales.where(scales > 1e-6 * sizes, 1e-3 * sizes.clamp_min(1))
        points = points / scales
        self.axes = span(points)
        points = along(points, self.axes)
        covariance = torch.atleast_2d(points.T.cov(correction=0))
        matrix, _, ridge = whiten(covariance, shrinkage=self.shrinkage, width=len(scales))
        if self.axes is None:
            self.whitening = packed(matrix / scales).to(self.points)
            self.points = inner_packed(self.points, self.whitening)
        else:
            self.whitening, self.scales, self.outside = packed(matrix), scales, 1 / ridge
            self.points = (points @ matrix.T).to(self.points)

    def score(self, rows: Rows) -> Tensor:
        queries, missed = self._queries(self._centred(rows))
        kth = self.index.search(queries, self.k)[1][:, -1]
        # Inner products lose digits, so they only choose the point. Subtracting gives the distance.
        within = torch.linalg.vector_norm(queries - self.points[kth], dim=1)
        return within if self.axes is None else (within.square() + self.outside * missed).sqrt()

    def nearest(self, rows: Rows) -> Tensor:
        """The position of each row's nearest point."""
        return self.index.search(self._queries(self._centred(rows))[0], 1)[1][:, 0]

    def blame(self, rows: Rows) -> Tensor:
        """`[N, D]`: how far changing each column alone could cut the row's squared distance.

        That distance is to the bank's mean, as the nearest point is often odd in the same way.
        """
        centred = self._centred(rows)
        steps, missed = self._queries(torch.eye(centred.shape[1]).to(centred))
        slopes = inner(self._queries(centred)[0] - self.points.mean(0), steps)
        if self.axes is not None:
            scaled = centred / self.scales
            slopes += self.outside * (scaled - along(scaled, self.axes) @ self.axes) / self.scales
        return slopes.square() / (squared_length(steps) + self.outside * missed)

    def _centred(self, rows: Rows) -> Tensor:
        return (
            rows.unit_features if self.normalize and not self.whiten else rows.features
        ) - self.centre

    def _queries(self, centred: Tensor) -> tuple[Tensor, Tensor | float]:
        """The rows in the points' coordinates, and their squared length outside the `axes`."""
        queries, missed = split(centred if self.axes is None else centred / self.scales, self.axes)
        queries = inner_packed(queries, self.whitening) if self.whiten else queries
        if not (self.whiten and self.normalize):
            return queries, missed
        squares = (squared_length(queries) + self.outside * missed).clamp_min(1e-30)
        return queries * squares.rsqrt()[:, None], missed / squares


@dataclass(eq=False)
class KDE(BankDetector):
    """Minus the log of a Gaussian kernel density over the bank (Parzen, 1962).

    Attributes:
        bandwidth: A number, `"scott"`, or `"cv"` for the best held-out likelihood.
    """

    bandwidth: Any = "cv"  # Hydra refuses a union with literals.

    def __post_init__(self) -> None:
        check_bandwidth(self.bandwidth)

    def fit(self, bank: FeatureBank) -> None:
        self.kernels = list(Kernels.fit(bank.features(), self.bandwidth))

    def score(self, rows: Rows) -> Tensor:
        return -Kernels(*self.kernels).log_density(rows.features)


@dataclass(eq=False)
class NNGuide(_Searching):
    """The energy, times the mean of the `k` best confidence-weighted cosines (arXiv:2309.14888)."""

    k: int = 10

    name = "nnguide"
    needs = ("features", "head")

    @property
    def index(self) -> Index:
        return Index(self.points, torch.zeros_like(self.points[:, 0]), self.sketch)

    def fit(self, bank: FeatureBank, head: Head) -> None:
        features = bank.features()
        confidence = logsumexp(head(features))
        self.points = features.div_(length(features)[:, None]).mul_(confidence[:, None])
        self.sketch = self.index.best_sketch(self.k)

    def score(self, rows: Rows) -> Tensor:
        guidance = self.index.search(rows.unit_features, self.k)[0].mean(1)
        return -logsumexp(rows.logits) * guidance
