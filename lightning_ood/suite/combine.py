"""Combiners: the rules that join many detectors' scores into one."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from copy import deepcopy

import torch
from torch import Tensor

from lightning_ood.checks import require_choice
from lightning_ood.detectors import Detector
from lightning_ood.detectors.catalogue import COMBINED, NOVELTY, SHIFT
from lightning_ood.detectors.component import Component, configured
from lightning_ood.functional.rarity import Rarity


class Combiner(Component, ABC):
    """A rule that learns how detectors score ID rows, and then joins their scores into one.

    As with a detector, the attributes that `fit` sets are saved, and moved between devices.

    Attributes:
        names: The detectors that count, in the order of their scores. The suite sets it.
    """

    names: list[str]

    @abstractmethod
    def fit(self, detectors: Sequence[Detector], scores: Tensor) -> None:
        """Learn from `scores`, `[detectors, N]`, of ID rows held out of fit and calibration."""

    @abstractmethod
    def join(self, scores: Tensor) -> dict[str, Tensor]:
        """Map `[detectors, N]` scores to `combined` and any further scores, each `[N]`."""

    def __call__(self, scores: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Join scores given by name. A row with any non-finite score gets infinity."""
        table = torch.stack([scores[name] for name in self.names])
        joined = self.join(table.flatten(1))
        found = torch.stack([each.float() for each in joined.values()])
        scored = (table.flatten(1).abs() < torch.inf).all(0) & (found.abs() < torch.inf)
        found = found.where(scored, torch.inf).view(len(joined), *table.shape[1:])
        return dict(zip(joined, found.unbind(), strict=True))


class MeanOfScores(Combiner):
    """The weighted mean of the scores, each centred on its median and divided by its spread."""

    name = "mean"

    def fit(self, detectors: Sequence[Detector], scores: Tensor) -> None:
        levels = scores.new_tensor([0.25, 0.5, 0.75, 0.99])
        low, median, high, tail = scores.quantile(levels, dim=1, keepdim=True)
        # Quartiles ignore outliers, but collapse under ties, and that detector would dominate.
        scales = torch.maximum((high - low) / 1.349, scores.std(1, keepdim=True) / 4)
        scales = scales.maximum(least_spreads(detectors, scores))
        influence = scores.new_tensor([[detector.influence] for detector in detectors])
        tail_only = scores.new_tensor([[detector.tail_only] for detector in detectors]).bool()
        self.centres = torch.where(tail_only, tail, median)
        self.weights = influence / influence[~tail_only].sum() / scales
        self.floors = torch.where(tail_only, 0, -torch.inf).double()

    @classmethod
    def of_raw_scores(cls, detectors: Collection[Detector], device: torch.device) -> "MeanOfScores":
        """An unstandardised weighted mean, for one detector or too few rows to standardise on."""
        counted = [each for each in detectors if each.influence > 0] or list(detectors)
        weights = torch.tensor([[each.influence or 1] for each in counted], device=device).double()
        rule = cls()
        rule.names, rule.weights = [each.name for each in counted], weights / weights.sum()
        rule.centres, rule.floors = torch.zeros_like(weights), torch.full_like(weights, -torch.inf)
        return rule

    def join(self, scores: Tensor) -> dict[str, Tensor]:
        return {COMBINED: ((scores - self.centres).maximum(self.floors) * self.weights).sum(0)}


class SumOfEvidence(Combiner):
    """Adds up evidence, which is minus the log of how often ID rows score as high.

    Evidence is never negative, so no detector can cancel another. It comes from ranks, and beyond
    the ID scores grows only with a score's log, so no detector's scale can swamp another.

    The detectors of novelty look at one thing in several ways, so their evidence is summed. Shift
    may show in one view alone, so there the strongest counts most: the rarities `1 / p` are summed.
    `combined` sums the two kinds' rarities too, each weighted by its most influential detector.
    """

    name = "evidence"

    def fit(self, detectors: Sequence[Detector], scores: Tensor) -> None:
        shift = [kind_of(each) == SHIFT for each in detectors]
        self.kinds = [kind for kind in (NOVELTY, SHIFT) if (kind == SHIFT) in shift]
        influence = scores.new_tensor([each.influence for each in detectors])
        members = [scores.new_tensor(shift) == (kind == SHIFT) for kind in self.kinds]
        self.weights = torch.stack(members) * influence
        self.thresholds = scores.new_tensor([[each.tail_only] for each in detectors]) * math.log(
            100
        )
        self.of_detectors = list(Rarity.fit(scores, least_spreads(detectors, scores)))
        # On discrete data the evidence may not vary at all.
        least = 0.01 * self.weights.amax(1, keepdim=True).clamp_max(1)
        self.of_kinds = list(Rarity.fit(self._by_kind(scores), least))

    def join(self, scores: Tensor) -> dict[str, Tensor]:
        # A sum of evidence already has an exponential tail, so it needs no `heavy_tail`.
        evidence = Rarity(*self.of_kinds).evidence(self._by_kind(scores), heavy_tail=False)
        if len(self.kinds) == 1:
            return {COMBINED: evidence[0]}
        weights = self.weights.amax(1, keepdim=True)
        combined = (evidence + (weights / weights.sum()).log()).logsumexp(0)
        return {NOVELTY: evidence[0], SHIFT: evidence[1], COMBINED: combined}

    def _by_kind(self, scores: Tensor) -> Tensor:
        evidence = Rarity(*self.of_detectors).evidence(scores.double(), heavy_tail=True)
        evidence = (evidence - self.thresholds).clamp(0, 1e30)
        return torch.stack(
            [
                (evidence * weights).sum(0)
                if kind == NOVELTY
                else (evidence + weights.log()).logsumexp(0)
                for kind, weights in zip(self.kinds, self.weights[..., None], strict=True)
            ]
        )


def kind_of(detector: Detector) -> str:
    """Whether its score is evidence of novelty or of shift."""
    return detector.evidence or (SHIFT if detector.view else NOVELTY)


def least_spreads(detectors: Sequence[Detector], like: Tensor) -> Tensor:
    return like.new_tensor([[each.least_spread] for each in detectors])


COMBINERS: dict[str, type[Combiner]] = {
    kind.default_name(): kind for kind in (SumOfEvidence, MeanOfScores)
}
DEFAULT_RULE = SumOfEvidence.name


def as_combiner(given: Combiner | str) -> Combiner:
    if isinstance(given := configured(given), Combiner):
        return deepcopy(given)
    require_choice(given, "combiner", COMBINERS)
    return COMBINERS[given]()


def fit_combiner(
    rule: Combiner,
    detectors: Collection[Detector],
    held_out: Mapping[str, Tensor],
    device: torch.device,
) -> Combiner:
    """Fit a copy of `rule` on the detectors whose held-out scores exist, are finite and vary."""

    def varies(detector: Detector) -> bool:
        scores = held_out[detector.name].double()
        # The comparison is False for NaN too.
        return bool(scores.std() + detector.least_spread > 1e-6 * scores.abs().max())

    counted = [
        each for each in detectors if each.influence > 0 and each.name in held_out and varies(each)
    ]
    if len(detectors) == 1 or all(each.tail_only for each in counted):
        return MeanOfScores.of_raw_scores(detectors, device)
    rule = deepcopy(rule)
    rule.names = [each.name for each in counted]
    rule.fit(counted, torch.stack([held_out[name] for name in rule.names]).double())
    return rule
