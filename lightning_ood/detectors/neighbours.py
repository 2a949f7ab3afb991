"""Detectors that compare a row with a bank of reference rows."""

from dataclasses import dataclass, field

from torch import Tensor

from lightning_ood.checks import require_count
from lightning_ood.detectors.base import Detector
from lightning_ood.detectors.logits import energy
from lightning_ood.functional.density import Bandwidth, Kernels, check_bandwidth
from lightning_ood.functional.gaussian import squared_length
from lightning_ood.functional.neighbours import kth_distance, largest_products
from lightning_ood.functional.numerics import length
from lightning_ood.rows import Head, Rows
from lightning_ood.statistics import FeatureBank, Statistic
from lightning_ood.statistics.sampling import BANK_SIZE


@dataclass(eq=False)
class BankDetector(Detector):
    """A detector that reads a bank of at most `bank_size` reference rows."""

    bank_size: int = field(default=BANK_SIZE, kw_only=True)

    def statistics(self) -> dict[str, Statistic]:
        require_count(self.bank_size, "bank_size")
        return {"bank": FeatureBank(self.bank_size)}


@dataclass(eq=False)
class KNN(BankDetector):
    """The distance to the `k`-th nearest reference row (arXiv:2204.06507).

    Attributes:
        k: With fewer rows than this in the bank, the farthest is used.
        normalize: Compare features at unit length.
    """

    k: int = 1
    normalize: bool = True

    def __post_init__(self) -> None:
        require_count(self.k, "k")

    def fit(self, bank: FeatureBank) -> None:
        points = bank.features()
        if self.normalize:
            points /= length(points)[:, None]
        self.centre = points.mean(0)
        self.points = points.sub_(self.centre)
        self.half_norms = -squared_length(self.points) / 2

    def score(self, rows: Rows) -> Tensor:
        queries = rows.unit_features if self.normalize else rows.features
        return kth_distance(queries - self.centre, self.points, self.half_norms, self.k)


@dataclass(eq=False)
class KDE(BankDetector):
    """Minus the log of a Gaussian kernel density over the bank (Parzen, 1962).

    Attributes:
        bandwidth: A number, `"scott"`, or `"cv"` for the best held-out likelihood.
    """

    bandwidth: Bandwidth = "cv"

    def __post_init__(self) -> None:
        check_bandwidth(self.bandwidth)

    def fit(self, bank: FeatureBank) -> None:
        self.kernels = list(Kernels.fit(bank.features(), self.bandwidth))

    def score(self, rows: Rows) -> Tensor:
        return -Kernels(*self.kernels).log_density(rows.features)


@dataclass(eq=False)
class NNGuide(BankDetector):
    """The energy, times the mean of the `k` best confidence-weighted cosines (arXiv:2309.14888)."""

    k: int = 10

    name = "nnguide"
    needs = ("features", "head")

    def __post_init__(self) -> None:
        require_count(self.k, "k")

    def fit(self, bank: FeatureBank, head: Head) -> None:
        features = bank.features()
        confidence = head(features).logsumexp(1)
        self.points = features.div_(length(features)[:, None]).mul_(confidence[:, None])

    def score(self, rows: Rows) -> Tensor:
        guidance = largest_products(rows.unit_features, self.points, self.k)[0].mean(1)
        return energy(rows.logits, "multiclass") * guidance
