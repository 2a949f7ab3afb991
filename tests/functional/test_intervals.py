import numpy as np
import pytest
import torch
from scipy import stats

from lightning_ood import functional as F

TRIALS = 400
# Three standard errors of the simulation above a true rate of 5%.
MOST_MISSES = 0.05 + 3 * (0.05 * 0.95 / TRIALS) ** 0.5


def labels(id_rows, ood_rows):
    return np.arange(id_rows + ood_rows) >= id_rows


def pairs(scores, is_ood):
    ood, known = scores[is_ood, None], scores[~is_ood]
    return (ood > known) + (ood == known) / 2


def delong_parts(wins):
    return np.array([wins.mean(axis).var(ddof=1) / wins.shape[1 - axis] for axis in (0, 1)])


def shifted(noise, is_ood, auroc):
    return noise + is_ood * 2**0.5 * stats.norm.ppf(auroc)


def hidden(noise, is_ood, auroc):
    """Most OOD rows are obvious, and the rest look just like ID rows."""
    obvious = np.random.default_rng(abs(hash(noise[0]))).random(len(noise)) > 2 * (1 - auroc)
    return np.where(is_ood & obvious, np.inf, noise.round())


def flags(noise, is_ood, auroc):
    return noise + is_ood * 2 * stats.norm.ppf(auroc) > stats.norm.ppf(auroc)


@pytest.mark.parametrize("decimals", [0, 1, 9])
def test_matches_every_pair_compared_by_brute_force(rng, decimals):
    is_ood = rng.random(500) < 0.4
    a, b = (rng.normal(size=(2, 500)) + rng.normal(size=500) + np.outer([1.5, 1], is_ood)).round(
        decimals
    )
    a[:9], a[9:20], b[5:15] = np.inf, -np.inf, np.inf

    wins = pairs(a, is_ood)
    tosses = wins.mean() * (1 - wins.mean()) / delong_parts(wins).sum()
    won, lost = tosses * wins.mean(), tosses * (1 - wins.mean())
    expected = stats.beta.ppf([0.05, 0.95], [won, won + 1], [lost + 1, lost])
    assert np.array(F.auroc_interval(a, is_ood, 0.9)) == pytest.approx(expected)

    gaps = wins - pairs(b, is_ood)
    parts = delong_parts(gaps)
    freedom = parts.sum() ** 2 / (parts**2 / (np.array(gaps.shape[::-1]) - 1)).sum()
    law = stats.t(freedom, gaps.mean(), parts.sum() ** 0.5)
    difference, interval, p_value = F.compare_auroc(a, b, is_ood, 0.9)
    assert difference == pytest.approx(gaps.mean())
    assert np.array(interval) == pytest.approx(law.interval(0.9))
    assert p_value == pytest.approx(2 * min(law.cdf(0), law.sf(0)))


def test_a_large_sample_gets_the_plain_delong_interval(rng):
    is_ood = labels(2000, 1000)
    wins = pairs(scores := shifted(rng.normal(size=3000), is_ood, 0.8), is_ood)
    plain = stats.norm.interval(0.95, wins.mean(), delong_parts(wins).sum() ** 0.5)
    assert np.array(F.auroc_interval(scores, is_ood)) == pytest.approx(plain, abs=1e-3)


@pytest.mark.parametrize("ood_rows", [1, 10, 500])
def test_perfect_separation_gets_the_exact_binomial_bound(ood_rows):
    is_ood = labels(1000, ood_rows)
    low = stats.binomtest(ood_rows, ood_rows).proportion_ci().low
    assert np.array(F.auroc_interval(is_ood, is_ood)) == pytest.approx([low, 1])
    assert np.array(F.auroc_interval(~is_ood, is_ood)) == pytest.approx([0, 1 - low])


