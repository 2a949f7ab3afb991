"""The rules that make one score of many."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from copy import deepcopy

import torch
from torch import Tensor

from lightning_ood.checks import require_choice
from lightning_ood.detectors import Detector
from lightning_ood.detectors.catalogue import COMBINED
from lightning_ood.detectors.component import Component


class Combiner(Component, ABC):
    """Learns what the detectors' scores are on ID rows, and then joins them.

    As with a detector, the attributes that `fit` sets are moved and saved.

    Attributes:
        names: The detectors that count, in the order of their scores. The suite sets it.
    """

    names: list[str]

    @abstractmethod
    def fit(self, detectors: Sequence[Detector], scores: Tensor) -> None:
        """`scores` are `[detectors, N]`, of ID rows that neither fit them nor set p-values."""

    @abstractmethod
    def join(self, scores: Tensor) -> dict[str, Tensor]:
        """`combined` and any further scores, each `[N]`, from `[detectors, N]`."""

    def __call__(self, scores: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A row that a detector could not score counts as OOD."""
        table = torch.stack([scores[name] for name in self.names])
        joined = {name: each.float() for name, each in self.join(table.flatten(1)).items()}
        return {
            name: each.where(each.isfinite(), torch.inf).view(table.shape[1:])
            for name, each in joined.items()
        }


class MeanOfScores(Combiner):
    """The weighted mean of the scores, each centred on its median and divided by its spread."""

    name = "mean"

    def fit(self, detectors: Sequence[Detector], scores: Tensor) -> None:
        levels = scores.new_tensor([0.25, 0.5, 0.75, 0.99])
        low, median, high, tail = scores.quantile(levels, dim=1, keepdim=True)
        # Quartiles ignore outliers, but collapse under ties and would let that detector rule.
        scales = torch.maximum((high - low) / 1.349, scores.std(1, keepdim=True) / 4)
        influence = scores.new_tensor([[detector.influence] for detector in detectors])
        tail_only = scores.new_tensor([[detector.tail_only] for detector in detectors]).bool()
        self.centres = torch.where(tail_only, tail, median)
        self.weights = influence / influence[~tail_only].sum() / scales
        self.floors = torch.where(tail_only, 0, -torch.inf).double()

    @classmethod
    def of_raw_scores(cls, detectors: Collection[Detector], device: torch.device) -> "MeanOfScores":
        """For one detector, or too few rows to standardise on."""
        counted = [each for each in detectors if each.influence > 0] or list(detectors)
        weights = torch.tensor([[each.influence or 1] for each in counted], device=device).double()
        rule = cls()
        rule.names, rule.weights = [each.name for each in counted], weights / weights.sum()
        rule.centres, rule.floors = torch.zeros_like(weights), torch.full_like(weights, -torch.inf)
        return rule

    def join(self, scores: Tensor) -> dict[str, Tensor]:
        return {COMBINED: ((scores - self.centres).maximum(self.floors) * self.weights).sum(0)}


COMBINERS: dict[str, type[Combiner]] = {kind.default_name(): kind for kind in (MeanOfScores,)}
DEFAULT_RULE = MeanOfScores.name


def as_combiner(given: Combiner | str) -> Combiner:
    if isinstance(given, Combiner):
        return deepcopy(given)
    require_choice(given, "combiner", COMBINERS)
    return COMBINERS[given]()


def fit_combiner(
    rule: Combiner,
    detectors: Collection[Detector],
    held_out: Mapping[str, Tensor],
    device: torch.device,
) -> Combiner:
    """A copy of `rule` over the detectors whose held-out scores are given, finite and vary."""

    def varies(scores: Tensor) -> bool:
        return bool(scores.std() > 1e-6 * scores.abs().max())  # False for NaN as well.

    counted = [
        each
        for each in detectors
        if each.influence > 0 and each.name in held_out and varies(held_out[each.name].double())
    ]
    if len(detectors) == 1 or all(each.tail_only for each in counted):
        return MeanOfScores.of_raw_scores(detectors, device)
    rule = deepcopy(rule)
    rule.names = [each.name for each in counted]
    rule.fit(counted, torch.stack([held_out[name] for name in rule.names]).double())
    return rule
