"""The drift test on rows that depend on each other, through a suite."""

import numpy as np
import pytest
from scipy.signal import lfilter

from lightning_ood import DetectorSuite
from lightning_ood.functional import drift_p_value


def windows(rng, rows):
    series = lfilter([1], [1, -0.9], rng.normal(size=rows + 131))[100:]
    return np.lib.stride_tricks.sliding_window_view(series, 32)


def independent_windows(rng, rows):
    return lfilter([1], [1, -0.9], rng.normal(size=(rows, 132)))[:, 100:]


def repeated(rng, rows):
    return rng.permutation(independent_windows(rng, rows // 5).repeat(5, 0))


@pytest.mark.parametrize(
    ("held_out", "test"),
    [
        (windows, windows),
        (windows, independent_windows),
        (independent_windows, windows),
        (repeated, repeated),
        (repeated, independent_windows),
    ],
)
def test_dependent_rows_raise_few_false_alarms(held_out, test):
    rng = np.random.default_rng(0)
    suite = DetectorSuite().fit(windows(rng, 1000))
    alarms = [
        suite.calibrate(held_out(rng, 500)).drift_p_value(test(rng, 500)) < 0.05 for _ in range(60)
    ]
    assert np.mean(alarms) <= 0.12
    assert suite.drift_p_value(1.5 * test(rng, 500)) < 0.01


def test_the_calibrations_dependence_is_saved():
    rng = np.random.default_rng(0)
    suite = DetectorSuite().fit(windows(rng, 500)).calibrate(windows(rng, 500))
    suite.save("suite")
    test = independent_windows(rng, 500)
    assert DetectorSuite.load("suite").drift_p_value(test) == suite.drift_p_value(test)


def test_a_set_that_could_not_be_scored_has_surely_drifted():
    assert drift_p_value(np.full(100, np.inf), np.random.default_rng(0).normal(size=100)) < 1e-20
