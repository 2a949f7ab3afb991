import io

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import integrate
from torch.distributions import MultivariateNormal, Normal, kl_divergence

from lightning_ood import Credibility, CredibilityProfile, NotFittedError

rng = np.random.default_rng(0)
Y, TEST_Y = rng.choice([2, 5, 9], 600, p=[0.5, 0.3, 0.2]), rng.choice([2, 5, 9], 300)
MEANS, STDS = rng.normal(size=(10, 4)) * 3, np.exp(rng.uniform(-3.5, 1, size=(10, 4)))
X = rng.normal(MEANS[Y], STDS[Y])
TEST_X = rng.normal(MEANS[TEST_Y] + 0.3 * STDS[TEST_Y], 1.3 * STDS[TEST_Y])
WEIGHTS, SHARES = np.array([0.1, 0.2, 0.3, 0.4]), np.array([(c == Y).mean() for c in (2, 5, 9)])

both = pytest.mark.parametrize("kl", ["forward", "reverse"])


def moments(x, y):
    x = (x - X.mean(0)) / X.std(0)
    return [torch.tensor(np.stack([f(x[y == c], 0) for c in (2, 5, 9)])) for f in (np.mean, np.std)]


def cells(kl, mean, std):
    """exp(-KL) by torch's own formula, as [..., classes, features]."""
    pair = Normal(mean, std), Normal(*moments(X, Y))
    return (-kl_divergence(*(pair if kl == "forward" else pair[::-1]))).exp().numpy()


def evaluated(kl):
    return CredibilityProfile.fit(X, Y, 7 * WEIGHTS, kl=kl).evaluate(TEST_X, TEST_Y)


@both
def test_score_follows_the_equations(kl):
    expected, result = cells(kl, *moments(TEST_X, TEST_Y)), evaluated(kl)
    np.testing.assert_allclose(result.matrix, expected.T)
    np.testing.assert_allclose(result.score.per_class, expected @ WEIGHTS)
    np.testing.assert_allclose(result.per_feature, SHARES @ expected)
    assert result.score.overall == pytest.approx(SHARES @ expected @ WEIGHTS)


@both
@pytest.mark.parametrize("eps", [0.7, 5])
def test_areas_maxima_and_curves_match_brute_force(kl, eps):
    (mean, std), result = moments(TEST_X, TEST_Y), evaluated(kl)
    means, stds = np.linspace(-eps, eps, 200_001), np.geomspace(1e-6, eps, 200_001)
    over_mean = cells(kl, torch.tensor(means)[:, None, None], std) @ WEIGHTS
    over_std = cells(kl, mean, torch.tensor(stds)[:, None, None]) @ WEIGHTS
    for found, expected in (
        (result.auc_mean(eps), integrate.trapezoid(over_mean, means, axis=0)),
        (result.auc_std(eps), integrate.trapezoid(over_std, stds, axis=0)),
        (result.max_mean(eps), over_mean.max(0)),
        (result.max_std(eps), over_std.max(0)),
    ):
        np.testing.assert_allclose(found.per_class, expected, atol=3e-6)
        assert found.overall == pytest.approx(SHARES @ expected, abs=3e-6)
    np.testing.assert_allclose(result.curve_mean(eps).per_class, over_mean[::1000].T, atol=1e-9)
    np.testing.assert_allclose(result.curve_std(eps).per_class[:, -1], over_std[-1], atol=1e-9)


@both
@pytest.mark.parametrize(("mean_max", "std_max"), [(5, 5), (1, 0.5)])
def test_volume_and_heatmap_match_brute_force(kl, mean_max, std_max):
    profile = CredibilityProfile.fit(X, Y, WEIGHTS, kl=kl)
    means, logs = (
        torch.linspace(-mean_max, mean_max, 4001).double(),
        np.linspace(-11, np.log(std_max), 201),
    )
    surface = np.stack([cells(kl, means[:, None, None], std) @ WEIGHTS for std in np.exp(logs)])
    areas = integrate.simpson(surface, x=means, axis=1) * np.exp(logs)[:, None]
    np.testing.assert_allclose(
        profile.vus(mean_max, std_max).per_class,
        integrate.simpson(areas, x=logs, axis=0),
        rtol=2e-4,
        atol=1e-6,
    )
    np.testing.assert_allclose(
        profile.heatmap(mean_max, std_max, 5)[2][:, -1], surface[-1, ::1000].T, atol=1e-6
    )


