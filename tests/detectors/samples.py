"""Features, a head and a user's own detector."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.spatial.distance import cdist

from lightning_ood.detectors import Detector
from lightning_ood.statistics import Moments

rng = np.random.default_rng(0)
W, B = rng.normal(size=(4, 10)), rng.normal(size=4)
Z, X = np.abs(rng.normal(size=(400, 10))), np.abs(rng.normal(size=(30, 10))) * 1.5
TRAIN_LOGITS, LOGITS = Z @ W.T + B, X @ W.T + B
Y = np.where(rng.random(400) < 0.7, TRAIN_LOGITS.argmax(1), rng.integers(4, size=400))


def jittered(cov, shrinkage=0):
    return (1 - shrinkage) * cov + (shrinkage + 1e-6) * cov.diagonal().mean() * np.eye(len(cov))


def squared_distance(z, y, x, shrinkage=0):
    means = np.stack([z[y == c].mean(0) for c in range(y.max() + 1)])
    precision = np.linalg.inv(jittered(np.cov((z - means[y]).T, bias=True), shrinkage))
    return cdist(x, means, "mahalanobis", VI=precision).min(1) ** 2


@dataclass(eq=False)
class NearestMean(Detector):
    sign: float = 1.0

    def statistics(self):
        return {"moments": Moments()}

    def fit(self, moments):
        self.means = moments.means

    def score(self, rows):
        return self.sign * torch.cdist(rows.features, self.means).amin(1)
