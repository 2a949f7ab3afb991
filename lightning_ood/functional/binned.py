"""Ranking in bounded memory, for more scores than can be kept."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_ood.functional.numerics import tiles
from lightning_ood.functional.ranking import Positive, Ranking

BINS = 2**20


class ScoreHistogram(NamedTuple):
    """Counts of ID and OOD scores in bins that need no range in advance.

    A float32's bits map to an integer that keeps the floats' order. A score's bin is that integer,
    shifted right just enough for all scores so far to fit in `BINS` bins. The bins thus depend
    only on the least and greatest score, so histograms merge exactly. They are stored modulo
    `BINS`, so counts move only when the bins widen.
    """

    counts: Tensor
    """`[2, BINS]`, the counts of ID and of OOD scores."""
    span: Tensor
    """The least and the greatest score so far, as integers."""

    @classmethod
    def empty(cls, device: torch.device) -> "ScoreHistogram":
        span = torch.arange(1, -2, -2, device=device) * 2**31
        return cls(torch.zeros(2, BINS, dtype=torch.long, device=device), span)

    def added(
        self, scores: Tensor, is_ood: Tensor, counted: Tensor | None = None
    ) -> "ScoreHistogram":
        """A new histogram with these flat scores added, or only those where `counted` is true."""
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
        """The ranking of the scores, where all scores in one bin count as ties."""
        counts = self.counts.roll(-int(self.span[0] >> self._shift()), 1)
        negatives, positives = counts if positive == "ood" else counts.flip(0, 1)
        held = positives.nonzero()[:, 0]
        below = negatives.cumsum(0) - negatives
        return Ranking(positives[held], below[held], negatives[held], int(negatives.sum()))

    def _shift(self) -> Tensor:
        """How many low bits to drop from each integer for the span to fit in `BINS` bins."""
        low, high = self.span[:, None] >> torch.arange(13, device=self.span.device)
        return (high - low >= BINS).sum()

    def _covering(self, span: Tensor) -> "ScoreHistogram":
        """This histogram with its span extended over `span`, and its bins widened if need be."""
        ends = torch.stack([self.span[0].minimum(span[0]), self.span[1].maximum(span[1])])
        wider = ScoreHistogram(self.counts, ends)
        old, new = self._shift(), wider._shift()
        if old.is_cpu and old == new:  # On a GPU, the sync would cost more than rebinning.
            return wider
        first = self.span[0] >> old
        bins = first + ((torch.arange(BINS, device=first.device) - first) & (BINS - 1))
        places = (bins >> (new - old)) & (BINS - 1)
        return ScoreHistogram(
            torch.zeros_like(self.counts).index_add_(1, places, self.counts), ends
        )


def _integers(scores: Tensor) -> Tensor:
    """Map scores to int32 values in the same order."""
    bits = (scores.float() + 0.0).view(torch.int32)  # Adding zero turns -0.0 into 0.0.
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)
