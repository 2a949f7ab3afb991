"""Every detector, and the base class for your own."""

from lightning_ood.detectors.base import Detector
from lightning_ood.detectors.catalogue import CATALOGUE, PROBING
from lightning_ood.detectors.gaussian import (
    GMM,
    Mahalanobis,
    MahalanobisPlusPlus,
    RelativeMahalanobis,
    RelativeMahalanobisPlusPlus,
    Typicality,
)
from lightning_ood.detectors.geometry import FDBD, NCI, SHE, FeatureNorm, GradNorm
from lightning_ood.detectors.gradients import NAC, ODIN, AdaSCALE
from lightning_ood.detectors.layers import Gram, MultiMahalanobis, RankFeat
from lightning_ood.detectors.logits import (
    GEN,
    MSP,
    Energy,
    Entropy,
    KLMatching,
    MaxLogit,
    MutualInformation,
    Perplexity,
)
from lightning_ood.detectors.neighbours import KDE, KNN, NNGuide
from lightning_ood.detectors.openmax import OpenMax
from lightning_ood.detectors.probing import ProbingDetector
from lightning_ood.detectors.shaping import ASH, DICE, LTS, SCALE, VRA, ReAct
from lightning_ood.detectors.subspace import PNML, Residual, ViM

__all__ = [
    "ASH",
    "CATALOGUE",
    "DICE",
    "FDBD",
    "GEN",
    "GMM",
    "KDE",
    "KNN",
    "LTS",
    "MSP",
    "NAC",
    "NCI",
    "ODIN",
    "PNML",
    "PROBING",
    "SCALE",
    "SHE",
    "VRA",
    "AdaSCALE",
    "Detector",
    "Energy",
    "Entropy",
    "FeatureNorm",
    "GradNorm",
    "Gram",
    "KLMatching",
    "Mahalanobis",
    "MahalanobisPlusPlus",
    "MaxLogit",
    "MultiMahalanobis",
    "MutualInformation",
    "NNGuide",
    "OpenMax",
    "Perplexity",
    "ProbingDetector",
    "RankFeat",
    "ReAct",
    "RelativeMahalanobis",
    "RelativeMahalanobisPlusPlus",
    "Residual",
    "Typicality",
    "ViM",
]
