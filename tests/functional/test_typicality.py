import numpy as np
import pytest
import torch
from scipy import stats
from torch import distributions

from lightning_ood import functional as F
from tests.support import OnAppleGPU


@pytest.mark.parametrize("shape", [(40, 3), (3,), (1, 3), (40, 1), ()])
def test_typicality_matches_scipy(rng, shape):
    x, mean, variance = rng.normal(size=(40, 3)), rng.normal(size=shape), rng.random(shape) + 0.5
    normal = stats.norm(mean, np.sqrt(variance))
    expected = abs((-normal.logpdf(x) - normal.entropy()).sum(1).mean())
    assert F.typicality_score((mean, variance), x) == pytest.approx(expected)
    given = distributions.Normal(torch.tensor(mean), torch.tensor(variance).sqrt())
    assert F.typicality_score(given, x) == pytest.approx(expected)


def test_typicality_of_other_distributions(rng):
    x, cov = rng.normal(size=(30, 2)), np.array([[2, 1], [1, 3.0]])
    normal = stats.multivariate_normal(cov=cov)
    given = distributions.MultivariateNormal(torch.zeros(2).double(), torch.tensor(cov))
    assert F.typicality_score(given, x) == pytest.approx(
        abs(-normal.logpdf(x).mean() - normal.entropy())
    )
    expected = abs(-stats.laplace.logpdf(x[:, 0]).mean() - stats.laplace.entropy())
    assert F.typicality_score(distributions.Laplace(0.0, 1.0), x[:, 0]) == pytest.approx(
        expected, abs=1e-6
    )


def test_typicality_never_broadcasts_a_column_against_a_vector():
    x, mean, variance = torch.randn(9), torch.randn(9), torch.rand(9) + 1
    expected = F.typicality_score((mean, variance), x)
    assert F.typicality_score((mean[:, None], variance), x) == expected
    assert F.typicality_score((mean, variance), x[:, None]) == expected
    normal = distributions.Normal(mean[:, None], variance[:, None].sqrt())
    assert F.typicality_score(normal, x) == pytest.approx(expected.item(), abs=1e-6)
    with pytest.raises(ValueError, match="shape"):
        F.typicality_score((mean, variance), torch.randn(9, 2))
    with pytest.raises(ValueError, match="positive"):
        F.typicality_score((mean, variance - 2), x)


def test_a_distribution_on_an_apple_gpu_is_summed_on_the_cpu():
    class Normal(distributions.Normal):
        def log_prob(self, x):
            return super().log_prob(x).as_subclass(OnAppleGPU)

    assert F.typicality_score(Normal(0.0, 1.0), [-3.0, 3.0]) == pytest.approx(4)
