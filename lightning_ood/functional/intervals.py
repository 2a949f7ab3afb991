"""Confidence intervals for an AUROC, and for the difference between two.

DeLong's variance sees only the rows at hand, and is zero when they all rank alike. So each
interval is widened to allow for a kind of row that the sample may have missed.
"""

import math
from typing import NamedTuple

import scipy
import torch
from torch import Tensor

from lightning_ood.checks import Array, as_paired, as_scores, require_fraction
from lightning_ood.functional.numerics import sort
from lightning_ood.functional.ranking import Ranking, auroc, labelled_scores, sorted_scores


class Interval(NamedTuple):
    low: Tensor
    high: Tensor


class Comparison(NamedTuple):
    difference: Tensor
    """The first AUROC minus the second."""
    interval: Interval
    """The difference's interval. It excludes zero exactly when `p_value < 1 - confidence`."""
    p_value: Tensor
    """The two-sided p-value for the hypothesis that the AUROCs are equal."""


def auroc_interval(scores: Array, is_ood: Array, confidence: float = 0.95) -> Interval:
    """A confidence interval for `auroc`, given independent rows.

    On large samples it is DeLong's interval. It errs on the wide side near 0 or 1, and on few rows.

    Examples:
        >>> low, high = auroc_interval(range(200), [0] * 100 + [1] * 100)
        >>> round(low.item(), 3), high.item()
        (0.964, 1.0)
    """
    return ranking_interval(sorted_scores(scores, is_ood).ranking(), confidence)


def ranking_interval(ranking: Ranking, confidence: float = 0.95) -> Interval:
    """`auroc_interval` of scores that are already ranked."""
    tail = _tail(confidence)
    estimate = ranking.auroc()
    if math.isnan(area := estimate.item()):
        return Interval(estimate, estimate)
    variance = sum(_variance_of_mean(*side) for side in ranking.placements())
    low, high = _unseen_reach(area, (0, 1), min(ranking.positives, ranking.negatives), tail)
    if variance and 0 < area < 1:
        # Clopper-Pearson, for as many coin tosses as have this variance (Korn and Graubard).
        tosses = area * (1 - area) / variance
        wins, losses = tosses * area, tosses * (1 - area)
        low = min(low, scipy.special.betaincinv(wins, losses + 1, tail))
        high = max(high, scipy.special.betaincinv(wins + 1, losses, 1 - tail))
    return Interval(*estimate.new_tensor([low, high]))


def compare_auroc(
    scores_a: Array, scores_b: Array, is_ood: Array, confidence: float = 0.95
) -> Comparison:
    """DeLong's paired test of two detectors that scored the same rows, in the same order.

    A difference that fewer than about four rows of the rarer class could explain is never
    significant at 5%.

    Examples:
        >>> is_ood = [0] * 20 + [1] * 20
        >>> result = compare_auroc(range(40), [0, 1] * 20, is_ood)
        >>> result.difference.item(), bool(result.p_value < 0.01)
        (0.5, True)
    """
    tail = _tail(confidence)
    scores_a = as_scores(scores_a, "scores_a")
    scores_b = as_paired(as_scores(scores_b, "scores_b"), "scores_b", scores_a)
    scores_a, is_ood = labelled_scores(scores_a, is_ood)
    difference = auroc(scores_a, is_ood) - auroc(scores_b, is_ood)
    if math.isnan(gap := difference.item()):
        return Comparison(difference, Interval(difference, difference), difference)

    sides = [
        _placements(scores_a, side) - _placements(scores_b, side) for side in (is_ood, ~is_ood)
    ]
    rows = min(map(len, sides))
    low, high = _unseen_reach(gap, (-1, 1), rows, tail)
    p_value = 2 * (1 + abs(gap)) ** -rows  # The level at which `_unseen_reach` just touches zero.
    parts = [(_variance_of_mean(side, torch.ones_like(side)), len(side)) for side in sides]
    if variance := sum(part for part, _ in parts):
        # Welch's degrees of freedom, since few rows give a noisy variance.
        freedom = 1 / sum((part / variance) ** 2 / (count - 1) for part, count in parts if part)
        error = math.sqrt(variance)
        reach = -scipy.special.stdtrit(freedom, tail) * error
        low, high = max(min(low, gap - reach), -1), min(max(high, gap + reach), 1)
        p_value = max(p_value, 2 * scipy.special.stdtr(freedom, -abs(gap) / error))
    interval = Interval(*difference.new_tensor([low, high]))
    return Comparison(difference, interval, difference.new_tensor(min(p_value, 1)))


def _tail(confidence: float) -> float:
    require_fraction(confidence, "confidence", closed=False)
    return (1 - confidence) / 2


def _placements(scores: Tensor, side: Tensor) -> Tensor:
    """For each row of one class, the share of the other class below it, with half the ties."""
    own, others = scores[side], sort(scores[~side])
    twice = torch.searchsorted(others, own) + torch.searchsorted(others, own, right=True)
    return twice.double() / (2 * len(others))


def _variance_of_mean(values: Tensor, counts: Tensor) -> float:
    """The variance of the mean of a sample that holds each value `counts` times."""
    counts, rows = counts.double(), int(counts.sum())
    deviations = values - values.dot(counts) / rows
    return deviations.square().dot(counts).item() / rows / max(rows - 1, 1)


def _unseen_reach(
    estimate: float, limits: tuple[float, float], rows: int, tail: float
) -> tuple[float, float]:
    """How far the estimate could move towards each limit, through rows that the sample missed.

    The missed share is the one that a sample of `rows` rows misses with probability `tail`.
    """
    unseen = -math.expm1(math.log(tail) / rows)
    low, high = (estimate + unseen * (limit - estimate) for limit in limits)
    return low, high
