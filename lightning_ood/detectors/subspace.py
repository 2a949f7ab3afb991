"""Detectors that use the directions in which the reference features hardly vary."""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from lightning_ood.checks import require_count
from lightning_ood.detectors.base import Detector
from lightning_ood.functional.compact import InSpan, split
from lightning_ood.functional.numerics import inner, length, squared_length
from lightning_ood.rows import Head, Rows
from lightning_ood.statistics import FeatureBank, Moments, Statistic
from lightning_ood.statistics.sampling import SMALL_BANK


def _least_squares(matrix: Tensor, target: Tensor) -> Tensor:
    """`pinv(matrix) @ target`, through the smaller Gram matrix, which is faster than an SVD."""
    # Singular values below float32's rounding are noise, as in a head whose rows sum to 0.
    invert = partial(torch.linalg.pinv, rtol=1e-6**2, hermitian=True)
    if len(matrix) <= matrix.shape[1]:
        return matrix.T @ (invert(matrix @ matrix.T) @ target)
    return invert(matrix.T @ matrix) @ (matrix.T @ target)


def _second_moment(moments: Moments) -> Tensor:
    return moments.total_covariance.addr_(moments.mean, moments.mean)


@dataclass(eq=False)
class Residual(InSpan, Detector):
    """The features' length outside their principal subspace (arXiv:2203.10807).

    Attributes:
        dimensions: The size of that subspace. By default half the features, or half the rows if
            those are fewer.
    """

    dimensions: int | None = None

    needs = ("features", "head")
    rounding = 0.0

    @property
    def least_spread(self) -> float:
        """A floor above rounding error, which is all that low-rank features leave as a residual."""
        return 100 * self.rounding

    def __post_init__(self) -> None:
        if self.dimensions is not None:
            require_count(self.dimensions, "dimensions")

    def statistics(self) -> dict[str, Statistic]:
        return {"moments": Moments(spread="pooled")}

    def fit(self, moments: Moments, head: Head) -> None:
        width = len(moments.mean)
        dimensions = self.dimensions or min(width, int(moments.counts.sum())) // 2
        if dimensions >= width:
            raise ValueError(f"`dimensions` must be below the {width} features, not {dimensions}.")
        self.origin = -_least_squares(head.weight.double(), head.bias.double())
        self.axes, shifted = moments.about(self.origin)
        rising = torch.linalg.eigh(_second_moment(shifted)).eigenvectors
        # If `dimensions` exceeds the rows, the subspace is their span, with no arbitrary axes.
        self.minor_axes = rising[:, : -dimensions or None].T.contiguous()
        self.rounding = 1e-6 * float(shifted.mean.norm())

    def score(self, rows: Rows) -> Tensor:
        return self._residual(rows.features)

    def _residual(self, features: Tensor) -> Tensor:
        axes = None if self.axes is None else self.axes.to(features)
        coordinates, missed = split(features - self.origin.to(features), axes)
        within = length(inner(coordinates, self.minor_axes.to(features)))
        return within if axes is None else (within.square() + missed).sqrt().clamp_min(1e-30)


class ViM(Residual):
    """The energy plus the residual, scaled to the size of the logits (arXiv:2203.10807).

    That scale comes from a sample of 4,096 reference rows.
    """

    name = "vim"

    def statistics(self) -> dict[str, Statistic]:
        return super().statistics() | {"bank": FeatureBank(SMALL_BANK)}

    def fit(self, moments: Moments, head: Head, bank: FeatureBank) -> None:  # type: ignore[override]
        super().fit(moments, head)
        features = bank.features()
        residual = self._residual(features).mean().clamp_min(1e-6 * length(features).mean())
        # With negative logits the paper's ratio would flip the residual's sign, hence the `abs`.
        self.alpha = head(features).amax(1).mean().abs() / residual
        self.rounding *= float(self.alpha)

    def score(self, rows: Rows) -> Tensor:
        return self.alpha * self._residual(rows.features) + rows.task.energy(rows.logits)


class PNML(Detector):
    """The regret of the predictive normalised maximum likelihood (arXiv:2110.09246)."""

    needs = ("features", "head", "softmax")

    def statistics(self) -> dict[str, Statistic]:
        return {"moments": Moments("unit_features", spread="pooled")}

    def fit(self, moments: Moments, head: Head) -> None:
        self.weight, self.bias = head
        span, within = moments.about(torch.zeros_like(moments.mean))
        # The pseudo-inverse, without the directions whose variance is within float32's rounding.
        spread, axes = torch.linalg.eigh(_second_moment(within) * moments.counts.sum())
        kept = spread > len(moments.mean) * torch.finfo(torch.float32).eps * spread[-1]
        whitening = (axes[:, kept] * spread[kept].rsqrt()).T.contiguous()
        self.whitening = whitening if span is None else whitening @ span

    def score(self, rows: Rows) -> Tensor:
        log_p = inner(rows.unit_features, self.weight, self.bias).log_softmax(1)
        leverage = squared_length(inner(rows.unit_features, self.whitening))[:, None]
        # p / (p + (1 - p) * p ** (leverage / (1 + leverage))), divided through by p.
        odds = -log_p.expm1() * (-log_p / (1 + leverage)).exp()
        return (1 / (1 + odds)).sum(1).log() / math.log(log_p.shape[1])
