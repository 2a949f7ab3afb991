import numpy as np
import pytest
import torch

from lightning_ood import DetectorSuite
from lightning_ood.detectors import MSP
from tests.support import FAR, HEAD, TEST, VAL, blobs


def test_p_values_follow_the_conformal_formula(suite):
    for name, scores in suite.score(TEST[0]).items():
        above = (suite.score(VAL[0])[name] >= scores[:, None]).sum(1)
        assert suite.p_value(TEST[0], name).equal((1 + above).double() / 102)
    assert suite.is_ood(TEST[0], alpha=0.3).equal(suite.p_value(TEST[0]) <= 0.3)
    assert suite.is_ood(FAR[:1]).tolist() == [True]
    assert suite.drift_p_value(FAR) < 1e-6 < 0.01 < suite.drift_p_value(TEST[0])


@pytest.mark.parametrize("detectors", [None, [MSP(fit_temperature=True), "knn"]])
def test_false_alarm_rate_holds_with_little_calibration_data(detectors):
    fitted = DetectorSuite(detectors, alpha=0.1).fit(*blobs(60, 0), head=HEAD)
    rates = [
        fitted.to("cpu")
        .calibrate(*blobs(38 if detectors else 19, seed))
        .is_ood(blobs(100, -seed)[0])
        .float()
        .mean()
        for seed in range(1, 301)
    ]
    assert np.mean(rates) == pytest.approx(0.1, abs=0.012)


def test_calibration_changes_no_score(suite):
    before = suite.score(TEST[0])
    torch.testing.assert_close(suite.calibrate(FAR).score(TEST[0]), before, rtol=0, atol=0)


def test_calibration_fits_a_temperature():
    logits = 2 * torch.randn(4000, 5)
    labels = torch.distributions.Categorical(logits=logits).sample()
    suite = DetectorSuite([MSP(fit_temperature=True)]).fit(logits=torch.randn(10, 5))
    with pytest.raises(ValueError, match="labels"):
        suite.calibrate(logits=4 * logits)
    suite.calibrate(labels=labels, logits=4 * logits)
    assert suite.detectors["msp"].temperature == pytest.approx(4, rel=0.1)
    assert len(suite.calibration["msp"]) == 2000


def test_one_detectors_p_value_runs_no_other(suite):
    expected = suite.p_value_of(suite.score(TEST[0])["gen"], "gen")
    del suite.detectors["knn"].points
    assert suite.p_value(TEST[0], "gen").equal(expected)
