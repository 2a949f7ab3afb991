"""Each detector against its formula in NumPy and SciPy."""

import numpy as np
import pytest
import torch
from scipy import special, stats
from scipy.spatial.distance import cdist
from sklearn.neighbors import KernelDensity
from sklearn.preprocessing import normalize

from lightning_ood import DetectorSuite
from lightning_ood.detectors import ASH, GEN, KDE, KNN, NCI, Mahalanobis
from tests.detectors.samples import (
    LOGITS,
    TRAIN_LOGITS,
    B,
    W,
    X,
    Y,
    Z,
    jittered,
    squared_distance,
)

P, C = special.softmax(LOGITS, 1), LOGITS.argmax(1)


def energy(logits):
    return -special.logsumexp(logits, 1)


def relative(z, x):
    return squared_distance(z, Y, x) - squared_distance(z, 0 * Y, x)


def residual(x):
    origin = -np.linalg.pinv(W) @ B
    axes = np.linalg.svd(Z - origin)[2][5:]
    return np.linalg.norm((x - origin) @ axes.T, axis=1)


def ratio(kept):
    return (X.sum(1) / np.sort(X)[:, -kept:].sum(1))[:, None]


def pnml():
    z, x = normalize(Z), normalize(X)
    p, leverage = special.softmax(x @ W.T + B, 1), (x @ np.linalg.inv(z.T @ z) * x).sum(1)[:, None]
    return np.log((p / (p + (1 - p) * p ** (leverage / (1 + leverage)))).sum(1)) / np.log(4)


def gradnorm():
    weight = torch.tensor(W, requires_grad=True)
    losses = -(torch.tensor(X) @ weight.T + torch.tensor(B)).log_softmax(1).mean(1)
    return [-torch.autograd.grad(loss, weight, retain_graph=True)[0].abs().sum() for loss in losses]


def gmm():
    parts = [
        stats.multivariate_normal(Z[c == Y].mean(0), jittered(np.cov(Z[c == Y].T, bias=True)))
        for c in range(4)
    ]
    return -special.logsumexp(
        [part.logpdf(X) + np.log((c == Y).mean()) for c, part in enumerate(parts)], 0
    )


def kl_matching():
    p = special.softmax(TRAIN_LOGITS, 1)
    templates = [p[p.argmax(1) == c].mean(0) for c in np.unique(p.argmax(1))]
    return np.min([stats.entropy(P, template, axis=1) for template in templates], 0)


def she():
    right = [Z[(c == Y) & (TRAIN_LOGITS.argmax(1) == c)] for c in C]
    return [-x @ rows.mean(0) if len(rows) else 0 for x, rows in zip(X, right, strict=True)]