@pytest.mark.parametrize("detector", [shifted, hidden, flags])
@pytest.mark.parametrize(
    ("id_rows", "ood_rows", "auroc", "fewest_misses"),
    [(200, 200, 0.7, 0.02), (200, 200, 0.995, 0), (200, 5, 0.8, 0), (20, 200, 0.97, 0)],
)
def test_the_interval_covers(rng, detector, id_rows, ood_rows, auroc, fewest_misses):
    is_ood, misses = labels(id_rows, ood_rows), 0
    for noise in rng.normal(size=(TRIALS, len(is_ood))):
        low, high = F.auroc_interval(detector(noise, is_ood, auroc), is_ood)
        misses += not low <= auroc <= high
    assert fewest_misses <= misses / TRIALS <= MOST_MISSES


@pytest.mark.parametrize("detector", [hidden, flags])
@pytest.mark.parametrize(
    ("ood_rows", "auroc", "gap", "fewest_misses"),
    [(200, 0.75, 0, 0.02), (8, 0.75, 0, 0), (30, 0.97, 0, 0), (30, 0.995, 0.05, 0)],
)
def test_the_paired_test_holds_its_level(rng, detector, ood_rows, auroc, gap, fewest_misses):
    is_ood, misses = labels(200, ood_rows), 0
    for noise, own in rng.normal(size=(TRIALS, 2, len(is_ood))):
        a, b = detector(noise, is_ood, auroc), shifted(0.8 * noise + 0.6 * own, is_ood, auroc - gap)
        _, (low, high), p_value = F.compare_auroc(a, b, is_ood)
        assert (low <= 0 <= high) == (p_value >= 0.05)
        misses += not low <= gap <= high
    assert fewest_misses <= misses / TRIALS <= MOST_MISSES


def test_pairing_finds_a_gap_that_the_two_intervals_hide(rng):
    is_ood, noise = labels(1000, 1000), rng.normal(size=2000)
    a, b = shifted(noise, is_ood, 0.81), shifted(noise, is_ood, 0.8)
    assert F.auroc_interval(a, is_ood).low < F.auroc(b, is_ood)
    forth, back = F.compare_auroc(a, b, is_ood), F.compare_auroc(b, a, is_ood)
    assert forth.p_value == back.p_value < 0.001
    assert forth.interval.low == -back.interval.high > 0


@pytest.mark.parametrize("scores", [np.zeros(40), np.arange(40.0), np.full(40, np.inf)])
@pytest.mark.parametrize("ood_rows", [1, 20])
def test_rows_that_all_rank_alike_leave_doubt(scores, ood_rows):
    is_ood = labels(40 - ood_rows, ood_rows)
    low, high = F.auroc_interval(scores, is_ood)
    assert low + 0.05 < F.auroc(scores, is_ood) <= high
    difference, (low, high), p_value = F.compare_auroc(scores, scores, is_ood)
    assert (difference, p_value) == (0, 1)
    assert low < 0 < high


def test_other_forms_of_input_give_the_same(rng):
    is_ood, (a, b) = labels(60, 40), rng.integers(20, size=(2, 100))
    column, half = torch.tensor(a)[:, None], torch.tensor(b, dtype=torch.bfloat16)
    assert F.auroc_interval(half, is_ood.astype(int).tolist()) == F.auroc_interval(b, is_ood)
    assert F.compare_auroc(column, half, is_ood) == F.compare_auroc(a.tolist(), b, is_ood)


def test_one_class_alone_warns_and_gives_nan():
    with pytest.warns(UserWarning, match="both ID and OOD"):
        assert np.isnan(F.auroc_interval([1, 2], [0, 0])).all()
    with pytest.warns(UserWarning, match="both ID and OOD"):
        assert F.compare_auroc([1, 2], [2, 1], [1, 1]).p_value.isnan()


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="`confidence` must be a fraction"):
        F.auroc_interval([1, 2], [0, 1], 95)
    with pytest.raises(ValueError, match="`scores_b` must hold one value for each"):
        F.compare_auroc([1, 2], [1, 2, 3], [0, 1])
    with pytest.raises(ValueError, match="`scores_b` holds NaN"):
        F.compare_auroc([1, 2], [1, np.nan], [0, 1])
    with pytest.raises(ValueError, match="empty"):
        F.compare_auroc([], [], [])
