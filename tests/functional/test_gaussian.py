import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

from lightning_ood import functional as F


@pytest.mark.parametrize("scale", [1, 1e-6, 1e6])
def test_mahalanobis_matches_scipy_at_any_scale(rng, scale):
    reference, x = rng.normal(size=(200, 5)) @ rng.normal(size=(5, 5)), rng.normal(size=(9, 5))
    mean, cov = reference.mean(0), np.cov(reference.T)
    precision = np.linalg.inv(cov + 1e-6 * cov.diagonal().mean() * np.eye(5))
    expected = cdist(x, mean[None], "mahalanobis", VI=precision)[:, 0]
    found = F.mahalanobis_distance(x * scale, mean * scale, cov * scale**2)
    np.testing.assert_allclose(found, expected, rtol=1e-8)


def test_mahalanobis_with_a_singular_float32_covariance():
    reference = torch.randn(100, 2) @ torch.randn(2, 300)
    distances = F.mahalanobis_distance(reference, reference.mean(0), reference.T.cov())
    assert distances.square().mean() == pytest.approx(2, rel=0.02)


@pytest.mark.parametrize(
    ("mean", "cov", "message"),
    [
        ([0, 0], [[1, 0, 0], [0, 1, 0]], "square"),
        ([0, 0], [[1, 2], [2, 1]], "positive semi-definite"),
        ([0, 0], [[1, 0], [0.5, 1]], "symmetric"),
        ([0, 0], [[1, 0], [0, np.nan]], "NaN"),
        ([0, 0], [[0, 0], [0, 0]], "all zero"),
        ([0], [[1, 0], [0, 1]], "mean"),
        ([0], [[1]], r"\[rows, 1\]"),
    ],
)
def test_mahalanobis_bad_input(mean, cov, message):
    with pytest.raises(ValueError, match=message):
        F.mahalanobis_distance([[1.0, 2.0]], mean, cov)
