"""How well scores rank OOD rows above ID rows."""

import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from lightning_ood.checks import (
    Array,
    as_paired,
    as_scores,
    require,
    require_choice,
    require_fraction,
)
from lightning_ood.functional.numerics import sort

Positive = Literal["ood", "id"]


@dataclass
class Ranking:
    """How the positives rank among the negatives, at each distinct positive score in rising order.

    Every ranking metric reads these counts, whether they come from a sort or from bins.
    """

    counts: Tensor
    """The number of positives with this score."""
    below: Tensor
    """The number of negatives with a lower score."""
    tied: Tensor
    """The number of negatives with this score."""
    negatives: int

    @cached_property
    def positives(self) -> int:
        return int(self.counts.sum())

    @cached_property
    def caught(self) -> Tensor:
        """The number of positives with this score or a higher one."""
        return (self.positives - self.counts.cumsum(0) + self.counts).double()

    def auroc(self) -> Tensor:
        return self._share_of_pairs(self.tied.add(self.below, alpha=2)) / 2

    def tied_pairs(self) -> Tensor:
        """The share of (positive, negative) pairs that have the same score."""
        return self._share_of_pairs(self.tied)

    def average_precision(self) -> Tensor:
        if self._lacks_a_class():
            return self._nan()
        precision = self.caught / (self.caught + (self.negatives - self.below))
        return precision.dot(self.counts.double()) / self.positives

    def fpr_at_tpr(self, tpr: float) -> Tensor:
        require_fraction(tpr, "tpr")
        if self._lacks_a_class():
            return self._nan()
        highest = torch.count_nonzero(self.caught / self.positives >= tpr) - 1
        return (self.negatives - self.below[highest]).double() * (tpr > 0) / self.negatives

    def roc_curve(self) -> tuple[Tensor, Tensor]:
        """The corners of the ROC curve, as rising false and true positive rates."""
        alarms = (self.negatives - self.below).double()
        fpr = torch.stack([alarms, alarms - self.tied], 1).flatten() / self.negatives
        tpr = torch.stack([self.caught, self.caught - self.counts], 1).flatten() / self.positives
        one, zero = fpr.new_ones(1), fpr.new_zeros(1)
        return torch.cat([one, fpr, zero]).flip(0), torch.cat([one, tpr, zero]).flip(0)

    def placements(self) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
        """DeLong's placements (single rows' AUROCs) and their counts: positives, then negatives."""
        beaten = (self.below + self.tied.double() / 2) / self.negatives
        # A negative lies between two positive scores, is tied with one, or is above them all.
        passed = self.below + self.tied
        under = self.below - torch.cat([passed.new_zeros(1), passed[:-1]])
        rows = torch.cat([under, self.tied, self.negatives - passed[-1:]])
        on = self.caught - self.counts.double() / 2
        beaten_by = torch.cat([self.caught, on, on.new_zeros(1)]) / self.positives
        return (beaten, self.counts), (beaten_by, rows)

    def _share_of_pairs(self, negatives: Tensor) -> Tensor:
        if self._lacks_a_class():
            return self._nan()
        return self.counts.double().dot(negatives.double()) / self.positives / self.negatives

    def _lacks_a_class(self) -> bool:
        if lacking := not (self.positives and self.negatives):
            warnings.warn(
                "A ranking metric needs both ID and OOD rows, and found only one kind or none. "
                "The result is NaN.",
                stacklevel=2,
            )
        return lacking

    def _nan(self) -> Tensor:
        return self.counts.new_full((), torch.nan, dtype=torch.float64)


class SortedScores:
    """ID and OOD scores, each in rising order."""

    def __init__(self, id_scores: Tensor, ood_scores: Tensor) -> None:
        self._id, self._ood = sort(id_scores), sort(ood_scores)

    @classmethod
    def split(cls, scores: Tensor, is_ood: Tensor) -> "SortedScores":
        """Sort what `labelled_scores` returned."""
        if scores.is_cpu:  # NumPy selects by a mask several times faster.
            values, mask = scores.numpy(), is_ood.numpy()
            return cls(*(torch.from_numpy(values.compress(side)) for side in (~mask, mask)))
        return cls(scores[~is_ood], scores[is_ood])

    def ranking(self, positive: Positive = "ood") -> Ranking:
        require_choice(positive, "positive", ("ood", "id"))
        if positive == "ood":
            return _rank(self._ood, self._id)
        return _rank(-self._id.flip(0), -self._ood.flip(0))


def _rank(positives: Tensor, negatives: Tensor) -> Ranking:
    levels, counts = positives.unique_consecutive(return_counts=True)
    below = torch.searchsorted(negatives, levels)
    tied = torch.searchsorted(negatives, levels, right=True) - below
    return Ranking(counts, below, tied, len(negatives))


def labelled_scores(scores: Array, is_ood: Array) -> tuple[Tensor, Tensor]:
    """Checked, flat scores and a boolean mask of the OOD ones."""
    scores = as_scores(scores)
    labels = as_paired(is_ood, "is_ood", scores)
    mask = labels.bool()
    if labels.dtype != torch.bool:
        require(
            (labels == mask).all(),
            "`is_ood` must be binary, 0 for ID and 1 for OOD, but holds other values. "
            "Pass a comparison such as `labels == ood_label`.",
        )
    return scores.reshape(-1), mask


def sorted_scores(scores: Array, is_ood: Array) -> SortedScores:
    """Check a user's scores and labels, and sort the ID and the OOD scores."""
    scores, is_ood = labelled_scores(scores, is_ood)
    if not len(scores):
        raise ValueError("`scores` is empty. Pass the scores of some ID and some OOD rows.")
    return SortedScores.split(scores, is_ood)


def auroc(scores: Array, is_ood: Array) -> Tensor:
    """P(OOD score > ID score) plus half the ties, on raw scores of any range.

    With one class absent it warns and gives NaN, so that Lightning's sanity check does not fail.

    Examples:
        >>> auroc([98, 99, 100, 101], [0, 0, 1, 1]).item()
        1.0
    """
    return sorted_scores(scores, is_ood).ranking().auroc()


def average_precision(scores: Array, is_ood: Array, positive: Positive = "ood") -> Tensor:
    """The mean, over the rows of the `positive` class, of the precision at that row's score."""
    return sorted_scores(scores, is_ood).ranking(positive).average_precision()


def fpr_at_tpr(
    scores: Array, is_ood: Array, tpr: float = 0.95, positive: Positive = "ood"
) -> Tensor:
    """The share of ID rows flagged when `tpr` of the OOD rows are caught, as in OpenOOD 1.5.

    `positive="id"` gives the older convention: the share of OOD rows accepted when `tpr` of the
    ID rows are.
    """
    return sorted_scores(scores, is_ood).ranking(positive).fpr_at_tpr(tpr)


def ranking_metrics(scores: Array, is_ood: Array) -> dict[str, Tensor]:
    """`auroc`, `average_precision` and `fpr95` together, from one sort."""
    ranking = sorted_scores(scores, is_ood).ranking()
    return {
        "auroc": ranking.auroc(),
        "average_precision": ranking.average_precision(),
        "fpr95": ranking.fpr_at_tpr(0.95),
    }
