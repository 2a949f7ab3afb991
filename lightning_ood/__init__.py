"""Out-of-distribution detection for PyTorch. A higher score always means more OOD."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lightning_ood.checks import NotFittedError, NotHeldOutError
from lightning_ood.credibility import CredibilityProfile, CredibilityResult
from lightning_ood.monitor import DriftMonitor
from lightning_ood.report import Report
from lightning_ood.serving.guard import GuardedModel
from lightning_ood.suite import DetectorSuite

if TYPE_CHECKING:
    from lightning_ood.callback import OODCallback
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

__all__ = [
    "AUGRC",
    "AURC",
    "OODAUROC",
    "Credibility",
    "CredibilityProfile",
    "CredibilityResult",
    "DetectorSuite",
    "DriftMonitor",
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
    "Report",
    "RiskCoverageCurve",
    "TypicalityScore",
]


def __getattr__(name: str) -> Any:
    """Lightning and torchmetrics take seconds to import, and serving needs neither."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    package = "callback" if name == "OODCallback" else "metrics"
    return getattr(import_module(f"{__name__}.{package}"), name)


def __dir__() -> list[str]:
    return __all__
