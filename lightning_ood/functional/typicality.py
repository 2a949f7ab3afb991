"""Whether data is as surprising as its model expects."""

import torch
from torch import Tensor
from torch.distributions import Distribution

from lightning_ood.checks import Array, as_finite, as_tensor, require_finite
from lightning_ood.functional.entropy import as_variances, row_sums
from lightning_ood.functional.numerics import exact, tiles

Prediction = tuple[Array, Array] | Distribution


def gaussian_surprise(squared_distance: Tensor, width: float = 1) -> Tensor:
    """`-log p(x) - H(p)` of a Gaussian. The normaliser is in both terms, and cancels."""
    return (squared_distance - width) / 2


def excess_surprise(prediction: Prediction, x: Array) -> Tensor:
    """`-log p(x) - H(p)` for each row, in float64."""
    x = as_finite(x, "x")
    if not x.ndim:
        raise ValueError("`x` must have shape [rows, ...], found a scalar.")
    if isinstance(prediction, Distribution):
        return _distribution_surprise(prediction, x)
    if not isinstance(prediction, tuple | list) or len(prediction) != 2:
        raise ValueError(
            "The prediction must be a (mean, variance) pair or a `torch.distributions` object, "
            f"found {type(prediction).__name__}."
        )
    mean = _aligned(as_finite(prediction[0], "mean"), "mean", x)
    variance = _aligned(as_variances(prediction[1], "variance"), "variance", x)
    mean, variance, width = mean.expand_as(x), variance.expand_as(x), x.shape[1:].numel()
    distances = [
        row_sums((x[tile].double() - mean[tile]).square_().div_(variance[tile]))
        for tile in tiles(len(x), width, budget=2**20)
    ]
    return gaussian_surprise(torch.cat(distances), width)


def _aligned(parameter: Tensor, name: str, x: Tensor) -> Tensor:
    if parameter.squeeze().shape == x.squeeze().shape:
        return parameter.reshape(x.shape).to(x.device)
    _require_covered(parameter.shape, name, x)
    return parameter.to(x.device)


def _require_covered(shape: torch.Size, name: str, x: Tensor) -> None:
    sizes = zip(reversed(shape), reversed(x.shape), strict=False)
    if len(shape) > x.ndim or any(size not in (1, wanted) for size, wanted in sizes):
        raise ValueError(
            f"`{name}` has shape {list(shape)}, but `x` has {list(x.shape)}. Pass one value for "
            "each of `x`, or one row's worth for all rows to share."
        )


def _distribution_surprise(distribution: Distribution, x: Tensor) -> Tensor:
    shape = distribution.batch_shape + distribution.event_shape
    rows = len(x)
    if [size for size in shape if size != 1] == list(x.squeeze().shape):
        x = x.reshape(shape)
    _require_covered(shape, "the distribution", x)
    try:
        entropy = distribution.entropy()
    except NotImplementedError as error:
        raise ValueError(
            f"{type(distribution).__name__} has no `entropy()`, which typicality needs. "
            "Pass its (mean, variance) for a Gaussian approximation."
        ) from error
    log_prob = distribution.log_prob(x.to(entropy.device, entropy.dtype))
    surprise = -as_tensor(log_prob, "log_prob(x)").double() - as_tensor(entropy, "entropy()")
    require_finite(surprise, "log_prob(x)")
    if surprise.numel() % rows:
        raise ValueError(f"`x` is one event of shape {list(shape)}. Pass it as `x[None]`.")
    return surprise.reshape(rows, -1).sum(1)


@exact()
def typicality_score(prediction: Prediction, x: Array) -> Tensor:
    """`|mean(-log p(x)) - H(p)|`: one number for the whole set, near 0 where it is typical.

    Args:
        prediction: A Gaussian's `(mean, variance)`, for each row or shared by all, or a
            `torch.distributions` object. Dimensions after the first are independent.
        x: `[rows, ...]`, the observed values.

    Examples:
        >>> typicality_score((0.0, 1.0), [-3.0, 3.0]).item()
        4.0
    """
    return excess_surprise(prediction, x).mean().abs()
