"""Detectors that read several layers, or a whole feature map."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor

from lightning_ood.checks import require_count
from lightning_ood.detectors.gaussian import Mahalanobis
from lightning_ood.detectors.probing import ProbingDetector
from lightning_ood.functional.gaussian import JITTER
from lightning_ood.functional.numerics import tiles
from lightning_ood.rows import Rows
from lightning_ood.statistics import ForEachView, Moments, Statistic
from lightning_ood.statistics.columns import ClassExtremes

if TYPE_CHECKING:
    from lightning_ood.model.probe_pass import Pass

_CACHED_VALUES = 2**18
_SQUARINGS = 14


@dataclass(eq=False, kw_only=True)
class MultiMahalanobis(ProbingDetector):
    """The sum over layers of the squared `Mahalanobis` distance (arXiv:1807.03888)."""

    shrinkage: float = 0.0
    jitter: float = JITTER
    evidence: Literal["novelty", "shift"] | None = "shift"

    needs = ("views",)

    def __post_init__(self) -> None:
        Mahalanobis(self.shrinkage, self.jitter)  # Validates the two options.

    def probe(self, run: "Pass") -> dict[str, Tensor]:
        return run.rows.views

    def statistics(self) -> dict[str, Statistic]:
        return {"moments": ForEachView(Moments(spread="pooled"))}

    def fit(self, moments: ForEachView[Moments]) -> None:
        self.gaussians = {}
        for name, part in moments.parts.items():
            (gaussian := Mahalanobis(self.shrinkage, self.jitter)).fit(part)
            self.gaussians[name] = gaussian.state()

    def score(self, rows: Rows) -> Tensor:
        layers = [Mahalanobis.from_state(x).score(rows.view(n)) for n, x in self.gaussians.items()]
        return torch.stack(layers).square().sum(0)


@dataclass(eq=False, kw_only=True)
class Gram(ProbingDetector):
    """How far Gram matrices' row sums overshoot the predicted class's range (arXiv:1912.12510).

    Each layer's overshoot is divided by its leave-one-out mean over the reference rows.

    Attributes:
        powers: The feature maps are raised to each power up to this one.
    """

    powers: int = 5
    evidence: Literal["novelty", "shift"] | None = "shift"

    needs = ("softmax", "maps")

    def __post_init__(self) -> None:
        require_count(self.powers, "powers")

    def probe(self, run: "Pass") -> dict[str, Tensor]:
        def in_tiles(maps: Tensor) -> Tensor:
            parts = tiles(
                len(maps), maps.shape[1:].numel(), _CACHED_VALUES if maps.is_cpu else 2**28
            )
            return torch.cat([self._row_sums(maps[tile]) for tile in parts])

        return {name: in_tiles(maps) for name, maps in run.maps.items()}

    def _row_sums(self, maps: Tensor) -> Tensor:
        """The row sums of each power's Gram matrix `F F'`, as `F` times its column sums."""
        # Scale the maps to at most 1, as the tenth power of a large activation would overflow.
        scale = torch.maximum(maps.amax((1, 2)), -maps.amin((1, 2))).clamp_min(1e-12)[:, None]
        maps, raised, each_power = maps / scale[..., None], torch.ones_like(maps), []
        for _ in range(self.powers):
            each_power.append(raised.mul_(maps).sum(1, keepdim=True) @ raised.mT)
        sums, powers = torch.cat(each_power, 1), torch.arange(1, self.powers + 1).to(maps)
        return sums.abs().pow(1 / powers[:, None]).copysign(sums).flatten(1) * scale.square()

    def statistics(self) -> dict[str, Statistic]:
        return {"extremes": ForEachView(ClassExtremes())}

    def fit(self, extremes: ForEachView[ClassExtremes]) -> None:
        self.bounds, self.usual = {}, {}
        for name, part in extremes.parts.items():
            first, second = part.first, part.second.where(part.second.isfinite(), part.first)
            # In leave-one-out, only the row with the extreme value overshoots, by its lead.
            self.usual[name] = float(_overshoot(first, second).sum()) / part.count or 1.0
            # A class without rows gets the range of all classes together.
            self.bounds[name] = first.where(first.isfinite(), first.amax(0))

    def score(self, rows: Rows) -> Tensor:
        layers = [
            _overshoot(ClassExtremes.both_ways(rows.views[name]), bounds[rows.predicted])
            / self.usual[name]
            for name, bounds in self.bounds.items()
        ]
        return torch.stack(layers).sum(0)


def _overshoot(values: Tensor, bounds: Tensor) -> Tensor:
    return (values - bounds).relu_().div_(bounds.abs() + 1e-6).sum(1)


class RankFeat(ProbingDetector):
    """The energy without the last feature map's top singular component (arXiv:2209.08590)."""

    name = "rankfeat"
    needs = ("logits", "maps", "other_maps")

    def choose_layers(self, stages: list[str], maps: list[str]) -> list[str]:
        return maps[-1:]

    def probe(self, run: "Pass") -> Tensor:
        maps = run.maps
        if not maps or any(run.is_flat(name) for name in maps):
            raise ValueError(
                f"{self.name!r} needs a layer that returns a feature map or a sequence, and "
                f"{list(maps) or 'the model'} has only one vector for each row."
            )
        rows = run.again(maps={name: _without_top_component(x) for name, x in maps.items()})
        return rows.task.energy(rows.logits)


def _without_top_component(maps: Tensor) -> Tensor:
    """Subtract each map's top singular component.

    Repeatedly squaring the smaller Gram matrix gives the projector on the top singular vector. That
    is several times faster than an SVD, and a row that is not finite spoils no other.
    """
    if maps.shape[1] < maps.shape[2]:
        return _without_top_component(maps.mT).mT

    def unit_trace(squares: Tensor) -> Tensor:
        return squares / squares.diagonal(0, 1, 2).sum(1).clamp_min(1e-30)[:, None, None]

    projector = unit_trace(maps.mT @ maps)
    for _ in range(_SQUARINGS):
        projector = unit_trace(projector @ projector)
    return maps.baddbmm(maps, projector, alpha=-1)
