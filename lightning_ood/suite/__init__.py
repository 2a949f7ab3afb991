"""From rows of features to fitted, calibrated and saved detectors."""

from lightning_ood.suite.combine import Combiner, MeanOfScores, SumOfEvidence
from lightning_ood.suite.suite import DetectorSuite

__all__ = ["Combiner", "DetectorSuite", "MeanOfScores", "SumOfEvidence"]
