"""The figures by which detectors are compared."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from sklearn.metrics import roc_auc_score


class Areas(NamedTuple):
    """AUROC against the test set in percent: for each kind, the mean over its sets."""

    near: float
    far: float
    shift: float

    @classmethod
    def of(cls, scores: Mapping[str, ArrayLike]) -> "Areas":
        def area(kind):
            sets = (each for name, each in scores.items() if name.startswith(kind))
            return 100 * float(np.mean([_auroc(scores["test"], each) for each in sets]))

        return cls(*map(area, cls._fields))

    @classmethod
    def averaged(cls, several: list["Areas"]) -> "Areas":
        return cls(*np.mean(several, axis=0))

    @property
    def mean(self) -> float:
        return sum(self) / len(self)

    def __str__(self) -> str:
        return " / ".join(f"{area:.1f}" for area in self)


def _auroc(inside: ArrayLike, outside: ArrayLike) -> float:
    """A score that is not a number counts as the most unusual."""
    scores = np.concatenate([inside, outside], dtype=float)
    finite = np.nan_to_num(scores, nan=1e300, posinf=1e300, neginf=-1e300)
    return roc_auc_score(np.arange(len(scores)) >= len(inside), finite)
