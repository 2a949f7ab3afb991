"""Ranking in bounded memory, for more scores than can be kept."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_ood.functional.numerics import tiles
from lightning_ood.functional.ranking import Positive, Ranking

BINS = 2**20


class ScoreHistogram(NamedTuple):
    """Counts of ID and OOD scores in bins that need no range in advance.

    A float32's bits, read as an integer, keep the floats' order. A bin is that integer without as
    few of its last bits as lets the scores so far fit. The bins thus depend only on the least and
    greatest score, so histograms merge exactly. They are stored round a ring, and move only when
    they widen.
    """

    counts: Tensor
    """`[2, BINS]`, for ID and OOD."""
    span: Tensor
    """The least and the greatest of the integers."""

    @classmethod
    def empty(cls, device: torch.device) -> "ScoreHistogram":
        span = torch.arange(1, -2, -2, device=device) * 2**31
        return cls(torch.zeros(2, BINS, dtype=torch.long, device=device), span)

    def added(
        self, scores: Tensor, is_ood: Tensor, counted: Tensor | None = None
    ) -> "ScoreHistogram":
        """With these flat scores too, or with those that are `counted`."""
        if not len(scores):
            return self
        span = _integers(torch.stack(scores.aminmax())).long()
        wider = self._covering(span)
        counts = wider.counts.flatten().clone()
        shift = wider._shift().int()
        for tile in tiles(len(scores), 1, budget=2**20):
            places = ((_integers(scores[tile]) >> shift) & (BINS - 1)).add_(
                is_ood[tile], alpha=BINS
            )
            ones = counts.new_ones(len(places)) if counted is None else counted[tile].long()
            counts.scatter_add_(0, places.long(), ones)
        return ScoreHistogram(counts.view(2, BINS), wider.span)

    def merged(self, other: "ScoreHistogram") -> "ScoreHistogram":
        ours = self._covering(other.span)
        return ScoreHistogram(ours.counts + other._covering(self.span).counts, ours.span)

    def ranking(self, positive: Positive = "ood") -> Ranking:
        """With the scores in one bin as ties."""
        counts = self.counts.roll(-int(self.span[0] >> self._shift()), 1)
        negatives, positives = counts if positive == "ood" else counts.flip(0, 1)
        held = positives.nonzero()[:, 0]
        below = negatives.cumsum(0) - negatives
        return Ranking(positives[held], below[held], negatives[held], int(negatives.sum()))

    def _shift(self) -> Tensor:
        low, high = self.span[:, None] >> torch.arange(13, device=self.span.device)
        return (high - low >= BINS).sum()

    def _covering(self, span: Tensor) -> "ScoreHistogram":
        ends = torch.stack([self.span[0].minimum(span[0]), self.span[1].maximum(span[1])])
        wider = ScoreHistogram(self.counts, ends)
        old, new = self._shift(), wider._shift()
        if old.is_cpu and old == new:  # On a GPU, asking would cost more than moving the bins.
            return wider
        first = self.span[0] >> old
        bins = first + ((torch.arange(BINS, device=first.device) - first) & (BINS - 1))
        places = (bins >> (new - old)) & (BINS - 1)
        return ScoreHistogram(
            torch.zeros_like(self.counts).index_add_(1, places, self.counts), ends
        )


def _integers(scores: Tensor) -> Tensor:
    bits = (scores.float() + 0.0).view(torch.int32)  # Adding zero turns -0.0 into 0.0.
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)
