"""Thresholds whose risk holds on new rows, by Learn then Test (arXiv:2110.01052)."""

import math
from itertools import pairwise

import numpy as np
import scipy
from torch import Tensor

from lightning_ood.functional.guarantees import clean_trials_needed


class TooFewRowsError(ValueError):
    """There are too few rows to certify the requested risk, even if none of them had any loss."""


def last_certified(
    counts: Tensor, risks: Tensor, loss: Tensor, target: float, confidence: float, max_loss: float
) -> int | None:
    """The index of the last threshold whose risk is shown to be at most `target`, if any is.

    The risk need not rise with the threshold, so thresholds are tested in order until one fails.
    The first tests have few rows and often fail by chance, so testing starts at several thresholds,
    which share the error rate. A run of passes that reaches the next start hands its share on.

    Args:
        counts: How many rows each threshold keeps.
        risks: The mean loss of the rows that each threshold keeps.
        loss: The loss of every row.
        target: The risk to stay under.
        confidence: The probability of staying under `target`.
        max_loss: The greatest loss that a row can have.
    """
    if loss.min() < 0 or loss.max() > max_loss:
        raise ValueError(
            f"A risk can be promised only for a loss from 0 to `max_loss`, which is {max_loss}, "
            f"but `loss` runs from {loss.min():.4g} to {loss.max():.4g}. Pass the greatest "
            "possible loss as `max_loss`, clip the loss to it, or pass `confidence=None` to "
            "describe these rows only."
        )
    share, error_rate = target / max_loss, 1 - confidence
    if len(loss) < (needed := clean_trials_needed(share, error_rate)):
        raise TooFewRowsError(
            f"A risk of {target} with confidence {confidence} needs at least {needed} rows, found "
            f"{len(loss)}. Pass more rows, or `confidence=None` to describe these rows only."
        )
    kept, binary = counts.cpu().numpy(), bool(((loss == 0) | (loss == max_loss)).all())
    p_values = _p_values(kept, risks.cpu().numpy() / max_loss, share, binary)
    starts = np.unique(kept.searchsorted(_starts(len(loss), share, error_rate)))
    last, level = None, 0.0
    for start, stop in pairwise([*starts, len(kept)]):
        level += error_rate / len(starts)
        passed = int(np.logical_and.accumulate(p_values[start:stop] <= level).sum())
        if passed:
            last = int(start) + passed - 1
        if passed < stop - start:
            level = 0.0
    return last


def _starts(rows: int, target: float, error_rate: float) -> np.ndarray:
    """The row counts at which testing starts: about doubling, from the fewest that can pass."""
    count = 1 + math.ceil(math.log2(rows / clean_trials_needed(target, error_rate)))
    while (fewest := clean_trials_needed(target, error_rate / count)) > rows:
        count -= 1
    return np.geomspace(fewest, rows, count).round()


def _p_values(counts: np.ndarray, risks: np.ndarray, target: float, binary: bool) -> np.ndarray:
    """P-values for a risk above `target`: binomial for 0/1 losses, or else Hoeffding-Bentkus."""
    # The slack stops `ceil` from adding an error when rounding has pushed the mean up.
    binomial = scipy.special.bdtr(np.ceil(counts * risks - 1e-6), counts.astype(int), target)
    if binary:
        return binomial
    risks = risks.clip(0, target)
    divergence = scipy.special.rel_entr([risks, 1 - risks], [[target], [1 - target]]).sum(0)
    hoeffding = np.exp(-counts * divergence)
    return np.minimum(hoeffding, math.e * binomial)
