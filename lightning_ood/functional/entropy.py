"""Entropy of predictions, and the split of an ensemble's uncertainty."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_ood.checks import Array, as_finite, require, require_count


class Uncertainty(NamedTuple):
    """`total = aleatoric + epistemic`, each with one value a row."""

    total: Tensor
    aleatoric: Tensor
    epistemic: Tensor


def two_sided(logits: Tensor, dim: int = -1) -> Tensor:
    """Expand a single logit `z` to the two classes `[-z/2, z/2]`. Several logits are unchanged.

    The softmax then equals the sigmoid, and confidence in either class gives equally large logits.
    """
    return torch.cat([-logits, logits], dim) / 2 if logits.shape[dim] == 1 else logits


def categorical_entropy(log_probabilities: Tensor) -> Tensor:
    return -(log_probabilities.exp() * log_probabilities).sum(-1)


def gaussian_entropy(variances: Tensor) -> Tensor:
    """The entropy of a Gaussian with each of these variances, elementwise."""
    return (variances.log() + math.log(math.tau * math.e)) / 2


def mean_prediction(member_logits: Tensor) -> Tensor:
    """The log of the mean probabilities over the members in dimension 0."""
    return member_logits.log_softmax(-1).logsumexp(0) - math.log(member_logits.shape[0])


def split_entropy(member_logits: Tensor) -> Uncertainty:
    members, mean = member_logits.log_softmax(-1), mean_prediction(member_logits)
    # A mean KL keeps the digits of a small epistemic part, which total - aleatoric would cancel.
    epistemic = (members.exp() * (members - mean)).sum(-1).mean(0).clamp_min(0)
    aleatoric = categorical_entropy(members).mean(0)
    return Uncertainty(aleatoric + epistemic, aleatoric, epistemic)


def split_variance(means: Tensor, variances: Tensor | None = None) -> Uncertainty:
    epistemic = row_sums(means.var(0, correction=0))
    aleatoric = torch.zeros_like(epistemic) if variances is None else row_sums(variances.mean(0))
    return Uncertainty(aleatoric + epistemic, aleatoric, epistemic)


def row_sums(values: Tensor) -> Tensor:
    """Sum over every dimension but the first."""
    return values.flatten(1).sum(1) if values.ndim > 1 else values


def ensemble_uncertainty(
    *, logits: Array | None = None, means: Array | None = None, variances: Array | None = None
) -> Uncertainty:
    """Split an ensemble's uncertainty into noise in the data and disagreement of the members.

    Args:
        logits: `[members, rows, classes]`. The total is the entropy of the mean prediction, and
            the epistemic part is the mutual information.
        means: `[members, rows, ...]` of a regressor. The epistemic part is their variance, summed
            over the outputs.
        variances: The members' predicted variances, whose mean is the aleatoric part.
    """
    if (logits is None) == (means is None) or (means is None and variances is not None):
        raise ValueError("Pass either `logits`, or `means` with optional `variances`.")
    if logits is not None:
        logits = as_finite(logits, "logits")
        if logits.ndim != 3:
            raise ValueError(
                f"`logits` must have shape [members, rows, classes], found {list(logits.shape)}."
            )
        return split_entropy(two_sided(logits))
    means = _as_draws(means, "means")
    if variances is None:
        return split_variance(means)
    variances = as_variances(variances, "variances")
    if variances.squeeze().shape != means.squeeze().shape:
        raise ValueError(
            f"`variances` must have the shape of `means`, {list(means.shape)}, "
            f"found {list(variances.shape)}."
        )
    return split_variance(means, variances.reshape(means.shape))


def as_variances(value: Array, name: str) -> Tensor:
    variances = as_finite(value, name)
    require(
        variances.amin() > 0,
        f"`{name}` must be positive, but holds zero or less. For a log-variance, pass its `exp()`.",
    )
    return variances


def _as_draws(value: Array | None, name: str) -> Tensor:
    draws = as_finite(value, name)
    if draws.ndim < 2:
        raise ValueError(
            f"`{name}` must have shape [draws, rows, ...], found {list(draws.shape)}. "
            f"For a single row pass `{name}[:, None]`."
        )
    return draws


def entropy_score(samples: Array, bins: int = 10, differential: bool = True) -> Tensor:
    """The entropy of each row's samples, from a histogram over their range.

    Args:
        samples: `[samples, rows, ...]`. The entropies of further dimensions are summed.
        bins: The number of bins, of equal width.
        differential: Add the log of the bin width, so that a wider distribution scores higher.
            Constant samples get the smallest float32 as their width.

    Examples:
        >>> round(entropy_score([[0.0], [1.0]], bins=2, differential=False).item(), 4)
        0.6931
    """
    require_count(bins, "bins")
    samples = _as_draws(samples, "samples")
    draws = samples.double().movedim(0, -1)
    low = draws.amin(-1, keepdim=True)
    span = (draws.amax(-1, keepdim=True) - low).clamp_min(bins * torch.finfo(torch.float32).tiny)
    index = ((draws - low) * bins / span).long().clamp_(0, bins - 1)
    counts = draws.new_zeros(*draws.shape[:-1], bins).scatter_add_(
        -1, index, torch.ones_like(draws)
    )
    entropy = torch.special.entr(counts / len(samples)).sum(-1)
    if differential:
        entropy += (span[..., 0] / bins).log()
    return row_sums(entropy).to(samples.dtype)