TOP = np.sort(X)[:, [-4]] <= X
RADIUS = np.linalg.norm(X - Z.mean(0), axis=1)
GUIDES = normalize(X) @ (normalize(Z) * -energy(TRAIN_LOGITS)[:, None]).T
FORMULAS = [
    ("msp", lambda: -P.max(1)),
    ("max_logit", lambda: -LOGITS.max(1)),
    ("energy", lambda: energy(LOGITS)),
    ("entropy", lambda: stats.entropy(P, axis=1)),
    ("gen", lambda: ((P * (1 - P)) ** 0.1).sum(1)),
    (GEN(top=2), lambda: ((P * (1 - P)) ** 0.1 * (np.sort(P)[:, [-2]] <= P)).sum(1)),
    ("kl_matching", kl_matching),
    ("mahalanobis", lambda: squared_distance(Z, Y, X) ** 0.5),
    (Mahalanobis(shrinkage=0.3), lambda: squared_distance(Z, Y, X, 0.3) ** 0.5),
    ("relative_mahalanobis", lambda: relative(Z, X)),
    ("mahalanobis++", lambda: squared_distance(normalize(Z), Y, normalize(X)) ** 0.5),
    ("relative_mahalanobis++", lambda: relative(normalize(Z), normalize(X))),
    ("typicality", lambda: abs(squared_distance(Z, Y, X) - 10) / 2),
    ("gmm", gmm),
    ("she", she),
    ("knn", lambda: cdist(normalize(X), normalize(Z)).min(1)),
    (KNN(k=7, normalize=False), lambda: np.sort(cdist(X, Z))[:, 6]),
    (KDE(0.8), lambda: -KernelDensity(bandwidth=0.8, leaf_size=500).fit(Z).score_samples(X)),
    ("nnguide", lambda: energy(LOGITS) * np.sort(GUIDES)[:, -10:].mean(1)),
    ("residual", lambda: residual(X)),
    (
        "vim",
        lambda: residual(X) * abs(TRAIN_LOGITS.max(1).mean()) / residual(Z).mean() + energy(LOGITS),
    ),
    (
        "fdbd",
        lambda: (
            ((LOGITS - LOGITS.max(1)[:, None]) / (cdist(W, W) + np.eye(4))[C]).sum(1) / 3 / RADIUS
        ),
    ),
    (NCI(alpha=0.1), lambda: -(W[C] * (X - Z.mean(0))).sum(1) / RADIUS - 0.1 * X.sum(1)),
    (
        "feature_norm",
        lambda: abs(np.linalg.norm(X, axis=1) / np.linalg.norm(Z, axis=1).mean() - 1),
    ),
    ("dice", lambda: energy(X @ (W * (W * Z.mean(0) > np.quantile(W * Z.mean(0), 0.9))).T + B)),
    ("pnml", pnml),
    ("gradnorm", gradnorm),
    ("react", lambda: energy(X.clip(max=np.quantile(Z, 0.9)) @ W.T + B)),
    ("vra", lambda: energy(X.clip(*np.quantile(Z, [0.01, 0.99], 0)) @ W.T + B)),
    (ASH(0.6, "p"), lambda: energy(X * TOP @ W.T + B)),
    (ASH(0.6, "b"), lambda: energy(TOP * X.sum(1)[:, None] / 4 @ W.T + B)),
    (ASH(0.6, "s"), lambda: energy(X * TOP * np.exp(ratio(4)) @ W.T + B)),
    ("scale", lambda: energy(X * np.exp(ratio(4)) @ W.T + B)),
    ("lts", lambda: energy(LOGITS * ratio(1) ** 2)),
]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("detector", "formula"),
    FORMULAS,
    ids=[getattr(d, "default_name", lambda d=d: d)() for d, _ in FORMULAS],
)
def test_follows_its_formula(detector, formula, dtype):
    suite = DetectorSuite([detector]).fit(Z.astype(dtype), Y, head=(W, B))
    found, _ = suite.score(X.astype(dtype)).values()
    np.testing.assert_allclose(found, formula(), rtol=2e-4, atol=2e-4)


def test_k_above_the_bank_size_takes_the_farthest_row():
    found = DetectorSuite([KNN(k=50)]).fit(Z[:5]).score(X)["knn"]
    np.testing.assert_allclose(found, cdist(normalize(X), normalize(Z[:5])).max(1), rtol=1e-5)


@pytest.mark.parametrize("rows", [200, 10])
def test_whitened_knn_at_unit_length_is_the_nearest_by_cosine(rows):
    generator = np.random.default_rng(0)
    x = generator.normal(size=(rows + 9, 24)) @ generator.normal(size=(24, 24)) + 50
    reference, queries = x[:rows], x[rows:]
    suite = DetectorSuite([KNN(whiten=True, shrinkage=0.5)]).fit(reference)
    shrunk = (np.corrcoef(reference.T) + np.eye(24)) / 2
    white = (x - reference.mean(0)) / reference.std(0) @ np.linalg.cholesky(np.linalg.inv(shrunk))
    white /= np.linalg.norm(white, axis=1, keepdims=True)
    expected = np.linalg.norm(white[rows:, None] - white[:rows], axis=2).min(1)
    np.testing.assert_allclose(suite.score(queries)["knn"], expected, rtol=1e-4)
