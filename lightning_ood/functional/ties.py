"""Restoring the ties of discrete data, which rounding breaks when the batch size changes."""

import numpy as np
import torch
from torch import Tensor

from lightning_ood.functional.numerics import count_below

_ROUNDINGS = 1e-4, 1e-5, 1e-6
"""Tolerances for how far a score may move between batches, as a share of the scores' scale. The
first one that keeps unequal scores apart is used."""


def find_ties(scores: Tensor, least_scale: float) -> Tensor:
    """`[3, ties]`: the least and the greatest score that belong to each tie, and its value.

    Continuous scores have none, though a few of them may be equal by chance.
    """
    values, counts = np.unique(scores[scores.isfinite()].cpu().numpy(), return_counts=True)
    alone = counts == 1
    discrete = alone.sum() < counts.sum() / 2
    tied = values[discrete | (counts > max(2, counts.sum() / 1000))]
    if not len(tied):
        return scores.new_empty(3, 0)
    # The interquartile range, so that one gross outlier cannot make all the other rows a tie.
    spread = float(np.ptp(np.quantile(values.repeat(counts), [0.25, 0.75])))
    totals = np.r_[0, counts.cumsum()], np.r_[0, alone.cumsum()]
    for share in _ROUNDINGS:
        reach = share * np.abs(tied).clip(max(spread, least_scale))
        first = np.flatnonzero(np.r_[True, (tied - reach)[1:] > (tied + reach)[:-1]])
        low, high = (tied - reach)[first], np.maximum.reduceat(tied + reach, first)
        start, stop = values.searchsorted(low), values.searchsorted(high, "right")
        rows, untied = (total[stop] - total[start] for total in totals)
        # Distinct scores that crowd together, as confident probabilities do, must not become a tie.
        kept = (high - low <= 4 * reach[first]) & (untied <= 2 + rows / 20)
        if rows[kept].sum() >= 0.9 * rows.sum():
            break
    return torch.from_numpy(np.stack([low, high, tied[first]])[:, kept]).to(scores).contiguous()


def snapped(scores: Tensor, ties: Tensor) -> Tensor:
    """Replace each score that falls within one of the `ties` by that tie's value."""
    if not ties.shape[1]:
        return scores
    low, high, value = ties
    place = count_below(high, scores).clamp_max(ties.shape[1] - 1)
    return torch.where((low[place] <= scores) & (scores <= high[place]), value[place], scores)
