import pickle

import numpy as np
import pytest
import torch
from scipy import stats

from lightning_ood import DetectorSuite
from lightning_ood.rows import Rows
from lightning_ood.statistics import FeatureBank, Moments
from lightning_ood.statistics.marginals import Marginals


def filled(make, rows, shards=3, size=37):
    """Shuffled, sharded, batched and merged."""
    parts = [make() for _ in range(shards)]
    for part, shard in zip(parts, torch.randperm(len(rows)).chunk(shards), strict=True):
        for batch in shard.split(size):
            part.update(rows[batch])
    total = make()
    for part in parts:
        total.merge(part)
    return total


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


@pytest.mark.parametrize("size", [100, 5000])
def test_bank_keeps_the_same_rows_however_they_arrive(size):
    rows = Rows(features=torch.randn(2000, 3).half().float())
    whole = filled(lambda: FeatureBank(size), rows, shards=1, size=2000).features()
    assert len(whole) == min(size, 2000)
    assert whole.equal(filled(lambda: FeatureBank(size), rows).features())


def test_bank_is_a_uniform_sample():
    bank = filled(
        lambda: FeatureBank(500), Rows(features=torch.arange(20_000.0)[:, None]), size=999
    )
    assert stats.kstest(bank.features()[:, 0] / 20_000, "uniform").pvalue > 0.01


def test_repeated_rows_cannot_crowd_the_bank():
    rows = Rows(features=(torch.arange(5000.0) % 40)[:, None])
    assert len(filled(lambda: FeatureBank(100), rows).features().unique()) == 40


def test_state_does_not_depend_on_the_batches():
    x, labels = torch.randn(10_000, 5), torch.randint(3, (10_000,))
    suites = [DetectorSuite(), DetectorSuite()]
    for suite, batches in zip(suites, (10, 1000), strict=True):
        for part in torch.arange(len(x)).chunk(batches):
            suite.update(x[part], labels[part])
        suite.fit()
    assert len(pickle.dumps(suites[0])) == pytest.approx(len(pickle.dumps(suites[1])), rel=0.01)
    torch.testing.assert_close(*(suite.score(x[:50] + 1) for suite in suites))
