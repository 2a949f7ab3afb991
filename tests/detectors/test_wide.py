"""Few rows of many features, and matrices in compact forms, against the dense formulas."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import special, stats
from scipy.spatial.distance import cdist
from sklearn.preprocessing import normalize
from torch import nn

from lightning_ood import DetectorSuite, OODCallback
from lightning_ood.detectors import (
    GMM,
    KNN,
    PNML,
    Mahalanobis,
    RelativeMahalanobis,
    Residual,
    Typicality,
)
from lightning_ood.rows import Rows
from tests.detectors.samples import jittered
from tests.support import Model, loader, trainer


def data(rows, width, classes=3, gap=1.0):
    """Float32 values, and queries: fresh rows, reference rows, and blends that stay in the span."""
    rng = np.random.default_rng(rows)
    y = np.arange(rows + 8) % classes
    z = rng.normal(size=(rows + 8, width)) + gap * rng.normal(size=(classes, width))[y] + 3
    z[:, 0] = 1
    x = np.concatenate([z[rows:], z[:4], (z[:4] + z[classes : classes + 4]) / 2])
    x[0, 0] = 2
    head = rng.normal(size=(classes, width)) / width, rng.normal(size=classes)
    return z[:rows].astype(np.float32), y[:rows], x.astype(np.float32), head


def covariance(z, y):
    means = np.stack([z[y == c].mean(0) for c in range(y.max() + 1)])
    return means, np.cov((z - means[y]).T, bias=True)


def squared(x, means, cov):
    factor = np.linalg.cholesky(cov)
    return cdist(*(np.linalg.solve(factor, each.T).T for each in (x, means)), "sqeuclidean")


def mahalanobis(z, y, x, shrinkage):
    means, cov = covariance(z, y)
    return squared(x, means, jittered(cov, shrinkage)).min(1) ** 0.5


def relative(z, y, x, shrinkage):
    (_, pooled), (mean, total) = covariance(z, y), covariance(z, 0 * y)
    ridge = (shrinkage * total.trace() + 1e-6 * pooled.trace()) / len(total)
    overall = squared(x, mean, (1 - shrinkage) * total + ridge * np.eye(len(total)))[:, 0]
    return mahalanobis(z, y, x, shrinkage) ** 2 - overall


def typicality(z, y, x, shrinkage):
    cov = covariance(z, y)[1]
    rank = np.linalg.solve(jittered(cov, shrinkage), cov).trace()
    return abs(mahalanobis(z, y, x, shrinkage) ** 2 - rank) / 2


def gmm(z, y, x, shrinkage):
    (means, pooled), terms = covariance(z, y), []
    for c, mean in enumerate(means):
        cov = np.cov(z[y == c].T, bias=True) if (y == c).sum() > 1 else pooled
        factor = stats.Covariance.from_cholesky(np.linalg.cholesky(jittered(cov, shrinkage)))
        terms.append(stats.multivariate_normal(mean, factor).logpdf(x) + np.log((y == c).mean()))
    return -special.logsumexp(terms, 0)


def whitened_knn(z, x):
    scales = np.where(z.std(0) > 0, z.std(0), 1e-3)
    cov = jittered(np.cov((z / scales).T, bias=True), 1e-3)
    return np.sort(squared(x / scales, z / scales, cov))[:, 1] ** 0.5


def residual(z, x, head):
    origin = -np.linalg.pinv(head[0]) @ head[1]
    minor = np.linalg.svd(z - origin)[2][min(z.shape) // 2 :]
    return np.linalg.norm((x - origin) @ minor.T, axis=1)


def pnml(z, x, head):
    z, x = normalize(z), normalize(x)
    inverse = np.linalg.pinv(z.T @ z, z.shape[1] * np.finfo(np.float32).eps, hermitian=True)
    p, leverage = special.softmax(x @ head[0].T + head[1], 1), (x @ inverse * x).sum(1)[:, None]
    return np.log((p / (p + (1 - p) * p ** (leverage / (1 + leverage)))).sum(1)) / np.log(3)


GAUSSIANS = {Mahalanobis: mahalanobis, RelativeMahalanobis: relative, Typicality: typicality}
GAUSSIANS[GMM] = gmm


def scores(detector, z, y, x, head=None, cuts=()):
    """Of suites that each had a part of the rows, merged, saved and loaded."""
    first, *others = suites = [DetectorSuite([detector]) for _ in range(len(cuts) + 1)]
    for suite, part in zip(suites, np.split(np.arange(len(z)), cuts), strict=True):
        suite.update(z[part], y[part])
        suite._reference.to("cpu")  # As between ranks, the rows leave the buffer.
    for other in others:
        first.merge(other)
    first.fit(head=head).save("suite")
    return DetectorSuite.load("suite").score(x)[detector.default_name()]


def assert_follows(kind, shrinkage, z, y, x, cuts=()):
    expected = GAUSSIANS[kind](z.astype(float), y, x.astype(float), shrinkage)
    found = scores(kind(shrinkage), z, y, x, cuts=cuts)
    # A square's rounding is its root times that of the coordinates, which the largest one sets.
    rounding = 4e-4 * np.sqrt(expected.clip(0) * expected.clip(0).max())
    slack = rounding if kind is RelativeMahalanobis else 0
    np.testing.assert_array_less(abs(found - expected), 3e-4 * abs(expected) + 1e-2 + slack)


@pytest.mark.parametrize("kind", GAUSSIANS)
@pytest.mark.parametrize("shrinkage", [0, 0.05])
@pytest.mark.parametrize(
    ("rows", "cuts"),
    # The pooled covariance turns dense after 30 rows, and those of the classes after 90.
    [(12, [1]), (30, []), (31, []), (40, [20]), (90, [7]), (91, [50]), (130, [9]), (130, [120])],
)
def test_gaussians_on_both_sides_of_the_crossover(kind, shrinkage, rows, cuts):
    assert_follows(kind, shrinkage, *data(rows, 60)[:3], cuts)


@pytest.mark.parametrize("kind", GAUSSIANS)
@pytest.mark.parametrize("shrinkage", [0, 0.05])
@pytest.mark.parametrize(("rows", "width"), [(40, 500), (270, 540), (290, 300)])
def test_gaussians_with_packed_matrices(kind, shrinkage, rows, width):
    assert_follows(kind, shrinkage, *data(rows, width)[:3])


@pytest.mark.parametrize("shrinkage", [0, 1e-12, 1e-6, 1e-3, 0.05, 1])
@pytest.mark.parametrize(("classes", "gap"), [(1, 1), (3, 0), (3, 30), (50, 1)])
@pytest.mark.parametrize("width", [20, 220])
def test_the_relative_score_as_one_square(shrinkage, classes, gap, width):
    assert_follows(RelativeMahalanobis, shrinkage, *data(100, width, classes, gap)[:3])


@pytest.mark.parametrize("rows", [12, 50, 200])
def test_gmm_lends_the_pooled_covariance_to_lone_rows(rows):
    z, y, x, _ = data(rows, 60)
    y[:2] = 3, 4
    assert_follows(GMM, 0, z, y, x, cuts=[1])


@pytest.mark.parametrize("rows", [12, 30, 31])
def test_the_other_detectors_with_a_covariance(rows):
    z, y, x, head = data(rows, 60)
    exact = z.astype(float), x.astype(float)
    for detector, expected in [
        (KNN(2, normalize=False, whiten=True), whitened_knn(*exact)),
        (Residual(), residual(*exact, head)),
        (PNML(), pnml(*exact, head)),
    ]:
        found = scores(detector, z, y, x, head, cuts=[5])
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


ALL = [*(kind(0.05) for kind in GAUSSIANS), KNN(whiten=True), "vim", "residual", "pnml", "she"]


@pytest.mark.parametrize("detectors", [None, ALL])
def test_rows_too_wide_for_a_covariance_cost_only_their_own_size(detectors):
    z, y, x, head = data(24, 20_000)
    suite = DetectorSuite(detectors)
    suite.update(z, y, head=head)
    assert len(pickle.dumps(suite._reference.to("cpu"))) < 12 * z.nbytes
    suite.fit().save("suite")
    assert Path("suite").stat().st_size < 1.3 * z.nbytes * len(suite.detectors)
    assert (
        suite.score(x + 5 * (np.arange(20_000) % 2))["combined"].min()
        > suite.score(x[1:])["combined"].max()
    )


def test_the_callback_on_wide_features():
    model = Model(nn.Sequential(nn.Linear(8, 20_000), nn.ReLU(), nn.Linear(20_000, 3)))
    train, val = (loader(torch.randn(40, 8), torch.arange(40) % 3) for _ in range(2))
    trainer(OODCallback(), max_epochs=1).fit(model, train, val)
    assert Path("checkpoints/ood.safetensors").stat().st_size < 3 * 4 * 40 * 20_000


@pytest.mark.parametrize(("shrinkage", "matrix"), [(0.05, 0.63 * 1024**2), (0, 10 * 1024)])
def test_the_relative_score_holds_one_triangle_or_a_row_for_each_class(shrinkage, matrix):
    suite = DetectorSuite([RelativeMahalanobis(shrinkage)]).fit(*data(600, 1024, 10)[:2])
    state = suite.detectors["relative_mahalanobis"].state().values()
    assert sum(each.numel() for each in state if torch.is_tensor(each)) < matrix + 12 * 1024


@pytest.mark.parametrize(("rows", "width"), [(12, 60), (200, 260)])
def test_scores_are_one_graph_for_any_batch_size(rows, width):
    z, y, x, head = data(rows, width)
    y[0] = 3
    suite, x = DetectorSuite(ALL).fit(z, y, head=head), torch.tensor(x)
    weight, bias = (torch.tensor(each).float() for each in head)

    class Scores(nn.Module):
        def forward(self, x):
            rows = Rows(features=x, logits=x @ weight.T + bias)
            return {name: each.score(rows) for name, each in detectors.items()}

    detectors = dict(suite.detectors)
    program = torch.export.export(Scores(), (x[:5],), dynamic_shapes=[{0: torch.export.Dim("n")}])
    expected = {name: suite.score(x)[name] for name in detectors}
    torch.testing.assert_close(program.module()(x), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("kind", GAUSSIANS)
def test_float32_far_from_the_origin(kind):
    z, y, x, _ = data(40, 200)
    assert_follows(kind, 0, z + 1e4, y, x + 1e4, cuts=[9])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("rows", [[0], [0, 0, 0], [0, 1, 2], [0, 0, 0, 1, 1, 1]])
def test_rows_that_do_not_vary_within_a_class(rows, dtype):
    z, y, x, head = data(12, 60)
    suite = DetectorSuite([*ALL[:-1], Residual(20, name="whole_span")])
    found = suite.fit(z[rows].astype(dtype), y[rows], head=head).score(x)
    assert all(each.isfinite().all() for each in found.values())
    nearest = cdist(x, z[rows]).min(1) / (0.05 + 1e-6) ** 0.5
    np.testing.assert_allclose(found["mahalanobis"], nearest, rtol=1e-4, atol=1e-4)
