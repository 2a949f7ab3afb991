"""Detectors that take the energy after reshaping the activations or the head."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from lightning_ood.checks import require_choice, require_fraction, require_rising_fractions
from lightning_ood.detectors.base import Detector
from lightning_ood.detectors.neighbours import BankDetector
from lightning_ood.functional.numerics import inner, largest, quantile_
from lightning_ood.rows import Head, Rows
from lightning_ood.statistics import FeatureBank, Moments, Statistic


class _Reshaping(Detector):
    needs = ("features", "head")

    def fit(self, head: Head) -> None:
        self.weight, self.bias = head

    def score(self, rows: Rows) -> Tensor:
        return rows.task.energy(inner(self._reshape(rows.features), self.weight, self.bias))

    def _reshape(self, features: Tensor) -> Tensor:
        return features


@dataclass(eq=False)
class ReAct(BankDetector, _Reshaping):
    """Caps activations at a `quantile` of all reference activations (arXiv:2111.12797)."""

    quantile: float = 0.9

    name = "react"

    def __post_init__(self) -> None:
        require_fraction(self.quantile, "quantile")

    def fit(self, head: Head, bank: FeatureBank) -> None:  # type: ignore[override]
        super().fit(head)
        self.cap = quantile_(bank.features().flatten(), self.quantile)

    def _reshape(self, features: Tensor) -> Tensor:
        return features.minimum(self.cap)


@dataclass(eq=False)
class VRA(BankDetector, _Reshaping):
    """Clips each feature to its own `lower` and `upper` reference quantiles (arXiv:2302.11716)."""

    lower: float = 0.01
    upper: float = 0.99

    def __post_init__(self) -> None:
        require_rising_fractions(self.lower, self.upper)

    def fit(self, head: Head, bank: FeatureBank) -> None:  # type: ignore[override]
        super().fit(head)
        columns = bank.features().T.contiguous()
        self.floor, self.cap = quantile_(columns, [self.lower, self.upper])

    def _reshape(self, features: Tensor) -> Tensor:
        return features.clamp(self.floor, self.cap)


@dataclass(eq=False)
class DICE(_Reshaping):
    """Zeroes the weights whose mean contribution is under a `quantile` (arXiv:2111.09805)."""

    quantile: float = 0.9

    def __post_init__(self) -> None:
        require_fraction(self.quantile, "quantile")

    def statistics(self) -> dict[str, Statistic]:
        return {"moments": Moments(by=None)}

    def fit(self, head: Head, moments: Moments) -> None:  # type: ignore[override]
        contributions = head.weight * moments.mean
        kept = contributions > quantile_(contributions.flatten().clone(), self.quantile)
        super().fit(Head(head.weight * kept, head.bias))


@dataclass(eq=False)
class _ByTopActivations(Detector):
    """Reads each row's activations above its own `quantile`, and assumes none is negative."""

    quantile: float = 0.65

    def __post_init__(self) -> None:
        require_fraction(self.quantile, "quantile")

    def suits(self, rows: Rows) -> bool:
        return bool(rows.features.sum() > 0.5 * rows.features.abs().sum())

    def _top(self, features: Tensor) -> Tensor:
        return above_quantile(features, self.quantile)


def above_quantile(features: Tensor, quantile: float) -> Tensor:
    """Each row's values above its own quantile, at least one, in no particular order."""
    width = features.shape[1]
    return largest(features, max(1, width - round(width * quantile)))


def share_ratio(features: Tensor, top: Tensor) -> Tensor:
    """`[N, 1]`, the sum of all features over the sum of `top`, clamped to keep its `exp` finite."""
    kept = top.sum(1, keepdim=True)
    return torch.where(kept > 0, features.sum(1, keepdim=True) / kept, 1).clamp(-40, 40)


def scaled_energy(rows: Rows, bias: Tensor, ratio: Tensor) -> Tensor:
    """The energy that the rows would have if their features were multiplied by `exp(ratio)`."""
    return rows.task.energy((rows.logits - bias) * ratio.exp() + bias)


@dataclass(eq=False)
class ASH(_ByTopActivations, _Reshaping):
    """Keeps each row's top activations (arXiv:2209.09858).

    Attributes:
        variant: `"p"` only prunes, `"b"` shares the total equally, `"s"` scales the kept ones.
    """

    variant: Literal["p", "b", "s"] = "s"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice(self.variant, "variant", ("p", "b", "s"))

    def _reshape(self, features: Tensor) -> Tensor:
        top = self._top(features)
        kept = features >= top.amin(1, keepdim=True)  # Ties at the cut are all kept.
        if self.variant == "b":
            return kept * (features.sum(1, keepdim=True) / kept.sum(1, keepdim=True))
        pruned = features * kept
        return pruned if self.variant == "p" else pruned.mul_(share_ratio(features, top).exp())


class SCALE(_ByTopActivations, _Reshaping):
    """Multiplies the activations by `exp(total / kept sum)` (arXiv:2310.00227)."""

    def score(self, rows: Rows) -> Tensor:
        return scaled_energy(rows, self.bias, share_ratio(rows.features, self._top(rows.features)))


@dataclass(eq=False)
class LTS(_ByTopActivations):
    """Multiplies the logits by `(total / kept sum) ** 2` of `relu(z)` (arXiv:2409.01175)."""

    quantile: float = 0.95

    needs = ("features", "logits")

    def suits(self, rows: Rows) -> bool:
        return True

    def score(self, rows: Rows) -> Tensor:
        positive = rows.features.relu()
        return rows.task.energy(rows.logits * share_ratio(positive, self._top(positive)) ** 2)
