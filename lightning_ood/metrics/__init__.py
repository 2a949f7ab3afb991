"""torchmetrics classes that accumulate exactly over batches and ranks."""

from lightning_ood.metrics.credibility import Credibility
from lightning_ood.metrics.means import (
    EntropyScore,
    KernelDensityScore,
    MahalanobisDistance,
    TypicalityScore,
)
from lightning_ood.metrics.ranking import OODAUROC, FPRAtTPR, OODAveragePrecision
from lightning_ood.metrics.selective import AUGRC, AURC, RejectionPolicy, RiskCoverageCurve

__all__ = [
    "AUGRC",
    "AURC",
    "OODAUROC",
    "Credibility",
    "EntropyScore",
    "FPRAtTPR",
    "KernelDensityScore",
    "MahalanobisDistance",
    "OODAveragePrecision",
    "RejectionPolicy",
    "RiskCoverageCurve",
    "TypicalityScore",
]
