"""The credibility `exp(-KL)` of one Gaussian against another, with its integrals and peaks.

Equation numbers are those of Bansal et al., "PLSP (Pre-hoc Liminal Space Profiling)". All
arguments broadcast. `mean` and `std` are the test set's; `train` is the training set's pair.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np
import scipy
import torch
from torch import Tensor

from lightning_ood.functional.numerics import tiles

KL = Literal["forward", "reverse"]

_ROOT_E_TAU = math.sqrt(math.e * math.tau)


class Gaussians(NamedTuple):
    mean: Tensor
    std: Tensor

    def rows(self, index: Tensor | slice) -> "Gaussians":
        return Gaussians(self.mean[index], self.std[index])


def _exp_minus_kl(gap: Tensor, std: Tensor, other_std: Tensor) -> Tensor:
    """Equations 1 and 3, for KL(N(0, std) || N(gap, other_std))."""
    exponent = 0.5 - (std.square() + gap.square()) / (2 * other_std.square())
    return exponent.clamp_min_(-300).exp_().mul_(std / other_std)


def _mass_within(bound: float, mean: Tensor, std: Tensor) -> Tensor:
    return torch.special.ndtr((bound - mean) / std) - torch.special.ndtr((-bound - mean) / std)


class Direction(ABC):
    """One direction of the KL divergence, with the credibility formulas that depend on it."""

    @abstractmethod
    def order(self, train: Tensor, test: Tensor) -> tuple[Tensor, Tensor]:
        """Order a training value and a test value as the first and second argument of the KL."""

    def credibility(self, train: Gaussians, mean: Tensor, std: Tensor) -> Tensor:
        return _exp_minus_kl(mean - train.mean, *self.order(train.std, std))

    def area_over_mean(self, train: Gaussians, std: Tensor, bound: float) -> Tensor:
        """Equation 5: the integral of the credibility over test means from `-bound` to `bound`."""
        first, second = self.order(train.std, std)
        mass = _mass_within(bound, train.mean, second)
        return _ROOT_E_TAU * first * (-((first / second) ** 2) / 2).exp() * mass

    @abstractmethod
    def area_over_std(self, train: Gaussians, mean: Tensor, bound: float) -> Tensor:
        """Equation 7: the integral of the credibility over test deviations from 0 to `bound`."""

    @abstractmethod
    def volume(self, train: Gaussians, mean_max: float, std_max: float) -> Tensor:
        """Equation 11: the integral of the credibility over both test means and deviations."""

    @abstractmethod
    def best_std(self, train: Gaussians, mean: Tensor) -> Tensor:
        """The test deviation at which a feature is most credible."""

    def expected(self, rows: Tensor, kurtosis: Tensor) -> Tensor:
        """The mean credibility of `rows` rows drawn from the training distribution itself.

        Their mean is taken as Gaussian, and their variance as a gamma variable with the spread
        that the kurtosis gives it. Both are exact for Gaussian features.
        """
        shape = (rows - 1) / ((kurtosis - 1) * (rows - 1) / rows + 2 / rows)
        step = 0.6 / (shape + 0.5).sqrt()
        log_scale = (shape * rows / (rows - 1)).log()
        total, one = torch.zeros_like(shape), torch.ones_like(shape)
        for node in range(-22, 18):  # The trapezoid rule over the log of the variance.
            log_variance = node * step
            scaled = log_variance + log_scale
            density = (shape * scaled - scaled.exp() - shape.lgamma()).clamp_min(-300).exp()
            first, second = self.order(one, (log_variance / 2).exp())
            over_means = (1 + 1 / (rows * second**2)).rsqrt()
            total += step * density * over_means * _exp_minus_kl(0 * one, first, second)
        return total


class Forward(Direction):
    """KL(test || train), as in the paper's equations. Everything has a closed form."""

    def order(self, train: Tensor, test: Tensor) -> tuple[Tensor, Tensor]:
        return test, train

    def area_over_std(self, train: Gaussians, mean: Tensor, bound: float) -> Tensor:
        height = (0.5 - ((mean - train.mean) / train.std) ** 2 / 2).exp()
        return -height * train.std * (-((bound / train.std) ** 2) / 2).expm1()

    def volume(self, train: Gaussians, mean_max: float, std_max: float) -> Tensor:
        over_means = math.sqrt(math.tau) * train.std * _mass_within(mean_max, *train)
        return over_means * self.area_over_std(train, train.mean, std_max)

    def best_std(self, train: Gaussians, mean: Tensor) -> Tensor:
        return train.std


