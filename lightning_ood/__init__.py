"""Out-of-distribution detection for PyTorch. A higher score always means more OOD."""

from typing import TYPE_CHECKING, Any

from lightning_ood.checks import NotFittedError, NotHeldOutError
from lightning_ood.credibility import CredibilityProfile, CredibilityResult
from lightning_ood.engine.guarded import GuardedModel
from lightning_ood.metrics import (
    AUGRC,
    AURC,
    OODAUROC,
    Credibility,
    EntropyScore,
    FPRAtTPR,
    KernelDensityScore,
    MahalanobisDistance,
    OODAveragePrecision,
    RejectionPolicy,
    RiskCoverageCurve,
    TypicalityScore,
)
from lightning_ood.suite import DetectorSuite

if TYPE_CHECKING:
    from lightning_ood.callback import OODCallback

__all__ = [
    "AUGRC",
    "AURC",
    "OODAUROC",
    "Credibility",
    "CredibilityProfile",
    "CredibilityResult",
    "DetectorSuite",
    "EntropyScore",
    "FPRAtTPR",
    "GuardedModel",
    "KernelDensityScore",
    "MahalanobisDistance",
    "NotFittedError",
    "NotHeldOutError",
    "OODAveragePrecision",
    "OODCallback",
    "RejectionPolicy",
    "RiskCoverageCurve",
    "TypicalityScore",
]


def __getattr__(name: str) -> Any:
    """Lightning is imported only for the callback, which serving does not need."""
    if name != "OODCallback":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from lightning_ood.callback import OODCallback

    return OODCallback
