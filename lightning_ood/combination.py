"""The rule that makes one score of many."""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_ood.detectors import Detector


class Combination(NamedTuple):
    """The weighted mean of standardised scores. Each field is a `[detectors, 1]` column."""

    centres: Tensor
    weights: Tensor
    """Each detector's share of the influence, over its scale."""
    floors: Tensor

    @classmethod
    def fit(
        cls, detectors: Collection[Detector], scores: Tensor, suits: list[bool]
    ) -> "Combination":
        """Standardise on the scores of ID rows that neither fit the detectors nor set p-values."""
        scores = scores.double()
        low, median, high, tail = scores.quantile(scores.new_tensor([0.25, 0.5, 0.75, 0.99]), dim=1)
        deviation = scores.std(1)
        # Quartiles ignore outliers, but collapse under ties and would let that detector rule.
        scales = torch.maximum((high - low) / 1.349, deviation / 4)
        varies = deviation > 1e-6 * scores.abs().amax(1)  # False for NaN as well.
        influence = scores.new_tensor([detector.influence for detector in detectors])
        tail_only = varies.new_tensor([detector.tail_only for detector in detectors])
        trusted = influence * (varies & varies.new_tensor(suits))
        if not trusted[~tail_only].any():
            return cls.plain(detectors, scores.device)
        fields = (
            torch.where(tail_only, tail, median).nan_to_num(0, 0, 0),
            torch.where(trusted > 0, trusted / trusted[~tail_only].sum() / scales, 0),
            torch.where(tail_only, 0, -torch.inf),
        )
        return cls(*(field.double()[:, None] for field in fields))

    @classmethod
    def plain(cls, detectors: Collection[Detector], device: torch.device) -> "Combination":
        """The mean of the raw scores, for one detector or too few rows to standardise on."""
        weights = torch.tensor([[each.influence] for each in detectors], device=device).double()
        zeros = torch.zeros_like(weights)
        return cls(zeros, weights / weights.sum(), zeros - torch.inf)

    def __call__(self, scores: Tensor) -> Tensor:
        """`[detectors, N]` to `[N]`. A row that a detector could not score counts as OOD."""
        terms = (scores - self.centres).maximum(self.floors) * self.weights
        combined = torch.where(self.weights > 0, terms, 0).sum(0).float()
        return torch.where(combined.isfinite(), combined, torch.inf)
