"""Distances under a Gaussian."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_ood.checks import Array, as_finite, as_matrix
from lightning_ood.functional.numerics import exact, inner, squared_length, tiles

JITTER = 1e-6


class Whitening(NamedTuple):
    """`inner(x - mean, matrix)` has unit covariance."""

    matrix: Tensor
    log_det: Tensor
    """Of the regularised covariance."""


def whiten(cov: Tensor, jitter: float = JITTER, shrinkage: float = 0.0) -> Whitening:
    """Factorise `(1 - shrinkage) * cov + (shrinkage + jitter) * mean variance * I`, in float64."""
    cov = cov.double()
    scale = float(cov.diagonal().mean()) or 1.0
    ridge = (shrinkage + jitter) * scale
    identity = torch.eye(len(cov), dtype=cov.dtype, device=cov.device)
    factor, failed = torch.linalg.cholesky_ex(torch.add(ridge * identity, cov, alpha=1 - shrinkage))
    if not failed:
        matrix = torch.linalg.solve_triangular(factor, identity, upper=False)
        return Whitening(matrix.contiguous(), 2 * factor.diagonal().log().sum())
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
    return Whitening((axes * variances.rsqrt()).T.contiguous(), variances.log().sum())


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
