import numpy as np
import pytest
import torch
from scipy import special, stats
from scipy.spatial.distance import cdist
from torch import distributions
from torchmetrics.functional.classification import multiclass_calibration_error

from lightning_ood import functional as F
from lightning_ood.functional.density import choose_bandwidth
from lightning_ood.functional.numerics import inner


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize(
    "shape", [(3, 5, 4), (700, 300, 64), (40, 5000, 64), (1, 140_000, 64), (0, 1000, 2048)]
)
def test_inner_is_a_matrix_product_on_every_route(shape):
    rows, others = torch.randn(shape[0], shape[2]), torch.randn(shape[1], shape[2])
    offset = torch.randn(shape[1])
    expected = rows.double() @ others.double().T + offset
    torch.testing.assert_close(inner(rows, others, offset).double(), expected, atol=1e-4, rtol=0)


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


def test_report_gives_what_its_parts_give():
    x, reference, samples = torch.randn(9, 3), torch.randn(50, 3), torch.randn(30, 9, 1)
    mean, cov, prediction = (
        reference.mean(0),
        reference.T.cov(),
        (torch.zeros(9, 3), torch.ones(9, 3)),
    )
    report = F.ood_metrics_report(
        model_output=prediction,
        x_test=x,
        x_reference=reference,
        mean=mean,
        cov=cov,
        samples=samples,
    )
    assert report == {
        "mahalanobis_distance": F.mahalanobis_distance(x, mean, cov).mean(),
        "log_kernel_density": F.kernel_density_score(x, reference, log=True).mean(),
        "entropy": F.entropy_score(samples).mean(),
        "typicality_score": F.typicality_score(prediction, x),
    }


def test_report_never_takes_inputs_for_targets():
    x, y, prediction = torch.randn(9, 3), torch.randn(9), (torch.zeros(9, 1), torch.ones(9, 1))
    with pytest.warns(UserWarning, match="y_test"):
        assert list(F.ood_metrics_report(prediction, x, x)) == ["log_kernel_density"]
    assert F.ood_metrics_report(prediction, x, y_test=y) == {
        "typicality_score": F.typicality_score(prediction, y)
    }
    with pytest.raises(ValueError, match="cov"):
        F.ood_metrics_report(x_test=x, mean=x[0])


@pytest.mark.parametrize(("rows", "levels"), [(1, 1000), (5, 1000), (5, 3), (60, 2)])
def test_drift_test_keeps_its_level_with_small_sets_and_ties(rng, rows, levels):
    draws = rng.integers(levels, size=(400, rows + 50))
    assert np.mean([F.drift_p_value(d[:rows], d[rows:]) <= 0.1 for d in draws]) <= 0.12


def test_drift_test_sees_a_shift_either_way(rng):
    for shift in (-1, 1):
        assert F.drift_p_value(rng.normal(size=50) + shift, rng.normal(size=500)) < 1e-4


def test_temperature_lowers_the_calibration_error():
    logits = 2 * torch.randn(6000, 5)
    labels = distributions.Categorical(logits=logits).sample()
    temperature = F.fit_temperature(3 * logits[:3000], labels[:3000])
    assert temperature == pytest.approx(3, rel=0.06)
    before, after = (
        multiclass_calibration_error((3 * logits[3000:] / t).softmax(1), labels[3000:], 5)
        for t in (1, temperature)
    )
    assert after < 0.03 < 0.15 < before
