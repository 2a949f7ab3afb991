"""P-values, the drift test and the softmax temperature, from held-out ID data."""

import math

import numpy as np
import scipy
import torch
from torch import Tensor

from lightning_ood.checks import Array, as_labels, as_matrix, as_scores
from lightning_ood.functional.dependence import repetition, serial_dependence
from lightning_ood.functional.entropy import two_sided
from lightning_ood.functional.numerics import count_below, exact, sort
from lightning_ood.functional.ties import snapped


def p_value_among(scores: Tensor, sorted_calibration: Tensor) -> Tensor:
    count = len(sorted_calibration)
    lower = count_below(sorted_calibration, scores)
    return (1 + count - lower).double() / (count + 1)


def _two_sets(scores: Array, calibration_scores: Array) -> tuple[Tensor, Tensor]:
    scores = as_scores(scores)
    calibration = as_scores(calibration_scores, "calibration_scores").reshape(-1)
    if not scores.numel() or not calibration.numel():
        raise ValueError("`scores` and `calibration_scores` must each hold at least one score.")
    return scores.double(), calibration.to(scores.device, torch.float64)


def conformal_p_value(scores: Array, calibration_scores: Array) -> Tensor:
    """`(1 + count of calibration scores >= s) / (n + 1)` for each score `s`.

    A fresh ID row has a p-value of at most `alpha` with probability at most `alpha`.

    Examples:
        >>> conformal_p_value([2.5, 9.0], [1.0, 2.0, 3.0]).tolist()
        [0.5, 0.25]
    """
    scores, calibration = _two_sets(scores, calibration_scores)
    return p_value_among(scores, sort(calibration))


def drift_p_value(scores: Array, calibration_scores: Array) -> Tensor:
    """One p-value for the claim that the two sets of scores share a distribution.

    It is the two-sided Kolmogorov-Smirnov test: exact for small sets, conservative with ties.
    Rows that repeat or resemble their neighbours count for less, so pass both sets in their order.
    """
    scores, calibration = _two_sets(scores, calibration_scores)
    dependence = serial_dependence(calibration.cpu().numpy())
    return drift_among(scores, calibration, dependence, ties=scores.new_empty(3, 0))


def drift_among(scores: Tensor, calibration: Tensor, dependence: float, ties: Tensor) -> Tensor:
    """`drift_p_value`, given the calibration's ties and its `serial_dependence` before sorting."""
    raw, new, old = (
        each.reshape(-1).double().cpu().numpy()
        for each in (scores, snapped(scores, ties), calibration)
    )
    # Look for copies in the snapped scores only if most match: a few can land on a tie by chance.
    raw = new if np.isin(new, old).mean() > 0.75 else raw
    copies = repetition(raw[np.isfinite(raw)], old)  # Infinite scores are equal, but not copies.
    n = round(len(new) / max(serial_dependence(new, dependence), copies))
    m = round(len(old) / max(dependence, repetition(old, raw)))
    independent = (n, m) == (len(new), len(old))
    test = scipy.stats.ks_2samp(
        new, old, method="exact" if independent and n * m <= 4e6 else "asymp"
    )
    p_value = test.pvalue
    if not independent:  # Use the effective sizes, and floor p at that of fully separated sets.
        p_value = scipy.stats.kstwo.sf(test.statistic, max(round(n * m / (n + m)), 1))
        p_value = max(p_value, 2 / scipy.special.comb(n + m, n))
    return torch.tensor(p_value, dtype=torch.float64, device=scores.device)


@exact()
def fit_temperature(logits: Array, labels: Array) -> float:
    """The `T` from 0.05 to 100 at which `softmax(logits / T)` makes the labels most likely."""
    logits = two_sided(as_matrix(logits, "logits")).double()
    labels = as_labels(labels, "labels", len(logits)).to(logits.device)
    if labels.min() < 0 or labels.max() >= logits.shape[1]:
        raise ValueError(
            f"`labels` must index the {logits.shape[1]} logits, found {labels.min()} to "
            f"{labels.max()}."
        )

    def loss(log_temperature: float) -> float:
        return float(torch.nn.functional.cross_entropy(logits / math.exp(log_temperature), labels))

    return math.exp(scipy.optimize.minimize_scalar(loss, bounds=(math.log(0.05), math.log(100))).x)
