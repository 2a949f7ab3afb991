"""Detectors that model the features as Gaussians."""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor

from lightning_ood.checks import require_fraction, require_positive
from lightning_ood.detectors.base import Detector
from lightning_ood.functional.gaussian import JITTER, Whitening, whiten
from lightning_ood.functional.numerics import inner, logsumexp, squared_length, tiles
from lightning_ood.functional.typicality import gaussian_surprise
from lightning_ood.rows import Rows
from lightning_ood.statistics import Moments, Statistic


@dataclass(eq=False)
class _Gaussian(Detector):
    """Class means under one shared covariance.

    Attributes:
        shrinkage: How far to move the covariance towards its mean variance times the identity.
        jitter: The share of the mean variance that is added to its diagonal.
    """

    shrinkage: float = 0.0
    jitter: float = JITTER

    of: ClassVar[Literal["features", "unit_features"]] = "features"

    def __post_init__(self) -> None:
        require_fraction(self.shrinkage, "shrinkage")
        require_positive(self.jitter, "jitter")

    def statistics(self) -> dict[str, Statistic]:
        return {"moments": Moments(self.of, spread="pooled")}

    def fit(self, moments: Moments) -> None:
        self.whitening = self._whiten(moments.covariance).matrix
        self.means = self._centred_means(moments) @ self.whitening.T
        self.half_norms = -squared_length(self.means) / 2

    def _centred_means(self, moments: Moments) -> Tensor:
        # A centre that float32 holds exactly can be subtracted from any row without error.
        self.centre = moments.mean.float()
        return moments.means - self.centre

    def _whiten(self, covariance: Tensor) -> Whitening:
        return whiten(covariance, self.jitter, self.shrinkage)

    def _centred(self, rows: Rows) -> Tensor:
        return getattr(rows, self.of) - self.centre

    def _to_nearest_mean(self, centred: Tensor) -> Tensor:
        """The squared distance. Products choose the mean; subtracting it keeps the digits."""
        white = inner(centred, self.whitening).contiguous()
        nearest = inner(white, self.means, self.half_norms).max(1).indices
        return squared_length(white.sub_(self.means.index_select(0, nearest)))


class Mahalanobis(_Gaussian):
    """The distance to the nearest class mean under the pooled covariance (arXiv:1807.03888).

    Without labels, all rows are one class.
    """

    def score(self, rows: Rows) -> Tensor:
        return self._to_nearest_mean(self._centred(rows)).sqrt()


class RelativeMahalanobis(_Gaussian):
    """The squared distance, minus that under one overall Gaussian (arXiv:2106.09022)."""

    needs = ("features", "labels")

    def fit(self, moments: Moments) -> None:
        super().fit(moments)
        total = moments.total_covariance
        # The same jitter in both, so that a direction in which no row varies cancels.
        share = float(moments.spread_within / total.trace().clamp_min(1e-300)) or 1.0
        self.background = whiten(total, self.jitter * share, self.shrinkage).matrix
        self.background_offset = self.background @ (self.centre - moments.mean)

    def score(self, rows: Rows) -> Tensor:
        centred = self._centred(rows)
        overall = squared_length(inner(centred, self.background, self.background_offset))
        return self._to_nearest_mean(centred) - overall

    def suits(self, rows: Rows) -> bool:
        return len(self.means) > 1


class MahalanobisPlusPlus(Mahalanobis):
    """`Mahalanobis` on features of unit length (arXiv:2505.18032)."""

    name = "mahalanobis++"
    of = "unit_features"


class RelativeMahalanobisPlusPlus(RelativeMahalanobis):
    """`RelativeMahalanobis` on features of unit length (arXiv:2505.18032)."""

    name = "relative_mahalanobis++"
    of = "unit_features"


class Typicality(_Gaussian):
    """The gap between `-log p(z)` and the entropy, under the nearest class's Gaussian."""

    def score(self, rows: Rows) -> Tensor:
        # Only the directions in which the features vary add to an ID row's distance.
        return gaussian_surprise(self._to_nearest_mean(self._centred(rows)), self.rank).abs()

    def fit(self, moments: Moments) -> None:
        super().fit(moments)
        self.rank = float(((self.whitening @ moments.covariance) * self.whitening).sum())


class GMM(_Gaussian):
    """Minus the log-density of a mixture with one Gaussian, and covariance, for each class."""

    def statistics(self) -> dict[str, Statistic]:
        return {"moments": Moments(spread="class")}

    def fit(self, moments: Moments) -> None:
        covariances = moments.covariance
        # A class with one row has no spread, so it borrows the others'.
        pooled = torch.tensordot(moments.counts, covariances, 1) / moments.counts.sum()
        factors = [self._whiten(own if own.any() else pooled) for own in covariances]
        whitening, log_dets = (torch.stack(parts) for parts in zip(*factors, strict=True))
        self.whitening = whitening.flatten(0, 1)
        self.offsets = -(whitening @ self._centred_means(moments)[:, :, None]).flatten()
        log_priors = (moments.counts / moments.counts.sum()).log()
        self.log_peaks = log_priors - (log_dets + len(pooled) * math.log(math.tau)) / 2

    def score(self, rows: Rows) -> Tensor:
        centred = self._centred(rows)
        white = (
            inner(centred[tile], self.whitening, self.offsets)
            for tile in tiles(centred.shape[0], len(self.whitening))
        )
        classes = (len(self.log_peaks), -1)
        distances = torch.cat([part.square_().unflatten(1, classes).sum(2) for part in white])
        return -logsumexp(self.log_peaks - distances / 2)
