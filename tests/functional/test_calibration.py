import numpy as np
import pytest
import torch
from scipy.signal import lfilter
from scipy.stats import ks_2samp
from torch import distributions
from torchmetrics.functional.classification import multiclass_calibration_error

from lightning_ood import functional as F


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


def series(rng, rows, memory=0.9):
    return lfilter([(1 - memory**2) ** 0.5], [1, -memory], rng.normal(size=rows + 200))[200:]


DEPENDENT = {
    "series": series,
    "frames": lambda rng, rows: rng.normal(size=rows // 5).repeat(5),
    "shuffled": lambda rng, rows: rng.permutation(rng.normal(size=rows // 5).repeat(5)),
    "jittered": lambda rng, rows: DEPENDENT["shuffled"](rng, rows) + rng.normal(0, 1e-4, rows),
}


@pytest.mark.parametrize("kind", DEPENDENT)
@pytest.mark.parametrize("dependent", [(True, False), (False, True), (True, True)])
def test_drift_test_keeps_its_level_on_dependent_rows(rng, kind, dependent):
    def sets():
        return (DEPENDENT[kind](rng, 500) if each else rng.normal(size=500) for each in dependent)

    assert 0.005 <= np.mean([F.drift_p_value(*sets()) < 0.05 for _ in range(300)]) <= 0.08


@pytest.mark.parametrize("levels", [2, 8, 300, 10**9])
@pytest.mark.parametrize("order", [np.asarray, np.sort])
def test_drift_test_on_independent_rows_is_kolmogorov_smirnov(rng, levels, order):
    for rows in (3, 40, 300):
        new, old = order(rng.integers(levels, size=rows)), order(rng.integers(levels, size=200))
        assert F.drift_p_value(new, old) == ks_2samp(new, old, method="exact").pvalue


def test_drift_test_does_not_take_drift_for_dependence(rng):
    usual, far, broken = rng.normal(size=100), rng.normal(5, size=100), np.full(100, 9.0)
    calibration, classes = rng.normal(size=500), np.linspace(-1, 1, 10).repeat(100)
    for parts in ((usual, far), (usual, broken), (usual[:50], broken, usual[50:])):
        assert F.drift_p_value(np.concatenate(parts), calibration) < 1e-10
    assert F.drift_p_value(rng.normal(classes + 0.4), rng.normal(classes)) < 1e-4
    assert F.drift_p_value(series(rng, 1000) + 1.5, series(rng, 1000)) < 1e-4
    assert F.drift_p_value(broken, calibration) == pytest.approx(2 / 501)  # It is one row.
