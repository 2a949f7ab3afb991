import numpy as np
import pytest
import torch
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
