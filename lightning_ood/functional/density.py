"""Gaussian kernel density."""

import math
from typing import Literal, NamedTuple

import scipy
import torch
from torch import Tensor

from lightning_ood.checks import Array, as_finite, as_matrix, require_choice, require_positive
from lightning_ood.functional.numerics import exact, inner, squared_length, tiles

Bandwidth = float | Literal["scott", "cv"]

_LOG2_E = math.log2(math.e)
_LOG_TINY = math.log(torch.finfo(torch.float64).tiny)


class Kernels(NamedTuple):
    """A fitted Gaussian kernel density. `points` are the rows, centred and in bandwidth units."""

    centre: Tensor
    bandwidth: Tensor
    points: Tensor
    half_norms: Tensor

    @classmethod
    def fit(cls, reference: Tensor, bandwidth: Bandwidth) -> "Kernels":
        centre = reference.mean(0)
        centred = reference - centre
        width = choose_bandwidth(centred, bandwidth)
        # Distances come from differences of squared lengths, which float32 can't hold when large.
        if squared_length(centred).max() > 2e3 * width**2:
            centred = reference.double() - centre
        points = centred.div_(width)
        return cls(centre, points.new_tensor(width), points, -squared_length(points) / 2)

    def log_density(self, x: Tensor) -> Tensor:
        dtype = self.points.dtype
        x = ((x.to(torch.promote_types(x.dtype, dtype)) - self.centre) / self.bandwidth).to(dtype)
        sums = [
            _logsumexp_(inner(x[tile], self.points, self.half_norms))
            for tile in tiles(x.shape[0], len(self.points))
        ]
        rows, width = self.points.shape
        normaliser = math.log(rows) + width * (math.sqrt(math.tau) * self.bandwidth.double()).log()
        return torch.cat(sums).double() - squared_length(x.double()) / 2 - normaliser


def _logsumexp_(values: Tensor) -> Tensor:
    """Row-wise logsumexp, overwriting `values`. Base 2 is faster; the clamp avoids denormals."""
    peak = values.amax(1, keepdim=True) * _LOG2_E
    torch.add(-peak, values, alpha=_LOG2_E, out=values)
    return (values.clamp_(-90, 90).exp2_().sum(1).log2() + peak[:, 0]) / _LOG2_E


def check_bandwidth(bandwidth: Bandwidth) -> None:
    if isinstance(bandwidth, str):
        require_choice(bandwidth, "bandwidth", ("scott", "cv"))
    else:
        require_positive(bandwidth, "bandwidth")


def choose_bandwidth(centred: Tensor, bandwidth: Bandwidth) -> float:
    """The given number, Scott's rule, or the bandwidth with the best held-out likelihood."""
    check_bandwidth(bandwidth)
    if not isinstance(bandwidth, str):
        return float(bandwidth)
    rows, width = centred.shape
    deviation = math.sqrt(squared_length(centred).double().sum() / max(rows - 1, 1) / width)
    if not (centred != centred[0]).any():
        raise ValueError(
            f"The {bandwidth!r} bandwidth needs reference rows that differ. Pass a number as "
            "`bandwidth`."
        )
    if bandwidth == "scott":
        return deviation * rows ** (-1 / (width + 4))
    distances = _held_out_distances(centred).div_(deviation**2).float()

    def loss(log_width: float) -> float:
        likelihood = _logsumexp_(distances * (-math.exp(-2 * log_width) / 2)).double().mean()
        return width * log_width - float(likelihood)

    best = scipy.optimize.minimize_scalar(loss, bounds=(-12, 2), options={"xatol": 1e-3})
    return deviation * math.exp(best.x)


def _held_out_distances(centred: Tensor) -> Tensor:
    """Squared distances from a sample of the rows to all others.

    A row's copies are held out with it: they would drive the best bandwidth to zero.
    """
    count = max(128, 2**22 // len(centred))
    sample = centred[:: math.ceil(len(centred) / count)].double()
    blocks = [torch.cdist(sample, centred[tile].double()) for tile in tiles(*centred.shape)]
    distances = torch.cat(blocks, 1).square_()
    return distances.masked_fill_(distances <= 1e-13 * squared_length(sample)[:, None], torch.inf)


def as_points(value: Array, name: str, width: int | None = None) -> Tensor:
    """A finite `[rows, width]` tensor. A vector is read as rows with one feature each."""
    points = as_finite(value, name)
    return as_matrix(points[:, None] if points.ndim == 1 else points, name, width)


@exact()
def kernel_density_score(
    x_test: Array, x_reference: Array, bandwidth: Bandwidth = "scott", log: bool = False
) -> Tensor:
    """The normalised Gaussian kernel density of each row, in float64. Higher is more ID.

    Args:
        x_test: `[rows, features]` at which to evaluate the density.
        x_reference: `[rows, features]` on which the kernels sit.
        bandwidth: The kernel's deviation; `"scott"` for Scott's rule on the mean variance; or
            `"cv"` for the one with the best leave-one-out likelihood.
        log: Give the log-density. Many features need this, as the density leaves float64's range.

    Examples:
        >>> round(kernel_density_score([[0.0]], [[0.0]], bandwidth=1.0).item(), 4)
        0.3989
    """
    reference = as_points(x_reference, "x_reference")
    x = as_points(x_test, "x_test", reference.shape[1])
    kernels = Kernels.fit(reference.to(x.device), bandwidth)
    log_density = kernels.log_density(x)
    if log:
        return log_density
    density = log_density.exp()
    if density.isinf().any() or (log_density.min() < _LOG_TINY and _ordinarily_zero(kernels)):
        raise ValueError(
            f"With {x.shape[1]} features and a bandwidth of {kernels.bandwidth:.3g}, the density "
            "of ordinary rows is outside the range of float64. Pass `log=True`."
        )
    return density


def _ordinarily_zero(kernels: Kernels) -> bool:
    """Whether the density of a typical fresh row underflows, and not only that of far outliers."""
    nearest = _held_out_distances(kernels.points).amin(1).median().nan_to_num(posinf=0)
    at_a_point = kernels.log_density(kernels.points[:1] * kernels.bandwidth + kernels.centre)
    return bool(at_a_point - nearest / 2 < _LOG_TINY)
