import numpy as np
import pytest
import torch
from scipy import stats

from lightning_ood.rows import Rows
from lightning_ood.statistics import Moments
from lightning_ood.statistics.marginals import Marginals
from tests.statistics.filling import filled


@pytest.mark.parametrize(("width", "size", "tolerance"), [(6, 37, 1e-9), (300, 1000, 1e-5)])
@pytest.mark.parametrize("offset", [0, 1e4])
def test_moments_match_numpy(width, size, tolerance, offset):
    labels = torch.tensor([-3, 7, 1000])[torch.randint(3, (3000,))]
    x = torch.randn(3000, width) + offset + (labels[:, None] == 7) * 5
    groups = [x[labels == label].double().numpy() for label in (-3, 7, 1000)]
    covariances = [np.cov(group.T, bias=True) for group in groups]
    rows = Rows(features=x, labels=labels)
    pooled = filled(lambda: Moments(spread="pooled"), rows, size=size)
    np.testing.assert_allclose(pooled.means, [group.mean(0) for group in groups], atol=tolerance)
    expected = np.average(covariances, 0, [len(group) for group in groups])
    np.testing.assert_allclose(pooled.covariance, expected, atol=tolerance)
    np.testing.assert_allclose(
        pooled.total_covariance, np.cov(x.double().T, bias=True), atol=tolerance
    )
    by_class = filled(lambda: Moments(spread="class"), rows, size=size)
    np.testing.assert_allclose(by_class.covariance, covariances, atol=1e-9)


def test_marginals_match_scipy():
    x, labels = torch.randn(900, 4).exp().double() + 1e6, torch.randint(3, (900,))
    x[:, 0] = 0.1
    marginals = filled(Marginals, Rows(features=x, labels=labels))
    groups = [x[labels == label].numpy() for label in range(3)]
    np.testing.assert_allclose(marginals.variances, [g.var(0) for g in groups], atol=1e-8)
    expected = [stats.kurtosis(group[:, 1:], fisher=False) for group in groups]
    np.testing.assert_allclose(marginals.kurtoses[:, 1:], expected, rtol=1e-7)
    assert not marginals.variances[:, 0].any()


@pytest.mark.parametrize("count", [9, 20, 21, 60, 61, 200])
@pytest.mark.parametrize("spread", ["pooled", "class"])
def test_few_rows_are_kept_in_place_of_their_scatter(count, spread):
    x, labels = torch.randn(count, 40) + 100, 5 * (torch.arange(count) % 3)
    moments = filled(lambda: Moments(spread=spread), Rows(features=x, labels=labels), size=4)
    few = count <= (20 if spread == "pooled" else 60)
    assert (bool(moments.kept), bool(moments.scatter.numel())) == (few, not few)
    groups = [x[labels == label].double().numpy() for label in (0, 5, 10)]
    expected = [np.cov(group.T, bias=True) for group in groups]
    if spread == "pooled":
        expected = np.average(expected, 0, [len(group) for group in groups])
    else:
        total = np.cov(x.double().T, bias=True)
        np.testing.assert_allclose(moments.as_one_class().covariance[0], total, atol=1e-10)
    np.testing.assert_allclose(moments.covariance, expected, atol=1e-10)
