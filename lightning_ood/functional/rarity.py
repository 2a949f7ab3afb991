"""Scores of any scale as evidence: minus the log of the share of ID rows that score as high."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_ood.functional.numerics import count_below

_KNOTS = 64
_TAIL = 0.1


class Rarity(NamedTuple):
    """Maps each of several scores to evidence, from its ID quantiles and the scale of its tail."""

    knots: Tensor
    """`[scores, knots]`, each score's quantiles below its top tenth, in rising order."""
    levels: Tensor
    """`[scores, knots]`, the evidence at each knot."""
    scales: Tensor
    """`[scores, 1]`, the mean excess of the top tenth over the last knot, with a lower limit."""

    @classmethod
    def fit(cls, scores: Tensor, least_scales: Tensor) -> "Rarity":
        """Fit to the `[scores, rows]` scores of ID rows. `least_scales` bounds `scales` below."""
        ordered, count = scores.sort(1).values, scores.shape[1]
        below_tail = count - max(round(_TAIL * count), min(5, count // 2))
        ranks = torch.linspace(0, below_tail - 1, _KNOTS, device=scores.device).round().long()
        knots = ordered[:, ranks]
        scales = (ordered[:, below_tail:] - knots[:, -1:]).mean(1, keepdim=True)
        scales = scales.maximum(ordered.std(1, keepdim=True) / 100).clamp_min(1e-30)
        scales = scales.maximum(least_scales)
        # Tied knots would make a step, and rounding could put a row on either side of it. So they
        # are spaced a little apart, and all get the level of the first.
        spacing = 1e-3 * scales * torch.arange(_KNOTS, device=scores.device)
        rises = knots.diff(prepend=knots[:, :1]) > 1e-6 * knots.abs() + 1e-3 * least_scales
        ranks = (ranks * rises).cummax(1).values
        return cls(knots + spacing, -(1 - ranks.to(scores) / count).log(), scales)

    def evidence(self, scores: Tensor, heavy_tail: bool) -> Tensor:
        """Evidence for `[scores, rows]`. It keeps rising past all ID rows, to rank outliers too.

        Past the last knot the tail is exponential or, if heavy, generalised Pareto with shape 1/4.
        """
        upper = count_below(self.knots, scores).clamp(1, _KNOTS - 1)
        low, high = self.knots.gather(1, upper - 1), self.knots.gather(1, upper)
        share = ((scores - low) / (high - low)).clamp(0, 1)
        excess = (scores - self.knots[:, -1:]).clamp_min(0) / self.scales
        tail = 4 * (excess / 4).log1p() if heavy_tail else excess
        return self.levels.gather(1, upper - 1).lerp(self.levels.gather(1, upper), share) + tail
