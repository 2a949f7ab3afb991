import numpy as np
import pytest
import torch
from scipy import special, stats
from scipy.spatial.distance import cdist

from lightning_ood import functional as F
from lightning_ood.functional.density import choose_bandwidth


def log_kde(x, reference, bandwidth):
    exponents = -cdist(x, reference, "sqeuclidean") / (2 * bandwidth**2)
    return special.logsumexp(exponents, 1, 1 / len(reference)) - x.shape[1] * np.log(
        np.sqrt(2 * np.pi) * bandwidth
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("offset", "gap"), [(0, 0), (1e4, 0), (0, 1e3)])
def test_kernel_density_is_accurate_far_from_the_origin(rng, dtype, offset, gap):
    points = (rng.normal(size=(520, 4)) + offset + gap * (np.arange(520) % 2)[:, None]).astype(
        dtype
    )
    found = F.kernel_density_score(points[:20], points[20:], 0.5)
    assert found.dtype == torch.float64
    np.testing.assert_allclose(found.log(), log_kde(points[:20], points[20:], 0.5), atol=1e-4)


def test_scotts_rule_matches_scipy(rng):
    reference, x = rng.normal(size=300) * 7, rng.normal(size=9)
    np.testing.assert_allclose(
        F.kernel_density_score(x, reference), stats.gaussian_kde(reference)(x)
    )


def test_cv_bandwidth_has_the_best_held_out_likelihood_even_with_copies(rng):
    points = rng.normal(size=(120, 2)) + 8 * (np.arange(120) % 2)[:, None]
    widths = np.geomspace(0.1, 3, 100)
    likelihoods = [
        sum(log_kde(points[[i]], np.delete(points, i, 0), h)[0] for i in range(120)) for h in widths
    ]
    for rows in (points, points.repeat(2, 0)):
        found = choose_bandwidth(torch.tensor(rows - rows.mean(0)), "cv")
        assert found == pytest.approx(widths[np.argmax(likelihoods)], rel=0.04)


def test_kernel_density_refuses_to_underflow_for_ordinary_rows():
    assert F.kernel_density_score([[1e3, 0]], torch.randn(50, 2), 0.5) == 0
    wide = torch.randn(60, 800)
    for scale, bandwidth in ((1, 1.0), (1, 0.3), (1e-3, 1e-3)):
        with pytest.raises(ValueError, match="log=True"):
            F.kernel_density_score(wide[:5] * scale, wide[5:] * scale, bandwidth)
    assert F.kernel_density_score(wide[:5], wide[5:], 1.0, log=True).isfinite().all()


@pytest.mark.parametrize("bandwidth", [0, -1, np.nan, "silverman"])
def test_bad_bandwidth(bandwidth):
    with pytest.raises(ValueError, match="bandwidth"):
        F.kernel_density_score([[0.0]], [[0.0], [1.0]], bandwidth)
