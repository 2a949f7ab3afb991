import numpy as np
import pytest
import torch
from scipy import special, stats

from lightning_ood import functional as F


def test_entropy_matches_numpy_histograms(rng):
    samples = rng.normal(size=(200, 4, 2)) * [1, 5]
    counts = np.apply_along_axis(lambda draws: np.histogram(draws, 7)[0], 0, samples)
    plain = stats.entropy(counts).sum(1)
    np.testing.assert_allclose(F.entropy_score(samples, 7, differential=False), plain)
    widths = np.log(np.ptp(samples, axis=0) / 7).sum(1)
    np.testing.assert_allclose(F.entropy_score(samples, 7), plain + widths)


def test_entropy_rises_with_width_from_a_finite_floor():
    entropy = F.entropy_score(torch.randn(5000, 1) * torch.tensor([0, 1e-9, 1, 2]), bins=40)
    assert entropy.isfinite().all()
    assert (entropy.diff() > 0).all()
    assert entropy[2] == pytest.approx(stats.norm.entropy(), abs=0.05)


def test_ensemble_uncertainty(rng):
    logits = rng.normal(size=(5, 9, 4))
    p = special.softmax(logits, -1)
    total, aleatoric = stats.entropy(p.mean(0), axis=-1), stats.entropy(p, axis=-1).mean(0)
    found = F.ensemble_uncertainty(logits=logits)
    np.testing.assert_allclose(np.stack(found), [total, aleatoric, total - aleatoric])
    means, variances = rng.normal(size=(5, 9)), rng.random((5, 9))
    found = F.ensemble_uncertainty(means=means, variances=variances)
    np.testing.assert_allclose(found.total, (variances + means**2).mean(0) - means.mean(0) ** 2)
    np.testing.assert_allclose(found.epistemic, means.var(0))
    assert F.ensemble_uncertainty(logits=[[[9.0]], [[-9.0]]]).epistemic == pytest.approx(
        np.log(2), abs=0.01
    )
