"""Selective prediction: the risk that remains when the highest scores are rejected."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_ood.checks import (
    Array,
    as_paired,
    as_scores,
    require_finite,
    require_fraction,
    require_positive,
)
from lightning_ood.functional.numerics import argsort
from lightning_ood.functional.risk_control import last_certified

DEFAULT_CONFIDENCE = 0.9


class RiskCoverage(NamedTuple):
    """A risk-coverage curve. Each distinct score is a threshold that keeps the rows up to it."""

    coverage: Tensor
    risk: Tensor
    thresholds: Tensor


class Rejection(NamedTuple):
    """The result of rejecting the scores above `threshold`. `rejected` is a number of rows."""

    threshold: Tensor
    coverage: Tensor
    risk: Tensor
    rejected: Tensor


def scored_losses(scores: Array, loss: Array) -> tuple[Tensor, Tensor]:
    """Checked, flat scores and float64 losses."""
    scores = as_scores(scores)
    loss = as_paired(loss, "loss", scores).double()
    require_finite(loss, "loss")
    return scores.reshape(-1), loss


def _levels(scores: Array, loss: Array) -> tuple[Tensor, Tensor, Tensor]:
    """The distinct scores, the number of rows at each, and the total loss up to and at each."""
    scores, loss = scored_losses(scores, loss)
    if not len(scores):
        raise ValueError("`scores` is empty. Pass a score and a loss for some rows.")
    order = argsort(scores)
    thresholds, counts = scores.take(order).unique_consecutive(return_counts=True)
    return thresholds, counts, loss.take(order).cumsum_(0).take(counts.cumsum(0).sub_(1))


def _prefix_losses(scores: Array, loss: Array) -> Tensor:
    """The total loss of each prefix. Tied rows share their mean loss, so order never matters."""
    _, counts, totals = _levels(scores, loss)
    shared = totals.diff(prepend=totals.new_zeros(1)) / counts
    return shared.repeat_interleave(counts).cumsum(0)


def aurc(scores: Array, loss: Array) -> Tensor:
    """Area under the risk-coverage curve: the mean loss of each prefix, averaged. Lower is better.

    Examples:
        >>> round(aurc([1, 2, 3, 4], loss=[0, 1, 0, 1]).item(), 4)
        0.3333
    """
    totals = _prefix_losses(scores, loss)
    return (totals / torch.arange(1, len(totals) + 1, device=totals.device)).mean()


def augrc(scores: Array, loss: Array) -> Tensor:
    """Area under the generalised risk curve: as `aurc`, but each total is divided by all rows."""
    totals = _prefix_losses(scores, loss)
    return totals.mean() / len(totals)


def risk_coverage_curve(scores: Array, loss: Array) -> RiskCoverage:
    """The share of rows kept and their mean loss, at each threshold."""
    thresholds, counts, totals = _levels(scores, loss)
    kept = counts.cumsum(0).double()
    return RiskCoverage(kept / kept[-1], totals / kept, thresholds)


def check_policy(
    threshold: float | None,
    coverage: float | None,
    risk: float | None,
    confidence: float | None,
    max_loss: float,
) -> None:
    given = [value for value in (threshold, coverage, risk) if value is not None]
    if len(given) != 1 or math.isnan(given[0]):
        raise ValueError(
            f"Pass exactly one number as `threshold`, `coverage` or `risk`, found {given}."
        )
    if coverage is not None:
        require_fraction(coverage, "coverage")
    if risk is None and confidence not in (None, DEFAULT_CONFIDENCE):
        raise ValueError("`confidence` goes with `risk`, not with `threshold` or `coverage`.")
    if risk is not None and confidence is not None:
        require_fraction(confidence, "confidence", closed=False)
        require_positive(max_loss, "max_loss")
        if not 0 < risk < max_loss:
            raise ValueError(
                f"`risk` must be above 0 and below `max_loss`, which is {max_loss}, found {risk}. "
                "Write 5% as 0.05, or pass `confidence=None` to describe these rows only."
            )


def rejection_policy(
    scores: Array,
    loss: Array,
    *,
    threshold: float | None = None,
    coverage: float | None = None,
    risk: float | None = None,
    confidence: float | None = DEFAULT_CONFIDENCE,
    max_loss: float = 1.0,
) -> Rejection:
    """Choose which rows to reject, by one of three targets.

    Args:
        scores: One score a row. The highest are rejected first, and ties go together.
        loss: One loss a row.
        threshold: Reject the scores above this.
        coverage: Keep the fewest rows that make up at least this share.
        risk: Keep as many rows as can be shown to have at most this mean loss on new data.
        confidence: The probability with which `risk` holds, if the rows are independent and held
            out. `None` meets `risk` on these rows only, and misses it on about half of new sets.
        max_loss: The greatest loss that a row can have, for `confidence`. The least is 0.

    Returns:
        The policy, with its coverage and risk on these rows. One that keeps no row has threshold
        `-inf`, coverage 0 and risk NaN.

    Examples:
        >>> scores = torch.arange(1000.0)
        >>> rejection_policy(scores, loss=scores >= 800, risk=0.05).coverage.item()
        0.832
    """
    check_policy(threshold, coverage, risk, confidence, max_loss)
    scores, loss = scored_losses(scores, loss)
    curve = risk_coverage_curve(scores, loss)
    nothing = scores.new_full((1,), -torch.inf)
    if coverage is not None:
        cut = curve.thresholds[curve.coverage >= coverage][0] if coverage else nothing[0]
    elif risk is not None and confidence is not None:
        counts = (curve.coverage * len(loss)).round()
        last = last_certified(counts, curve.risk, loss, risk, confidence, max_loss)
        cut = nothing[0] if last is None else curve.thresholds[last]
    elif risk is not None:
        # The slack keeps a risk that equals the target but for rounding in the running sum.
        cut = torch.cat([nothing, curve.thresholds[curve.risk <= risk + 1e-12 * abs(risk)]])[-1]
    else:
        cut = torch.as_tensor(threshold, dtype=torch.float64, device=scores.device)
    kept = scores <= cut
    return Rejection(cut, kept.double().mean(), loss[kept].mean(), (~kept).sum())
