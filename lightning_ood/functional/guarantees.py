"""Which p-values may be flagged, under each promise about false alarms."""

import math
import warnings

import numpy as np
import scipy
import torch
from torch import Tensor

from lightning_ood.checks import require_fraction
from lightning_ood.functional.calibration import p_value_among
from lightning_ood.functional.numerics import count_below


def rows_needed(alpha: float, confidence: float | None = None) -> int:
    """The fewest independent calibration rows with which any row can be flagged."""
    on_average = math.ceil(1 / alpha - 1 - 1e-9)
    if confidence is None:
        return on_average
    return max(on_average, clean_trials_needed(alpha, 1 - confidence))


def clean_trials_needed(rate: float, error_rate: float) -> int:
    """How many failure-free trials show a failure rate below `rate`, at this `error_rate`."""
    return math.ceil(math.log(error_rate) / math.log1p(-rate))


def greatest_flagged(rows: np.ndarray, alpha: float, confidence: float | None) -> np.ndarray:
    """The greatest p-value to flag, for calibration sets of these sizes.

    Flagging `p <= k / (n + 1)` has a false-alarm rate distributed as Beta(k, n + 1 - k). That is
    at most `alpha` as often as `k` or more of `n` trials succeed, each with chance `alpha`.
    """
    if confidence is None:
        return np.full(np.shape(rows), alpha)
    k = scipy.stats.binom.isf(confidence, rows, alpha)
    return np.minimum((k + 1e-6) / (rows + 1), alpha)


def class_keys(scores: Tensor, ordered: Tensor, classes: Tensor) -> Tensor:
    """Integer keys that sort by class, then by rank among the `ordered` calibration scores."""
    return classes * (ordered.shape[0] + 1) + count_below(ordered, scores)


def class_span(keys: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
    """Where each class starts and stops among the calibration's sorted keys.

    For a class with no calibration rows, the start equals the stop.
    """
    first = classes * (keys.shape[0] + 1)
    return count_below(keys, first), count_below(keys, first + keys.shape[0] + 1)


def p_value_in_class(scores: Tensor, ordered: Tensor, keys: Tensor, classes: Tensor) -> Tensor:
    """P-values among the calibration rows of the same class, or among all if the class has none."""
    start, stop = class_span(keys, classes)
    as_high = stop - count_below(keys, class_keys(scores, ordered, classes))
    in_class = (1 + as_high).double() / (1 + stop - start)
    return in_class.where(stop > start, p_value_among(scores, ordered))


def discoveries(p_values: Tensor, fdr: float, calibration_rows: int) -> Tensor:
    """The Benjamini-Hochberg flags, which are valid on conformal p-values (arXiv:2104.08279)."""
    require_fraction(fdr, "fdr", closed=False)
    if calibration_rows < rows_needed(fdr):
        raise ValueError(
            f"With {calibration_rows} calibration rows nothing can be flagged at `fdr={fdr}`. It "
            f"needs {rows_needed(fdr)} at the least, and {rows_needed(fdr / len(p_values)):,} to "
            f"flag a single row among these {len(p_values):,}."
        )
    adjusted = scipy.stats.false_discovery_control(p_values.cpu().numpy())
    flagged = torch.as_tensor(np.atleast_1d(adjusted) <= fdr, device=p_values.device)
    beyond = int((p_values <= 1 / (calibration_rows + 1)).sum())
    if beyond and not flagged.any():
        warnings.warn(
            f"{beyond} of the {len(p_values):,} rows score above all {calibration_rows:,} "
            f"calibration rows, which is too little evidence at `fdr={fdr}`. To flag so few takes "
            f"{rows_needed(fdr * beyond / len(p_values)):,} calibration rows.",
            stacklevel=3,
        )
    return flagged
