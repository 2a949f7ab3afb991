"""The search is exact on every route: plain, pruned, and falling back from one to the other."""

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

from lightning_ood import DetectorSuite, GuardedModel
from lightning_ood.detectors import KNN, NNGuide
from lightning_ood.functional.neighbours import Index

WIDTH = 256
MIXING = torch.randn(12, WIDTH, generator=torch.Generator().manual_seed(1))


def features(rows, noise=0.1):
    """Near a space of twelve dimensions, as a network's are near a few."""
    return torch.randn(rows, 12) @ MIXING + noise * torch.randn(rows, WIDTH)


def assert_exact(index, queries, k, found=None):
    values, positions = found or index.search(queries, k)
    products = queries.double() @ index.points.double().T + index.offsets
    best = products.topk(min(k, len(index.points))).values
    for ours in (values.double(), products.gather(1, positions)):
        torch.testing.assert_close(ours, best, rtol=0, atol=2e-6 * float(products.abs().max()))
    assert positions.sort().values.diff().all()


def sketched(points, k):
    plain = Index(points, -points.square().sum(1) / 2)
    return plain._replace(sketch=plain.best_sketch(k))


@pytest.mark.parametrize(("bank", "k"), [(5, 9), (1000, 1), (5003, 7), (70_001, 50)])
def test_plain_search(bank, k):
    assert_exact(Index(torch.randn(bank, 6), torch.randn(bank)), torch.randn(300, 6), k)


@pytest.mark.parametrize(
    ("k", "noise", "scale", "dtype"),
    [(1, 0.3, 1, torch.float32), (4, 0, 1e-6, torch.float32), (2, 0.1, 1e6, torch.float64)],
)
def test_pruned_search(k, noise, scale, dtype):
    points = (scale * features(17_001, noise)).to(dtype)
    points[100:140] = points[99]
    index = sketched(points, k)
    queries = torch.cat([(scale * features(300, 0.3)).to(dtype), points[[0, 99, -1]]])
    for some in (queries, queries[:1], queries[-2:]):
        found = index._pruned(some, k)
        assert found is not None
        assert_exact(index, some, k, found)


def test_a_neighbour_that_differs_from_the_rest_only_off_the_axes_is_found():
    points = features(17_000, 0)
    query = features(1, 0) + torch.randn(WIDTH)
    points[9000:9020] = query @ torch.linalg.pinv(MIXING) @ MIXING
    points[9013] += 1e-3 * (query[0] - points[9013])
    assert sketched(points, 1)._pruned(query, 1)[1].item() == 9013


def test_rows_that_defeat_the_bounds_are_searched_plainly():
    points = features(17_000, 0.3)
    points[5000:5500] = points[0]
    index = sketched(points, 1)
    for queries in (100 * torch.randn(600, WIDTH), points[:1]):
        assert index._pruned(queries, 1) is None
        assert_exact(index, queries, 1)
    mixed = features(3)
    mixed[0, 0], mixed[1, 0] = torch.nan, torch.inf
    assert index.search(mixed, 1)[1][2] == index.search(mixed[2:], 1)[1][0]


def test_features_without_main_axes_get_no_sketch():
    assert not sketched(torch.randn(17_000, WIDTH), 1).sketch


def test_detectors_prune_after_saving_and_export_without_it():
    bank, x, head = features(17_000) + 3, features(200) + 3, torch.nn.Linear(WIDTH, 5)
    detectors = [KNN(2, normalize=False), NNGuide(2)]
    DetectorSuite(detectors).fit(bank, head=head).calibrate(x).save("suite.safetensors")
    suite = DetectorSuite.load("suite.safetensors")
    assert all(detector.sketch for detector in suite.detectors.values())

    scores = suite.score(x)
    np.testing.assert_allclose(scores["knn"], np.sort(cdist(x, bank))[:, 1], rtol=1e-5)
    own, theirs = (head(rows).detach().logsumexp(1).numpy() for rows in (x, bank))
    guidance = np.sort((1 - cdist(x, bank, "cosine")) * theirs)[:, -2:].mean(1)
    np.testing.assert_allclose(scores["nnguide"], -own * guidance, rtol=1e-4)

    guarded, other = GuardedModel(torch.nn.Sequential(head), suite), features(200) + 3
    exported = torch.export.export(guarded, (x,)).module()
    torch.testing.assert_close(exported(other)[1], guarded(other).p_value, atol=0.01, rtol=0)