class Reverse(Direction):
    """KL(train || test), as in the paper's tables."""

    def order(self, train: Tensor, test: Tensor) -> tuple[Tensor, Tensor]:
        return train, test

    def area_over_std(self, train: Gaussians, mean: Tensor, bound: float) -> Tensor:
        lower = (self.best_std(train, mean) / bound) ** 2 / 2
        integral = lower.new_tensor(scipy.special.exp1(lower.cpu().numpy()))
        return math.sqrt(math.e) / 2 * train.std * integral

    def volume(self, train: Gaussians, mean_max: float, std_max: float) -> Tensor:
        # Gauss-Legendre over the log of the deviation, in which narrow features are smooth too.
        low = (train.std.clamp_max(std_max) / 7).log()
        half = (math.log(std_max) - low) / 2
        total = torch.zeros_like(low)
        for node, weight in zip(*np.polynomial.legendre.leggauss(40), strict=True):
            std = (low + (node + 1) * half).exp()
            total += weight * half * std * self.area_over_mean(train, std, mean_max)
        return total

    def best_std(self, train: Gaussians, mean: Tensor) -> Tensor:
        return torch.hypot(train.std, mean - train.mean)


DIRECTIONS: dict[str, Direction] = {"forward": Forward(), "reverse": Reverse()}


def multivariate_credibility(gap: Tensor, cov: Tensor, other_cov: Tensor) -> Tensor:
    """Equation 2, for KL(N(0, cov) || N(gap, other_cov)), over any leading dimensions."""
    spread = cov + gap[..., :, None] * gap[..., None, :]
    trace = torch.linalg.solve(other_cov, spread).diagonal(dim1=-2, dim2=-1).sum(-1)
    return (-(trace - gap.shape[-1] + other_cov.logdet() - cov.logdet()) / 2).exp()


def highest_peaks(
    terms: Callable[[Tensor, Tensor], Tensor],
    peaks: Tensor,
    bend: Tensor,
    low: float,
    high: float,
    tolerance: float = 1e-7,
) -> Tensor:
    """For each curve, the global maximum on `[low, high]` of a sum of single-peaked terms.

    It halves intervals, and drops one only when a bound proves that it cannot beat the best value
    so far. So no peak is missed, however narrow.

    Args:
        terms: `(curve indices [n], points [n, 1 or terms]) -> [n, terms]` non-negative values.
        peaks: `[curves, terms]`, the point at which each term is highest.
        bend: `[curves, terms]`. No term's second derivative is below `-bend` times its value.
    """
    curves = torch.arange(len(peaks), device=peaks.device)
    left, width = peaks.new_full((len(peaks),), low), high - low
    at_left, at_right = (terms(curves, left[:, None] + offset).sum(1) for offset in (0, width))
    best = torch.maximum(at_left, at_right)
    while len(curves):
        bounds, at_middle = [], []
        for tile in tiles(len(curves), peaks.shape[1], budget=2**17):
            index, start = curves[tile], left[tile, None]
            tops = terms(index, peaks[index].clamp(start, start + width))
            chord = torch.maximum(at_left[tile], at_right[tile])
            bounds.append(tops.sum(1).minimum(chord + (tops * bend[index]).sum(1) * width**2 / 8))
            at_middle.append(terms(index, start + width / 2).sum(1))
        middle = torch.cat(at_middle)
        best.scatter_reduce_(0, curves, middle, "amax")
        live = torch.cat(bounds) > best[curves] + tolerance
        width /= 2
        curves, left, middle = curves[live].repeat(2), left[live], middle[live]
        left = torch.cat([left, left + width])
        at_left, at_right = torch.cat([at_left[live], middle]), torch.cat([middle, at_right[live]])
    return best
