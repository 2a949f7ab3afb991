"""Detectors that take the model's gradients."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, logsigmoid

from lightning_ood.checks import (
    require_count,
    require_fraction,
    require_positive,
    require_rising_fractions,
)
from lightning_ood.detectors.probing import ProbingDetector
from lightning_ood.detectors.shaping import above_quantile, scaled_energy, share_ratio
from lightning_ood.functional.numerics import count_below, sort
from lightning_ood.rows import Head, Rows
from lightning_ood.statistics import FeatureBank, ForEachView, Statistic
from lightning_ood.statistics.columns import BinCounts
from lightning_ood.statistics.sampling import SMALL_BANK

if TYPE_CHECKING:
    from lightning_ood.model.probe_pass import Pass

_LEAST_STATE = 1e-6


@dataclass(eq=False)
class ODIN(ProbingDetector):
    """Minus the top tempered probability after an input step that raises it (arXiv:1706.02690).

    Attributes:
        step: How far each value of the input moves.
        deviation: The standard deviation by which the input was normalised, which divides the step
            too: one number, or one for each channel.
    """

    temperature: float = 1000.0
    step: float = 0.0014
    deviation: Any = 1.0  # Hydra refuses a union with a list.

    needs = ("softmax", "input", "gradients")

    def __post_init__(self) -> None:
        require_positive(self.temperature, "temperature")
        given = torch.as_tensor(self.deviation, dtype=torch.float64)
        require_positive(float(given.min()), "deviation")
        self.deviation = given.tolist()

    def probe(self, run: "Pass") -> Tensor:
        rows, x = run.rows, run.input
        loss = cross_entropy(rows.logits / self.temperature, rows.predicted, reduction="none")
        # Only the sign is used. Scaling the loss up stops half-precision gradients underflowing.
        slopes = run.input_gradient(loss * self.temperature)
        steps = self.step / x.new_tensor(self.deviation).view(-1, *[1] * (x.ndim - 2))
        logits = run.again(x - steps * slopes.sign()).logits
        return -(logits / self.temperature).softmax(1).amax(1)


@dataclass(eq=False)
class AdaSCALE(ProbingDetector):
    """`SCALE`, at a lower quantile for rows with unstable top activations (arXiv:2503.08023).

    Attributes:
        lower: The quantile for the rows that react most to a perturbation of the input.
        upper: The quantile for the rows that react least.
        share: The share of input values to perturb. Those with the smallest gradient are chosen.
        step: How far each of those values moves.
    """

    lower: float = 0.75
    upper: float = 0.85
    share: float = 0.05
    step: float = 0.5

    name = "adascale"
    needs = ("features", "head", "softmax", "input", "gradients")

    def __post_init__(self) -> None:
        require_fraction(self.share, "share")
        require_rising_fractions(self.lower, self.upper)

    def probe(self, run: "Pass") -> dict[str, Tensor]:
        slopes, before = run.input_gradient(run.rows.logits.amax(1)), run.rows.features.detach()
        steps = self.step * slopes.sign() * self._flattest(slopes, run.real_input)
        after = run.again(run.input + steps).features
        top = before.topk(max(1, before.shape[1] // 20)).indices
        shifts = (after - before).gather(1, top[:, : max(1, before.shape[1] // 100)])
        return {"unrest": 10 * shifts.abs().sum(1) + after.gather(1, top).relu().sum(1)}

    def _flattest(self, slopes: Tensor, real: Tensor) -> Tensor:
        """A mask of each row's `share` of values with the smallest gradients, padding aside."""
        sizes = slopes.abs().where(real, torch.inf).flatten(1)
        counts = (self.share * real.flatten(1).sum(1, keepdim=True).double()).long().clamp_min(1)
        return (sizes <= sort(sizes).gather(1, counts - 1)).view(slopes.shape)

    def statistics(self) -> dict[str, Statistic]:
        return {"banks": ForEachView(FeatureBank(SMALL_BANK))}

    def fit(self, banks: ForEachView[FeatureBank], head: Head) -> None:
        self.usual, self.bias = sort(banks.parts["unrest"].features()[:, 0]), head.bias

    def score(self, rows: Rows) -> Tensor:
        positive, width = rows.features.relu(), rows.features.shape[1]
        steadiness = count_below(-self.usual.flip(0), -rows.views["unrest"][:, 0]).double()
        quantiles = self.lower + (self.upper - self.lower) * steadiness / len(self.usual)
        counts = (width - (width * quantiles).round()).clamp_min(1)
        top = above_quantile(positive, self.lower).sort(descending=True)
        kept = top.values * (torch.arange(top.values.shape[1]).to(counts) < counts[:, None])
        return scaled_energy(rows, self.bias, share_ratio(positive, kept))


@dataclass(eq=False)
class NAC(ProbingDetector):
    """Minus how well the reference covers the states of each layer's units (arXiv:2306.02879).

    Attributes:
        steepness: The slope of the sigmoid that turns activation times gradient into a state.
        bins: The number of bins for each unit's states. They narrow geometrically towards 0 and 1.
        coverage: The share of the reference rows at which a bin counts as fully covered.
    """

    steepness: float = 100.0
    bins: int = 50
    coverage: float = 0.05

    needs = ("softmax", "maps", "gradients")

    def __post_init__(self) -> None:
        require_positive(self.steepness, "steepness")
        require_fraction(self.coverage, "coverage", closed=False)
        require_count(self.bins, "bins", 2)
        if self.bins % 2:
            raise ValueError(f"`bins` must be even, found {self.bins}.")

    def probe(self, run: "Pass") -> dict[str, Tensor]:
        slopes = run.map_gradients(-run.rows.logits.log_softmax(1).mean(1))
        maps = run.maps
        if not slopes or (self.layers and len(slopes) < len(maps)):
            idle = [name for name in maps if name not in slopes]
            raise ValueError(f"No gradient reaches {idle}. Give {self.name!r} other `layers=`.")
        return {n: self._bin((maps[n] * x).sum(2) / run.positions(n)) for n, x in slopes.items()}

    def _bin(self, products: Tensor) -> Tensor:
        """Each state's bin, from the log of its distance to 0 or 1, which is precise near both."""
        half, depth = self.bins // 2, logsigmoid(-self.steepness * products.abs()) + math.log(2)
        outwards = (half * depth / math.log(2 * _LEAST_STATE)).floor().clamp(0, half - 1)
        return torch.where(products >= 0, half + outwards, half - 1 - outwards).nan_to_num(0)

    def statistics(self) -> dict[str, Statistic]:
        return {"states": ForEachView(BinCounts(self.bins))}

    def fit(self, states: ForEachView[BinCounts]) -> None:
        self.covered = {
            name: (each.counts / (self.coverage * each.counts[:, 0].sum().double())).clamp_max(1)
            for name, each in states.parts.items()
        }

    def score(self, rows: Rows) -> Tensor:
        layers = [each.gather(0, rows.views[n].long()).mean(1) for n, each in self.covered.items()]
        return -torch.stack(layers).sum(0)
