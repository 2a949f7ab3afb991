"""Selective prediction: the risk that remains when the highest scores are rejected."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_ood.checks import Array, as_paired, as_scores, require_finite, require_fraction
from lightning_ood.functional.numerics import argsort


class RiskCoverage(NamedTuple):
    """One point for each distinct score, at which the rows up to that score are kept."""

    coverage: Tensor
    risk: Tensor
    thresholds: Tensor


class Rejection(NamedTuple):
    """What rejecting the scores above `threshold` does. `rejected` is the number of rows."""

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
    """The distinct scores, the rows at each, and the total loss up to and including each."""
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
    """Area under the generalised risk curve: each prefix's total loss over all rows, averaged."""
    totals = _prefix_losses(scores, loss)
    return totals.mean() / len(totals)


def risk_coverage_curve(scores: Array, loss: Array) -> RiskCoverage:
    """The share of rows kept and their mean loss, at each threshold."""
    thresholds, counts, totals = _levels(scores, loss)
    kept = counts.cumsum(0).double()
    return RiskCoverage(kept / kept[-1], totals / kept, thresholds)


def check_policy(threshold: float | None, coverage: float | None, risk: float | None) -> None:
    given = [value for value in (threshold, coverage, risk) if value is not None]
    if len(given) != 1 or math.isnan(given[0]):
        raise ValueError(
            f"Pass exactly one number as `threshold`, `coverage` or `risk`, found {given}."
        )
    if coverage is not None:
        require_fraction(coverage, "coverage")


def rejection_policy(
    scores: Array,
    loss: Array,
    *,
    threshold: float | None = None,
    coverage: float | None = None,
    risk: float | None = None,
) -> Rejection:
    """Choose which rows to reject, by one of three targets.

    Args:
        scores: One score a row. The highest are rejected first, and ties go together.
        loss: One loss a row.
        threshold: Reject the scores above this.
        coverage: Keep the fewest rows that make up at least this share.
        risk: Keep the most rows whose mean loss is at most this.

    Returns:
        The policy. One that keeps no row has coverage 0 and risk NaN.
    """
    check_policy(threshold, coverage, risk)
    scores, loss = scored_losses(scores, loss)
    curve = risk_coverage_curve(scores, loss)
    nothing = scores.new_full((1,), -torch.inf)
    if coverage is not None:
        cut = curve.thresholds[curve.coverage >= coverage][0] if coverage else nothing[0]
    elif risk is not None:
        # The slack keeps a risk that equals the target but for rounding in the running sum.
        cut = torch.cat([nothing, curve.thresholds[curve.risk <= risk + 1e-12 * abs(risk)]])[-1]
    else:
        cut = torch.as_tensor(threshold, dtype=torch.float64, device=scores.device)
    kept = scores <= cut
    return Rejection(cut, kept.double().mean(), loss[kept].mean(), (~kept).sum())
