"""What a profile and its results have in common: weighted Gaussians for features and classes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_ood.functional.credibility import Direction, Gaussians
from lightning_ood.functional.numerics import tiles

FLOOR = 1e-3
"""The smallest standard deviation allowed, in units of the feature's overall deviation."""


class ByClass(NamedTuple):
    """A value for each class, and their mean weighted by the training set's class sizes."""

    overall: Tensor
    per_class: Tensor


@dataclass(frozen=True)
class Model:
    """The standardised training Gaussians, `[classes, features]`, and their weights."""

    direction: Direction
    train: Gaussians
    importance: Tensor
    shares: Tensor
    """Each class's share of the training rows. The shares sum to 1."""

    def over_features(self, cells: Callable[[slice], Tensor], cost: int = 1) -> Tensor:
        """Sum `cells(class slice)` over features by importance, in tiles that fit the CPU cache."""
        parts = tiles(len(self.shares), cost * len(self.importance), budget=2**17)
        return torch.cat([cells(part) @ self.importance for part in parts])

    def by_class(self, per_class: Tensor) -> ByClass:
        return ByClass(torch.tensordot(self.shares, per_class, 1), per_class)
