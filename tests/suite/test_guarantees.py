"""Each promise about false alarms, against closed forms and over many calibration sets."""

import numpy as np
import pytest
import torch
from scipy.stats import beta, false_discovery_control

from lightning_ood import DetectorSuite
from lightning_ood.functional.guarantees import greatest_flagged, rows_needed

pytestmark = pytest.mark.filterwarnings("ignore:.*too little evidence")


def logits_of(scores, classes=None):
    """Rows whose `max_logit` score is `scores`, with these predicted classes."""
    classes = torch.zeros(len(scores)).long() if classes is None else classes
    return torch.full((len(scores), 4), -100.0).scatter(1, classes[:, None], -scores[:, None])


def suite_of(**options):
    return DetectorSuite(["max_logit"], **options).fit(logits=logits_of(torch.rand(50)))


def imbalanced(rows):
    """The rare class scores higher, as a model is less sure of it."""
    classes = (torch.rand(rows) < 1 / 11).long() * 2
    return logits_of(torch.randn(rows) + classes / 2, classes), classes


@pytest.mark.parametrize("rows", [59, 100, 1000, 50_000])
@pytest.mark.parametrize(("alpha", "confidence"), [(0.05, 0.95), (0.2, 0.8)])
def test_the_threshold_is_the_highest_that_the_beta_law_allows(rows, alpha, confidence):
    k = int(greatest_flagged(np.array(rows), alpha, confidence) * (rows + 1))
    assert beta.cdf(alpha, k, rows + 1 - k) >= confidence > beta.cdf(alpha, k + 1, rows - k)


@pytest.mark.parametrize(("confidence", "share"), [(None, 0.45), (0.9, 0.06)])
def test_confidence_bounds_how_often_a_calibration_set_gives_too_many_alarms(confidence, share):
    torch.manual_seed(0)
    suite, grid = suite_of(confidence=confidence), logits_of(torch.linspace(0, 1, 2001))
    rates = [
        suite.calibrate(logits=logits_of(torch.rand(200))).is_ood(logits=grid).float().mean()
        for _ in range(300)
    ]
    assert (torch.stack(rates) > 0.05).float().mean() == pytest.approx(share, abs=share / 2)


def test_confidence_allows_for_calibration_rows_that_repeat():
    torch.manual_seed(0)
    suite, grid = suite_of(confidence=0.9), logits_of(torch.linspace(0, 1, 2001))
    frames = (torch.rand(400).repeat_interleave(5) + 1e-4 * torch.rand(2000) for _ in range(150))
    rates = [
        suite.calibrate(logits=logits_of(x)).is_ood(logits=grid).float().mean() for x in frames
    ]
    assert (torch.stack(rates) > 0.05).float().mean() < 0.13


def test_per_class_protects_a_rare_class():
    torch.manual_seed(0)
    rates = {False: [], True: []}
    for _ in range(40):
        (held_out, _), (fresh, classes) = imbalanced(1100), imbalanced(5000)
        for per_class, found in rates.items():
            flagged = suite_of(per_class=per_class).calibrate(logits=held_out).is_ood(logits=fresh)
            found.append([flagged[classes == each].float().mean() for each in (0, 2)])
    assert torch.tensor(rates[False]).mean(0)[1] > 0.15
    assert torch.tensor(rates[True]).mean(0).tolist() == pytest.approx([0.05, 0.05], abs=0.01)


def test_p_values_by_class_are_those_of_each_class_alone_and_survive_saving():
    torch.manual_seed(0)
    (held_out, own), (fresh, classes) = imbalanced(900), imbalanced(300)
    held_out, fresh = held_out.round(decimals=1), fresh.round(decimals=1)  # With ties.
    suite_of(per_class=True, confidence=0.9).calibrate(logits=held_out).save("suite.safetensors")
    suite = DetectorSuite.load("suite.safetensors")
    for each in (0, 2):
        alone = suite_of(confidence=0.9).calibrate(logits=held_out[own == each])
        rows = fresh[classes == each]
        assert suite.p_value(logits=rows).equal(alone.p_value(logits=rows))
        assert suite.is_ood(logits=rows).equal(alone.is_ood(logits=rows))
    scores = suite.score(logits=fresh)["combined"]
    assert suite.p_value_of(scores, predicted=classes.numpy()).equal(suite.p_value(logits=fresh))
    with pytest.raises(ValueError, match="predicted="):
        suite.p_value_of(scores)


def test_a_class_that_calibration_never_predicted_can_still_be_flagged():
    suite = suite_of(per_class=True).calibrate(logits=imbalanced(900)[0])
    rows = logits_of(torch.tensor([50.0, -5.0]), torch.tensor([1, 3]))
    assert suite.is_ood(logits=rows).tolist() == [True, False]


def test_fdr_bounds_the_share_of_id_rows_among_the_flagged():
    torch.manual_seed(0)
    suite, shares, found = suite_of(), [], []
    for _ in range(200):
        rows = logits_of(torch.randn(300) + 3.5 * (torch.arange(300) < 30))
        flagged = suite.calibrate(logits=logits_of(torch.randn(1000))).is_ood(logits=rows, fdr=0.1)
        shares.append(flagged[30:].sum() / flagged.sum().clamp_min(1))
        found.append(flagged[:30].float().mean())
    assert flagged.tolist() == (false_discovery_control(suite.p_value(logits=rows)) <= 0.1).tolist()
    assert 0.06 < torch.stack(shares).mean() <= 0.1
    assert torch.stack(found).mean() > 0.75


def test_too_few_rows_are_told_how_many_it_takes():
    rows = logits_of(torch.rand(58))
    assert (rows_needed(0.05), rows_needed(0.05, 0.95)) == (19, 59)
    with pytest.raises(ValueError, match="Calibrate on 59 rows"):
        suite_of(confidence=0.95).calibrate(logits=rows).is_ood(logits=rows)
    with pytest.raises(ValueError, match=r"needs 99 at the least, and 5,799 to flag a single"):
        suite_of().calibrate(logits=rows).is_ood(logits=rows, fdr=0.01)
    lopsided = logits_of(torch.rand(58), (torch.arange(58) < 7).long())
    with pytest.raises(ValueError, match=r"needs 19 calibration rows of each.*class 1 has 7"):
        suite_of(per_class=True).calibrate(logits=lopsided).is_ood(logits=rows)
    one_outlier = logits_of(torch.cat([torch.tensor([9.0]), torch.zeros(99)]))
    with pytest.warns(UserWarning, match="takes 999 calibration rows"):
        assert not suite_of().calibrate(logits=rows).is_ood(logits=one_outlier, fdr=0.1).any()


def test_requests_that_make_no_sense_are_refused():
    rows = torch.rand(100, 4)
    with pytest.raises(ValueError, match="one predicted class"):
        DetectorSuite(per_class=True).fit(rows[:50]).calibrate(rows[50:])
    with pytest.raises(ValueError, match="Pass one"):
        suite_of().calibrate(logits=rows).is_ood(logits=rows, alpha=0.1, fdr=0.1)
    with pytest.raises(ValueError, match="`confidence` must be a fraction"):
        DetectorSuite(confidence=95)