@pytest.mark.parametrize(
    ("kl", "expected"),
    [("forward", [2.5066, 1.6487, 4.1327]), ("reverse", [2.5066, 2.7655, 14.021])],
)
def test_one_standard_normal_feature(kl, expected):
    profile = CredibilityProfile.fit([[-1.0], [1.0]], kl=kl)
    result = profile.evaluate([[-1.0], [1.0]])
    found = [result.auc_mean().overall, result.auc_std().overall, profile.vus().overall]
    np.testing.assert_allclose(found, expected, rtol=5e-5)


@both
def test_groups_use_the_multivariate_kl(kl):
    result = CredibilityProfile.fit(X, Y, kl=kl, feature_groups=[[0, 2]]).evaluate(TEST_X, TEST_Y)
    rows = [torch.tensor(x[y == 5][:, [0, 2]]) for x, y in ((TEST_X, TEST_Y), (X, Y))]
    pair = [MultivariateNormal(each.mean(0), each.T.cov(correction=0)) for each in rows]
    expected = (-kl_divergence(*(pair if kl == "forward" else pair[::-1]))).exp()
    np.testing.assert_allclose(result.matrix[[0, 2], 1], expected)
    np.testing.assert_allclose(result.matrix[1], evaluated(kl).matrix[1])


@both
@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-9, 0), (1e5, -1e6)])
def test_constant_features_at_any_scale(kl, scale, shift):
    def widened(x, y, last):
        return (
            np.column_stack([x, np.full(len(x), 0.1), y == 2, np.full(len(x), last)]) * scale
            + shift
        )

    result = CredibilityProfile.fit(widened(X, Y, 3), Y, kl=kl).evaluate(
        widened(TEST_X, TEST_Y, 4), TEST_Y
    )
    np.testing.assert_allclose(result.per_feature, [*evaluated(kl).per_feature, 1, 1, 0], atol=1e-6)
    assert all(
        v.isfinite() for v in (result.baseline, result.max_mean().overall, result.max_std().overall)
    )


def test_classes_with_too_few_test_rows_are_left_out():
    kept = (TEST_Y == 2) | (np.arange(300) == np.argmax(TEST_Y == 5))
    result = CredibilityProfile.fit(X, Y, WEIGHTS).evaluate(TEST_X[kept], TEST_Y[kept])
    assert result.classes.tolist() == [2]
    assert result.coverage == pytest.approx(SHARES[0])
    assert result.score.overall == pytest.approx(evaluated("forward").score.per_class[0])
    lonely = CredibilityProfile.fit(np.r_[X, X[:1]], np.r_[Y, 0])
    assert lonely.evaluate(X[:3], [0, 0, 0]).baseline.isfinite()


@both
@pytest.mark.parametrize("rows", [24, 200])
@pytest.mark.parametrize(("threshold", "tolerance"), [(-np.inf, 0.01), (0.5, 0.06)])
def test_baseline_is_what_id_data_scores(kl, rows, threshold, tolerance):
    def draw(count):
        return torch.randn(count, 200).clamp_min(threshold), torch.arange(count) % 4

    result = CredibilityProfile.fit(*draw(4000), kl=kl).evaluate(*draw(rows))
    assert result.baseline == pytest.approx(result.score.overall.item(), abs=tolerance)


def test_without_labels_both_sets_are_one_class():
    groups = {"feature_groups": [[0, 1]]}
    expected = CredibilityProfile.fit(X, 0 * Y, **groups).evaluate(TEST_X, 0 * TEST_Y)
    for labels in (Y, None):
        profile = CredibilityProfile.fit(X, labels, **groups)
        np.testing.assert_allclose(profile.evaluate(TEST_X).matrix, expected.matrix)
        assert profile.evaluate(TEST_X).baseline.item() == pytest.approx(expected.baseline.item())
    metric = Credibility(profile=profile)
    assert metric(TEST_X).item() == pytest.approx(expected.score.overall.item())
    metric.update(TEST_X, 0 * TEST_Y)
    with pytest.raises(ValueError, match="every update"):
        metric.compute()


