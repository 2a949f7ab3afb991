"""From p-values to verdicts."""

import math
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from lightning_ood.checks import require_fraction
from lightning_ood.detectors.catalogue import COMBINED
from lightning_ood.functional.guarantees import class_span, greatest_flagged, rows_needed
from lightning_ood.rows import Rows
from lightning_ood.suite.fit import Fit


class Threshold(NamedTuple):
    levels: Tensor
    """The greatest p-value to flag: one number, or one for each predicted class."""

    @classmethod
    def of(cls, fit: Fit, alpha: float, confidence: float | None) -> Self:
        """The threshold for `alpha`. Raises if there are too few calibration rows to reach it."""
        require_fraction(alpha, "alpha", closed=False)
        sizes = calibration_sizes(fit)
        # Correlated rows keep the mean false-alarm rate, but count as fewer for `confidence`.
        # The factor 1.5 is for copies, which are more alike at a threshold than in the drift test.
        worth_one = 1.0 if confidence is None else 1.5 * fit.traits[COMBINED].dependence - 0.5
        if sizes.min() < (needed := math.ceil(worth_one * rows_needed(alpha, confidence))):
            raise ValueError(_too_few(sizes, needed, alpha, confidence))
        levels = greatest_flagged((sizes + 1e-6) // worth_one, alpha, confidence)
        return cls(torch.as_tensor(levels, device=fit.device))

    def __call__(self, p_values: Tensor, predicted: Tensor | None) -> Tensor:
        levels = self.levels.to(p_values.device)
        return p_values <= (levels[predicted] if levels.ndim else levels)


def require_classes(rows: Rows) -> None:
    """Raise unless each row has one predicted class, as `per_class` needs."""
    if "logits" not in rows or not rows.task.softmax or rows.task.dense:
        raise ValueError(
            "`per_class` needs one predicted class for each row: a multiclass or binary model, "
            "with its `head=` or `logits=`."
        )


def calibration_sizes(fit: Fit) -> np.ndarray:
    """The number of calibration rows behind the p-values: one count, or one for each class."""
    count, keys = len(fit.calibration_of(COMBINED)), fit.traits[COMBINED].by_class
    if keys is None:
        return np.array(count)
    start, stop = class_span(keys.cpu(), torch.arange(fit.example.logits.shape[1]))
    return (stop - start).where(stop > start, count).numpy()


def _too_few(sizes: np.ndarray, needed: int, alpha: float, confidence: float | None) -> str:
    request = f"`alpha={alpha}`" + (f" with `confidence={confidence}`" if confidence else "")
    if not sizes.ndim:
        return (
            f"With {sizes} calibration rows nothing can be flagged at {request}. Calibrate on "
            f"{needed} rows or more, or raise `alpha`."
        )
    return (
        f"With `per_class=True`, {request} needs {needed} calibration rows of each predicted "
        f"class, but {(sizes < needed).sum()} have fewer: class {sizes.argmin()} has "
        f"{sizes.min()}. Calibrate on more rows of those, or raise `alpha`."
    )
