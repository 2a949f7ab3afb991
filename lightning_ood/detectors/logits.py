"""Detectors that read only the model's output."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from lightning_ood.checks import require_count, require_positive
from lightning_ood.detectors.base import Detector
from lightning_ood.functional.entropy import (
    categorical_entropy,
    gaussian_entropy,
)
from lightning_ood.functional.numerics import inner, largest
from lightning_ood.rows import PERPLEXITY, Rows
from lightning_ood.statistics import Moments, Statistic


@dataclass(eq=False)
class Tempered(Detector):
    """A detector on `logits / temperature`.

    Attributes:
        fit_temperature: Let calibration choose the temperature from its labels. That uses up
            half of the calibration rows, so that the p-values from the rest stay exact.
    """

    temperature: float = 1.0
    fit_temperature: bool = False

    def __post_init__(self) -> None:
        require_positive(self.temperature, "temperature")


class MSP(Tempered):
    """Minus the largest softmax probability (arXiv:1610.02136, 1706.04599)."""

    needs = ("softmax",)

    def score(self, rows: Rows) -> Tensor:
        return -rows.log_probabilities(self.temperature).amax(1).exp()


class MaxLogit(Detector):
    """Minus the largest logit (arXiv:1911.11132)."""

    needs = ("logits",)

    def score(self, rows: Rows) -> Tensor:
        return -rows.logits.amax(1)


class Energy(Tempered):
    """`-T * logsumexp(logits / T)` (arXiv:2010.03759)."""

    needs = ("logits",)

    def score(self, rows: Rows) -> Tensor:
        if self.temperature == 1:
            return rows.task.energy(rows.logits)
        return self.temperature * rows.task.energy(rows.logits / self.temperature)


class Entropy(Tempered):
    """The entropy of the prediction: categorical, summed over labels, or Gaussian."""

    needs = ("logits or variances",)

    def score(self, rows: Rows) -> Tensor:
        if "logits" not in rows:
            return gaussian_entropy(rows.variances).sum(1)
        return rows.task.entropy(rows, self.temperature)


@dataclass(eq=False, kw_only=True)
class GEN(Tempered):
    """The sum of `(p * (1 - p)) ** gamma` over the `top` classes (Liu et al., CVPR 2023)."""

    gamma: float = 0.1
    top: int = 100

    needs = ("softmax",)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self.gamma, "gamma")
        require_count(self.top, "top")

    def score(self, rows: Rows) -> Tensor:
        log_p = rows.log_probabilities(self.temperature)
        p = log_p.exp()
        # For a confident class 1 - p rounds to 0, while the sum of the others keeps its digits.
        confident = p > 0.5
        rest = torch.where(confident, p.masked_fill(confident, 0).sum(1, keepdim=True), 1 - p)
        terms = (log_p + rest.log()).mul_(self.gamma).exp_()
        if self.top < terms.shape[1]:  # The terms rank as the probabilities do.
            terms = largest(terms, self.top)
        return terms.sum(1)


class KLMatching(Detector):
    """The least KL from the prediction to a class's mean prediction (arXiv:1911.11132)."""

    name = "kl_matching"
    needs = ("softmax",)
    least_spread = 1e-4  # The score is a difference of terms near 1, with their rounding error.

    def statistics(self) -> dict[str, Statistic]:
        return {"moments": Moments("probabilities", by="predicted")}

    def fit(self, moments: Moments) -> None:
        self.log_templates = moments.means.clamp_min(1e-38).log()

    def score(self, rows: Rows) -> Tensor:
        closest = inner(rows.probabilities, self.log_templates).amax(1)
        return -categorical_entropy(rows.log_probabilities()) - closest


class MutualInformation(Detector):
    """How much the members of an ensemble, or the draws of MC dropout, disagree."""

    needs = ("members",)

    def score(self, rows: Rows) -> Tensor:
        return rows.task.disagreement(rows.members.transpose(0, 1))


@dataclass(eq=False, kw_only=True)
class Perplexity(Detector):
    """A causal language model's perplexity on each prompt, which is read as a view of its own."""

    view: str | None = PERPLEXITY
    evidence: Literal["novelty", "shift"] | None = "novelty"

    def score(self, rows: Rows) -> Tensor:
        return rows.features[:, 0]
