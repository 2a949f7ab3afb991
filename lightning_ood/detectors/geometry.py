"""Detectors that score where a row lies relative to the mean and to the head's weights."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_ood.detectors.base import Detector
from lightning_ood.functional.numerics import length
from lightning_ood.rows import Head, Rows
from lightning_ood.statistics import Moments, Statistic


class FeatureNorm(Detector):
    """The relative difference between the features' length and the reference's mean length.

    It is weak alone, but sees the huge activations that detectors on unit-length features miss
    and that detectors on logits take for confidence.
    """

    def statistics(self) -> dict[str, Statistic]:
        return {"moments": Moments("lengths", by=None)}

    def fit(self, moments: Moments) -> None:
        self.usual = moments.mean

    def score(self, rows: Rows) -> Tensor:
        return (rows.lengths[:, 0] / self.usual - 1).abs()

    def suits(self, rows: Rows) -> bool:
        """False for normalised features, whose length varies by little more than rounding."""
        return bool(self.score(rows).mean() > 0.01)


class FDBD(Detector):
    """Minus the mean distance to the decision boundaries (arXiv:2312.11536).

    It is divided by the row's distance from the mean of the reference features.
    """

    needs = ("features", "head", "softmax")
    bulk = ("inverse_gaps",)

    def statistics(self) -> dict[str, Statistic]:
        return {"moments": Moments(by=None)}

    def fit(self, moments: Moments, head: Head) -> None:
        self.mean = moments.mean
        weight = head.weight.double()
        gaps = torch.cdist(weight, weight).fill_diagonal_(0)
        # Classes with the same weights have no boundary.
        self.inverse_gaps = torch.where(gaps > 1e-6 * length(weight), 1 / gaps, 0) / (len(gaps) - 1)

    def score(self, rows: Rows) -> Tensor:
        shortfalls = rows.logits - rows.logits.amax(1, keepdim=True)
        distances = shortfalls.mul_(self.inverse_gaps.index_select(0, rows.predicted)).sum(1)
        return distances / length(rows.features - self.mean).clamp_min(1e-12)


@dataclass(eq=False)
class NCI(Detector):
    """Minus the predicted class's weights, projected on `features - mean` (arXiv:2311.01479).

    Attributes:
        alpha: How much of the features' L1 norm to subtract too.
    """

    alpha: float = 0.0

    needs = ("features", "head", "softmax")

    def statistics(self) -> dict[str, Statistic]:
        return {"moments": Moments(by=None)}

    def fit(self, moments: Moments, head: Head) -> None:
        self.mean = moments.mean
        self.mean_logits = head.weight.double() @ self.mean + head.bias

    def score(self, rows: Rows) -> Tensor:
        # `weight @ (z - mean)` is the row's logit minus the mean's logit, which saves a product.
        rise = rows.logits.amax(1) - self.mean_logits.index_select(0, rows.predicted)
        along = rise / length(rows.features - self.mean).clamp_min(1e-12)
        return -along - self.alpha * rows.features.abs().sum(1) if self.alpha else -along


class SHE(Detector):
    """Minus the inner product with the predicted class's mean features (Zhang et al., ICLR 2023).

    The mean is over the class's correctly classified rows, and zero where there are none.
    """

    needs = ("features", "labels", "softmax")

    def statistics(self) -> dict[str, Statistic]:
        return {"moments": Moments(by="correct")}

    def fit(self, moments: Moments) -> None:
        self.classes, self.patterns = moments.classes, moments.means
        if not len(self.classes):
            raise ValueError(
                f"{self.name!r} found no reference row whose label is the index of its largest "
                "logit, so it has no class means. Check the labels and the head."
            )

    def score(self, rows: Rows) -> Tensor:
        places = (self.classes[:-1] < rows.predicted[:, None]).sum(1)  # ONNX has no `searchsorted`.
        products = self.patterns.index_select(0, places).mul_(rows.features).sum(1)
        return torch.where(self.classes[places] == rows.predicted, -products, 0)


class GradNorm(Detector):
    """Minus the L1 norm of the head's gradient towards a uniform prediction (arXiv:2110.00218)."""

    name = "gradnorm"
    needs = ("features", "softmax")

    def score(self, rows: Rows) -> Tensor:
        from_uniform = (rows.probabilities - 1 / rows.logits.shape[1]).abs().sum(1)
        return -rows.features.abs().sum(1) * from_uniform
