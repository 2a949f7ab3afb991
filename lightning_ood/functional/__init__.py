"""Every formula as a function of tensors or NumPy arrays, with no state."""

from lightning_ood.functional.calibration import conformal_p_value, drift_p_value, fit_temperature
from lightning_ood.functional.density import kernel_density_score
from lightning_ood.functional.entropy import ensemble_uncertainty, entropy_score
from lightning_ood.functional.gaussian import mahalanobis_distance
from lightning_ood.functional.intervals import auroc_interval, compare_auroc
from lightning_ood.functional.ranking import auroc, average_precision, fpr_at_tpr, ranking_metrics
from lightning_ood.functional.selective import augrc, aurc, rejection_policy, risk_coverage_curve
from lightning_ood.functional.summary import ood_metrics_report
from lightning_ood.functional.typicality import typicality_score

__all__ = [
    "augrc",
    "aurc",
    "auroc",
    "auroc_interval",
    "average_precision",
    "compare_auroc",
    "conformal_p_value",
    "drift_p_value",
    "ensemble_uncertainty",
    "entropy_score",
    "fit_temperature",
    "fpr_at_tpr",
    "kernel_density_score",
    "mahalanobis_distance",
    "ood_metrics_report",
    "ranking_metrics",
    "rejection_policy",
    "risk_coverage_curve",
    "typicality_score",
]