def test_head_importance():
    head = torch.nn.Linear(4, 3)
    expected = head.weight.detach().abs().mean(0).numpy() * X.std(0)
    np.testing.assert_allclose(
        CredibilityProfile.fit(X, Y, "head", head=head).importance,
        expected / expected.sum(),
        rtol=1e-6,
    )


def test_names_are_matched_and_drawn_as_text():
    names = ["_age", r"$\broken{$", "b", "c"]
    train, test = pd.DataFrame(X, columns=names), pd.DataFrame(TEST_X, columns=names)
    labels = {2: "_two", 5: "$5$ _^", 9: "nine"}
    weights = pd.Series(WEIGHTS, names)[::-1]
    profile = CredibilityProfile.fit(train, pd.Series(Y).map(labels), weights)
    result = profile.evaluate(test[names[::-1]], [labels[c] for c in TEST_Y])
    assert result.score.overall == pytest.approx(evaluated("forward").score.overall)
    moved = profile.evaluate(train.assign(b=train.b + 100 * (Y == 9)), pd.Series(Y).map(labels))
    assert (*moved.worst_features(1), *moved.worst_classes(1)) == ("b", "nine")
    for figure in (profile.plot_heatmap(), result.plot_features(), result.plot_curves()):
        figure.savefig(io.BytesIO())
    assert "_two" in [text.get_text() for text in figure.legends[0].get_texts()]
    with pytest.raises(ValueError, match=r"lacks \['b'\]"):
        profile.evaluate(test.rename(columns={"b": "d"}), TEST_Y)


def test_plots_of_many_classes_show_the_extremes():
    x, y = torch.randn(3000, 3), torch.arange(3000) % 300
    profile = CredibilityProfile.fit(x, y)
    assert len(profile.plot_heatmap().axes) == 11
    assert len(profile.evaluate(x + 1, y).plot_curves().axes[0].lines) == 10


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: CredibilityProfile.fit(X, Y, [1, 1, -1, 1]), "non-negative"),
        (lambda: CredibilityProfile.fit(X, Y, [1, 1]), "each of the 4"),
        (lambda: CredibilityProfile.fit(X, Y, "head"), "needs a linear"),
        (lambda: CredibilityProfile.fit(X * np.nan, Y), "NaN"),
        (lambda: CredibilityProfile.fit(X, Y, kl="back"), "kl"),
        (lambda: CredibilityProfile.fit(X, Y, feature_groups=[[0, 1], [1]]), "twice"),
        (lambda: CredibilityProfile.fit(X, Y).evaluate(X, Y + 1), "never seen"),
        (lambda: CredibilityProfile.fit(X, Y).evaluate(X[:1], Y[:1]), "two or more"),
        (lambda: Credibility(feature_importance=[-1, 1]), "non-negative"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@both
def test_metric_streams_both_sides_and_keeps_its_reference(kl):
    metric = Credibility(WEIGHTS, kl)
    metric.update(TEST_X, TEST_Y)
    with pytest.raises(NotFittedError, match="reference=True"):
        metric.compute()
    for rows in np.array_split(np.arange(600), 9):
        metric.update(X[rows], Y[rows], reference=True)
    metric.reset()
    assert metric(TEST_X, TEST_Y) == pytest.approx(evaluated(kl).score.overall)
    assert (
        metric.result().score.overall
        == metric.compute()
        == pytest.approx(evaluated(kl).score.overall)
    )
    assert sum(t.numel() for part in metric.metric_state.values() for t in part) < 150


def test_a_large_profile_is_saved_abridged_and_keeps_its_results():
    generator = torch.Generator().manual_seed(0)
    y = torch.arange(6000) % 300
    centres = 2 * torch.randn(300, 512, generator=generator)
    x, test = (centres[y] + torch.randn(2, 6000, 512, generator=generator)).relu().double()
    for each in x, test:
        each[:, 0], each[:, 1] = 0.1, 1e9 + each[:, 1]
    profile = CredibilityProfile.fit(x, y)
    state = profile.state()
    assert sum(each.nbytes for each in state["reference"][2]) < profile.reference.table.nbytes / 3
    found, expected = (
        (each.vus().overall, each.evaluate(test, y).score.overall, each.evaluate(test, y).baseline)
        for each in (CredibilityProfile.from_state(state), profile)
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)
