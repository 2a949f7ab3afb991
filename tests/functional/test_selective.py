import numpy as np
import pytest
from scipy.stats import binom

from lightning_ood import RejectionPolicy
from lightning_ood import functional as F


def test_selective_risk_matches_its_definition():
    rng = np.random.default_rng(0)
    scores, loss = rng.normal(size=50), rng.random(50)
    totals, kept = loss[scores.argsort()].cumsum(), np.arange(1, 51)
    assert F.aurc(scores, loss) == pytest.approx((totals / kept).mean())
    assert F.augrc(scores, loss) == pytest.approx((totals / 50).mean())
    expected = kept / 50, totals / kept, np.sort(scores)
    np.testing.assert_allclose(np.stack(F.risk_coverage_curve(scores, loss)), expected)


def test_tied_rows_share_their_loss():
    assert F.aurc([1, 1, 2], [0, 1, 1]) == F.aurc([1, 1, 2], [1, 0, 1])
    assert F.aurc([1, 1, 2], [0, 1, 1]) == pytest.approx((1 / 2 + 1 / 2 + 2 / 3) / 3)


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ({"threshold": 2.5}, (2.5, 0.4, 0.5, 3)),
        ({"coverage": 0.5}, (3, 0.8, 0.25, 1)),
        ({"risk": 0.25, "confidence": None}, (3, 0.8, 0.25, 1)),
        ({"risk": 0.1, "confidence": None}, (1, 0.2, 0, 4)),
        ({"risk": -1, "confidence": None}, (-np.inf, 0, np.nan, 5)),
    ],
)
def test_rejection_policy(target, expected):
    policy = F.rejection_policy([1, 2, 3, 3, 5], [0, 1, 0, 0, 1], **target)
    np.testing.assert_allclose([float(value) for value in policy], expected)


def test_rejection_policy_takes_one_target():
    with pytest.raises(ValueError, match="exactly one"):
        F.rejection_policy([1], [1], coverage=0.5, risk=0.1)
    with pytest.raises(ValueError, match="fraction"):
        F.rejection_policy([1], [1], coverage=80)


GRID = (np.arange(2000) + 0.5) / 2000
MEAN_LOSSES = {
    "rising": 0.3 * GRID**2,
    "just too high": np.full(2000, 0.052),
    "confident mistakes": np.where(GRID < 0.02, 0.3, 0.2 * GRID**3),
    "wavy": 0.05 + 0.05 * np.sin(20 * GRID - 3),
}


def on_new_rows(mean_loss, rows, runs=300, levels=2000, binary=True, **options):
    """The share of policies that miss a risk of 0.05, and their mean coverage, both exact."""
    rng, scores = np.random.default_rng(0), np.floor(GRID * levels)
    missed, coverage = [], []
    for _ in range(runs):
        drawn = rng.integers(2000, size=rows)
        mean = mean_loss[drawn]
        loss = rng.random(rows) < mean if binary else rng.beta(mean, 1 - mean)
        kept = scores <= float(F.rejection_policy(scores[drawn], loss, risk=0.05, **options)[0])
        missed.append(kept.any() and mean_loss[kept].mean() > 0.05)
        coverage.append(kept.mean())
    return np.mean(missed), np.mean(coverage)


@pytest.mark.parametrize("shape", MEAN_LOSSES)
@pytest.mark.parametrize("options", [{}, {"levels": 10}, {"binary": False}])
def test_risk_holds_on_new_rows_by_default(shape, options):
    assert on_new_rows(MEAN_LOSSES[shape], 1000, runs=150, **options)[0] <= 0.1


def test_without_confidence_the_risk_is_often_missed():
    assert on_new_rows(MEAN_LOSSES["rising"], 1000, confidence=None)[0] > 0.4


@pytest.mark.parametrize("shape", ["rising", "confident mistakes"])
def test_coverage_is_near_the_best_possible(shape):
    mean_loss = MEAN_LOSSES[shape]
    best = GRID[mean_loss.cumsum() / np.arange(1, 2001) <= 0.05].max()
    assert on_new_rows(mean_loss, 5000, runs=30)[1] > 0.9 * best


def test_a_single_threshold_is_one_binomial_test():
    for errors in range(15):
        policy = F.rejection_policy(np.zeros(200), np.arange(200) < errors, risk=0.05)
        assert policy.coverage == (binom.cdf(errors, 200, 0.05) <= 0.1)


@pytest.mark.parametrize(("risk", "confidence", "needed"), [(0.05, 0.9, 45), (0.01, 0.95, 299)])
def test_too_few_rows_are_told_how_many_are_needed(risk, confidence, needed):
    def policy(rows):
        return F.rejection_policy(np.arange(rows), np.zeros(rows), risk=risk, confidence=confidence)

    with pytest.raises(ValueError, match=f"at least {needed} rows"):
        policy(needed - 1)
    assert all(policy(rows).coverage == 1 for rows in range(needed, needed + 100))


def test_a_loss_needs_a_bound():
    rng = np.random.default_rng(0)
    scores = rng.random(2000)
    loss = scores * rng.random(2000)
    with pytest.raises(ValueError, match="max_loss"):
        F.rejection_policy(scores, 8 * loss, risk=0.8)
    with pytest.raises(ValueError, match="max_loss"):
        F.rejection_policy(scores, loss - 0.1, risk=0.1)
    scaled = F.rejection_policy(scores, 8 * loss, risk=0.8, max_loss=8)
    assert scaled.threshold == F.rejection_policy(scores, loss, risk=0.1).threshold > 0.2


@pytest.mark.parametrize(
    "target", [{"risk": 5}, {"risk": 0.1, "confidence": 90}, {"coverage": 0.5, "confidence": 0.95}]
)
def test_impossible_targets_are_refused_at_once(target):
    with pytest.raises(ValueError, match="confidence"):
        RejectionPolicy(**target)


def test_the_metric_takes_batches_that_are_too_small_alone():
    metric, scores = RejectionPolicy(risk=0.05, confidence=0.8), np.arange(400.0)
    for batch in np.split(scores, 20):
        assert metric(batch, batch > 300).coverage == 0
    assert metric.compute() == F.rejection_policy(scores, scores > 300, risk=0.05, confidence=0.8)
    assert metric.compute().coverage > 0.75
