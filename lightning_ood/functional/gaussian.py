"""Distances under a Gaussian."""

import math
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_ood.checks import Array, as_finite, as_matrix
from lightning_ood.functional.numerics import exact, inner, squared_length, tiles

JITTER = 1e-6


class Whitening(NamedTuple):
    """A factorised covariance, such that `inner(x - mean, matrix)` has unit covariance."""

    matrix: Tensor
    log_det: Tensor
    """The log-determinant of the regularised covariance."""
    ridge: float
    """What was added to the diagonal, and so the variance in directions where no row varies."""


def _ridge(cov: Tensor, share: float, width: int) -> float:
    return share * (float(cov.trace()) / width or 1.0)


def whiten(
    cov: Tensor, jitter: float = JITTER, shrinkage: float = 0.0, width: int | None = None
) -> Whitening:
    """Factorise `(1 - shrinkage) * cov + (shrinkage + jitter) * mean variance * I`, in float64.

    Args:
        width: The full feature width, if `cov` covers only a subspace outside which nothing varies.
    """
    cov, width = cov.double(), width or len(cov)
    ridge = _ridge(cov, shrinkage + jitter, width)
    outside = (width - len(cov)) * math.log(ridge or 1)
    identity = torch.eye(len(cov), dtype=cov.dtype, device=cov.device)
    factor, failed = torch.linalg.cholesky_ex(torch.add(ridge * identity, cov, alpha=1 - shrinkage))
    if not failed:
        matrix = torch.linalg.solve_triangular(factor, identity, upper=False)
        return Whitening(matrix.contiguous(), 2 * factor.diagonal().log().sum() + outside, ridge)
    # Rounding can push a singular covariance's zero eigenvalues below minus the jitter.
    variances, axes = torch.linalg.eigh(cov)
    if variances[0] < -1e-5 * variances[-1].abs():
        raise ValueError(
            f"`cov` is not positive semi-definite: it has the eigenvalue {variances[0]:.3g}. "
            "Compute it in float64 from centred rows."
        )
    if not ridge:
        raise ValueError("`cov` is singular, so it needs a `jitter` above 0.")
    variances = (1 - shrinkage) * variances.clamp_min(0) + ridge
    matrix = (axes * variances.rsqrt()).T.contiguous()
    return Whitening(matrix, variances.log().sum() + outside, ridge)


class Ratio(NamedTuple):
    """A class's squared distance minus the overall one, as one completed square.

    It is `squared_length(inner(x, matrix) - means[c]) + constants[c]`, plus `outside` times the
    squared length of `x` outside the covariance's axes. No constant is much larger than 1 over its
    class's share of the rows, so little cancels however far apart the classes lie.
    """

    matrix: Tensor
    means: Tensor
    constants: Tensor
    outside: float


def gaussian_ratio(
    cov: Tensor, means: Tensor, shares: Tensor, jitter: float, shrinkage: float, width: int
) -> Ratio:
    """The `Ratio` for classes with the pooled `cov`, and `means` relative to the mean of all rows.

    Both covariances are shrunk as in `whiten`. They get the same jitter, so that without shrinkage
    a direction in which no row varies cancels.
    """
    between = means * shares.sqrt()[:, None]
    ridge = _ridge(cov, shrinkage + jitter, width)
    extra_ridge = shrinkage * float(between.square().sum()) / width
    outside = extra_ridge / ridge / (ridge + extra_ridge)
    between *= math.sqrt(1 - shrinkage)
    if ridge + extra_ridge > ridge:
        pooled = (1 - shrinkage) * cov
        pooled.diagonal().add_(ridge)
        total = pooled.addmm(between.T, between)
        total.diagonal().add_(extra_ridge)
        with suppress(torch.linalg.LinAlgError):  # If too alike to subtract, use the SVD below.
            return Ratio(*_square_by_subtracting(pooled, total, means), outside)
        between = torch.cat([between, math.sqrt(extra_ridge) * torch.eye(len(cov)).to(cov)])
    whitening = whiten(cov, jitter, shrinkage, width).matrix
    matrix, means, constants = _square_by_svd(between @ whitening.T, means @ whitening.T)
    return Ratio(matrix @ whitening, means, constants, outside)


def _square_by_subtracting(
    pooled: Tensor, total: Tensor, means: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Complete the square from the difference of the precisions. The matrix is lower triangular."""
    precision, overall = (torch.linalg.cholesky(c).cholesky_inverse() for c in (pooled, total))
    matrix = torch.linalg.cholesky((precision - overall).flip(0, 1), upper=True).flip(0, 1)
    slopes = means @ precision
    centres = torch.linalg.solve_triangular(matrix, slopes, upper=False, left=False)
    return matrix, centres.contiguous(), (means * slopes).sum(1) - squared_length(centres)


def _square_by_svd(between: Tensor, means: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Complete the square for the covariances `I` and `I + between.T @ between`.

    The resulting matrix has no more rows than `between`.
    """
    _, spreads, axes = torch.linalg.svd(between, full_matrices=False)
    spreads = spreads.clamp_min(1e-12 * (1 + spreads[0]))
    totals, standardised = (1 + spreads.square()).sqrt(), means @ axes.T / spreads
    return axes * (spreads / totals)[:, None], standardised * totals, -squared_length(standardised)


def checked_whitening(cov: Array, jitter: float) -> Tensor:
    """The whitening matrix of a covariance that a user passed."""
    cov = as_finite(cov, "cov")
    if cov.ndim != 2 or cov.shape[0] != cov.shape[1]:
        raise ValueError(
            f"`cov` must be square, [features, features], found {list(cov.shape)}. "
            "For variances pass `torch.diag(variances)`."
        )
    if (cov - cov.T).abs().max() > 1e-4 * cov.abs().max():
        raise ValueError("`cov` is not symmetric, so it is not a covariance. Is it a factor?")
    if not cov.any():
        raise ValueError("`cov` is all zero, so distances have no scale. Pass features that vary.")
    if not jitter >= 0:
        raise ValueError(f"`jitter` must be 0 or more, found {jitter}.")
    return whiten(cov, jitter).matrix


def whitened_distance(x: Array, mean: Array, whitening: Tensor) -> Tensor:
    """The Mahalanobis distance, given the result of `checked_whitening`."""
    width = len(whitening)
    x = as_matrix(x, "x", width)
    mean = as_finite(mean, "mean").to(x.device)
    if mean.numel() != width:
        raise ValueError(f"`mean` must have shape [{width}], as `cov`, found {list(mean.shape)}.")
    whitening = whitening.to(x)
    centred = ((x[tile] - mean.reshape(-1)).to(x.dtype) for tile in tiles(len(x), width))
    return torch.cat([squared_length(inner(rows, whitening)) for rows in centred]).sqrt()


@exact()
def mahalanobis_distance(x: Array, mean: Array, cov: Array, jitter: float = JITTER) -> Tensor:
    """`sqrt((x - mean) @ inv(cov) @ (x - mean))` for each row of `x`.

    `jitter` times the mean variance is added to the diagonal of `cov`. So a singular covariance
    works, and rescaling the features changes nothing.

    Examples:
        >>> mahalanobis_distance([[3.0, 8.0]], [0.0, 0.0], [[1.0, 0.0], [0.0, 4.0]], jitter=0)
        tensor([5.], dtype=torch.float64)
    """
    return whitened_distance(x, mean, checked_whitening(cov, jitter))
