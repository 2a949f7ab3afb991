"""Detectors that model the features as Gaussians."""

import math
from dataclasses import dataclass
from itertools import compress
from typing import ClassVar, Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_ood.checks import require_fraction, require_positive
from lightning_ood.detectors.base import Detector
from lightning_ood.functional.compact import InSpan, inner_packed, packed, split
from lightning_ood.functional.gaussian import JITTER, Whitening, gaussian_ratio, whiten
from lightning_ood.functional.numerics import inner, logsumexp, squared_length, tiles
from lightning_ood.functional.typicality import gaussian_surprise
from lightning_ood.rows import Rows
from lightning_ood.statistics import Moments, Statistic


@dataclass(eq=False)
class _Gaussian(InSpan, Detector):
    """Class means under one shared covariance.

    Attributes:
        shrinkage: How far to move the covariance towards its mean variance times the identity.
        jitter: The share of the mean variance that is added to its diagonal.
    """

    shrinkage: float = 0.0
    jitter: float = JITTER

    of: ClassVar[Literal["features", "unit_features"]] = "features"
    bulk: ClassVar[tuple[str, ...]] = ("means",)

    def __post_init__(self) -> None:
        require_fraction(self.shrinkage, "shrinkage")
        require_positive(self.jitter, "jitter")

    def statistics(self) -> dict[str, Statistic]:
        return {"moments": Moments(self.of, spread="pooled")}

    def fit(self, moments: Moments) -> None:
        # A centre that float32 holds exactly can be subtracted from any row without error.
        self.centre = moments.mean.float()
        self.axes, centred = moments.about(self.centre)
        matrix, self.means, self.outside = self._metric(centred)
        self.whitening = packed(matrix)
        self.half_norms = -squared_length(self.means) / 2

    def _metric(self, centred: Moments) -> tuple[Tensor, Tensor, float]:
        """The whitening matrix, the whitened class means, and the weight `outside`."""
        matrix, _, ridge = self._whiten(centred)
        return matrix, centred.means @ matrix.T, 1 / ridge

    def _whiten(self, centred: Moments) -> Whitening:
        return whiten(centred.covariance, self.jitter, self.shrinkage, len(self.centre))

    def _centred(self, rows: Rows) -> Tensor:
        return getattr(rows, self.of) - self.centre

    def _to_nearest_mean(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """The squared distance to the nearest class mean, and that mean's index.

        Inner products only choose the mean. The distance comes from subtracting, which is precise.
        """
        coordinates, missed = split(self._centred(rows), self.axes)
        white = inner_packed(coordinates, self.whitening)
        nearest = inner(white, self.means, self.half_norms).max(1).indices
        within = squared_length(white.sub_(self.means.index_select(0, nearest)))
        return within + self.outside * missed, nearest


class Mahalanobis(_Gaussian):
    """The distance to the nearest class mean under the pooled covariance (arXiv:1807.03888).

    Without labels, all rows are one class.
    """

    def score(self, rows: Rows) -> Tensor:
        return self._to_nearest_mean(rows)[0].sqrt()


class RelativeMahalanobis(_Gaussian):
    """The squared `Mahalanobis` distance, minus that to one overall Gaussian (arXiv:2106.09022)."""

    needs = ("features", "labels")

    # Files of format version 1 store the overall Gaussian separately, instead of `constants`.
    background: Tensor | None = None
    background_offset: Tensor

    def fit(self, moments: Moments) -> None:
        self.background = None
        super().fit(moments)
        self.half_norms -= self.constants / 2

    def _metric(self, centred: Moments) -> tuple[Tensor, Tensor, float]:
        matrix, means, self.constants, outside = gaussian_ratio(
            centred.covariance,
            centred.means - centred.mean,
            centred.counts / centred.counts.sum(),
            self.jitter,
            self.shrinkage,
            len(self.centre),
        )
        return matrix, means + matrix @ centred.mean, outside

    def score(self, rows: Rows) -> Tensor:
        distances, nearest = self._to_nearest_mean(rows)
        if self.background is None:
            return distances + self.constants.index_select(0, nearest)
        overall = inner(self._centred(rows), self.background, self.background_offset)
        return distances - squared_length(overall)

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
        return gaussian_surprise(self._to_nearest_mean(rows)[0], self.rank).abs()

    def _metric(self, centred: Moments) -> tuple[Tensor, Tensor, float]:
        matrix, means, outside = super()._metric(centred)
        self.rank = float(((matrix @ centred.covariance) * matrix).sum())
        return matrix, means, outside


class GMM(_Gaussian):
    """Minus the log-density of a mixture with one Gaussian, and covariance, for each class.

    A class without spread, such as one of a single row, borrows the pooled covariance.
    """

    bulk = ()
    class_axes: Tensor | None = None
    """`[C, K, D]`, each class's axes if all classes have few rows, padded with zeros."""
    lone_peaks: Tensor | None = None
    """The weighted peak log-densities of any classes that borrow the pooled covariance.
    Their means and whitening are in the attributes of `_Gaussian`."""

    def statistics(self) -> dict[str, Statistic]:
        return {"moments": Moments(spread="class")}

    def fit(self, moments: Moments) -> None:
        self.centre = moments.mean.float()
        log_weights = (moments.counts / moments.counts.sum()).log()
        log_weights -= len(self.centre) * math.log(math.tau) / 2
        classes = [each.about(self.centre) for each in moments.of_each_class()]
        varies = torch.stack([centred.scatter.any() for _, centred in classes])
        self.class_axes = self.lone_peaks = None
        self.log_peaks = log_weights[varies]
        if varies.any():
            self._fit_own(list(compress(classes, varies.tolist())))
        if not varies.all():
            self.axes, centred = moments.about(self.centre)
            matrix, log_det, ridge = self._whiten(centred)
            self.whitening, self.outside = packed(matrix), 1 / ridge
            self.means = centred.means[~varies] @ matrix.T
            self.lone_peaks = log_weights[~varies] - log_det / 2

    def _fit_own(self, classes: list[tuple[Tensor | None, Moments]]) -> None:
        """Fit and stack the Gaussians of the classes that have their own covariance."""
        size = max(len(centred.origin) for _, centred in classes)
        axes, matrices, offsets, ridges = [], [], [], []
        for place, (own_axes, centred) in enumerate(classes):
            matrix, log_det, ridge = self._whiten(centred)
            lacking = size - len(matrix)
            self.log_peaks[place] -= log_det / 2
            matrices.append(pad(matrix, (0, lacking, 0, lacking)))
            offsets.append(pad(-matrix @ centred.mean, (0, lacking)))
            ridges.append(ridge)
            if own_axes is not None:
                axes.append(pad(own_axes, (0, 0, 0, lacking)))
        self.class_whitening, self.offsets = torch.cat(matrices), torch.cat(offsets)
        if axes:
            self.class_axes, self.ridges = torch.stack(axes), self.offsets.new_tensor(ridges)

    def score(self, rows: Rows) -> Tensor:
        centred = self._centred(rows)
        classes = len(self.log_peaks) + (0 if self.lone_peaks is None else len(self.lone_peaks))
        parts = tiles(centred.shape[0], classes * len(self.centre))
        return -torch.cat([logsumexp(self._log_densities(centred[tile])) for tile in parts])

    def _log_densities(self, centred: Tensor) -> Tensor:
        """`[N, C]`, the log of each class's density times its share of the reference rows."""
        found = [self.log_peaks - self._to_own(centred) / 2] if len(self.log_peaks) else []
        if self.lone_peaks is not None:
            coordinates, missed = split(centred, self.axes)
            white = inner_packed(coordinates, self.whitening)
            distances = squared_length(white - self.means[:, None]) + self.outside * missed
            found.append(self.lone_peaks - distances.T / 2)
        return torch.cat(found, 1)

    def _to_own(self, centred: Tensor) -> Tensor:
        """The squared distances to the classes that have their own covariance."""
        classes = (len(self.log_peaks), -1)
        if self.class_axes is None:
            white = inner(centred, self.class_whitening, self.offsets)
            return white.square_().unflatten(1, classes).sum(2)
        coordinates, missed = split(centred, self.class_axes)
        matrices = self.class_whitening.unflatten(0, classes).transpose(1, 2)
        white = self.offsets.unflatten(0, classes)[:, None].baddbmm(coordinates, matrices)
        return (squared_length(white) + missed / self.ridges[:, None]).T
