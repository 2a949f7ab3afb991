"""The rules that make one score of many, against their formulas in NumPy."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from scipy import stats

from lightning_ood import DetectorSuite
from lightning_ood.detectors import Detector
from lightning_ood.suite import Combiner

# As many rows as are held out, four times over, so the held-out ones are like all of them.
REFERENCE = torch.randn(4096, 3, generator=torch.Generator().manual_seed(0))
REFERENCE = REFERENCE * torch.tensor([1, 100, 0.01]) + torch.tensor([5, -300, 0])
MEDIAN, SPREAD = np.median(REFERENCE, 0), stats.iqr(REFERENCE, 0, scale="normal")


@dataclass(eq=False)
class Column(Detector):
    index: int = 0

    def score(self, rows):
        return rows.features[:, self.index]


def columns(*options):
    return [Column(index, name=str(index), **each) for index, each in enumerate(options)]


def mean_rule(detectors, standard_scores, reference=REFERENCE):
    suite = DetectorSuite(detectors, combiner="mean").fit(reference)
    return suite.score(np.array(standard_scores) * SPREAD + MEDIAN)["combined"].tolist()


def test_the_mean_is_of_scores_standardised_on_id_rows():
    found = mean_rule(columns({}, {}, {}), [[0, 0, 0], [3, 0, 0], [0, 3, 0], [3, 3, -3]])
    assert found == pytest.approx([0, 1, 1, 1], abs=0.15)


def test_influence_is_a_weight_in_the_mean():
    detectors = columns({"influence": 3}, {}, {"influence": 0})
    found = mean_rule(detectors, [[2, 0, 0], [0, 2, 0], [0, 0, 1e6]])
    assert found == pytest.approx([1.5, 0.5, 0], abs=0.15)


def test_tail_only_adds_what_lies_beyond_99_percent_to_the_mean():
    edge = stats.norm.ppf(0.99)
    rows = [[1, 0, 0], [1, -9, 0], [1, edge - 0.4, 0], [1, edge + 2, 0]]
    found = mean_rule(columns({}, {"tail_only": True}), rows)
    assert found[0] == found[1] == found[2] == pytest.approx(1, abs=0.15)
    assert found[3] == pytest.approx(3, abs=0.35)


@pytest.mark.parametrize(("detectors", "rows"), [(columns({}), 4096), (columns({}, {}), 15)])
def test_one_detector_or_few_rows_give_the_mean_of_raw_scores(detectors, rows):
    found = DetectorSuite(detectors).fit(REFERENCE[:rows]).score(REFERENCE[:9])["combined"]
    torch.testing.assert_close(found, REFERENCE[:9, : len(detectors)].mean(1))


class Greatest(Combiner):
    def fit(self, detectors, scores):
        self.scales = scores.std(1, keepdim=True)

    def join(self, scores):
        return {"combined": (scores / self.scales).amax(0)}


def test_a_rule_of_your_own_is_fitted_and_saved():
    suite = DetectorSuite(columns({}, {}, {}), combiner=Greatest()).fit(REFERENCE)
    expected = (REFERENCE[:9] / REFERENCE.std(0)).amax(1)
    torch.testing.assert_close(suite.score(REFERENCE[:9])["combined"], expected, rtol=0.1, atol=0)
    suite.save("own")
    with pytest.raises(ValueError, match="class Greatest"):
        DetectorSuite.load("own", [Column])
    loaded = DetectorSuite.load("own", [Column, Greatest])
    torch.testing.assert_close(loaded.score(REFERENCE), suite.score(REFERENCE))


def evidence(options, standard_scores, reference=REFERENCE):
    suite = DetectorSuite(columns(*options)).fit(reference)
    return suite.score(np.array(standard_scores) * SPREAD + MEDIAN)


SHIFTING = {"evidence": "shift"}


def test_novelty_is_fishers_method_and_combined_sums_the_rarities():
    rows = np.random.default_rng(0).normal(size=(200, 3)).clip(-1.2, 1.2)
    found = evidence([{}, {}, SHIFTING | {"influence": 0.25}], rows)
    p = stats.norm.sf(rows)
    novelty = [stats.combine_pvalues(row[:2]).pvalue for row in p]
    np.testing.assert_allclose(found["novelty"], -np.log(novelty), atol=0.3)
    np.testing.assert_allclose(found["shift"], -np.log(p[:, 2]), atol=0.2)
    rarities = 0.8 * found["novelty"].exp() + 0.2 * found["shift"].exp()
    torch.testing.assert_close(found["combined"], rarities.log(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("options", [[{}, {}, {}], [{}, SHIFTING, SHIFTING], [SHIFTING] * 3])
def test_no_detector_cancels_another_and_gross_outliers_stay_ordered(options):
    suite = DetectorSuite(columns(*options)).fit(REFERENCE[:3000]).calibrate(REFERENCE[3000:])
    for column in np.eye(3):
        rows = np.array([size * column - 1e9 * (1 - column) for size in 10.0 ** np.arange(2, 9)])
        assert suite.is_ood(rows * SPREAD + MEDIAN, alpha=0.01).all()
        assert (suite.score(rows * SPREAD + MEDIAN)["combined"].diff() > 0).all()


def test_a_score_never_lowers_the_evidence_as_it_rises():
    rising = np.zeros((2000, 3))
    rising[:, 0] = np.linspace(-6, 6, 2000)
    tied = REFERENCE.clone()
    tied[:, 0] = tied[:, 0].round()
    for reference in (REFERENCE, tied):
        assert (evidence([{}, {}, {}], rising, reference)["combined"].diff() >= -1e-6).all()


def test_influence_and_tail_only_apply_to_evidence():
    rows = [[0, 0, 0], [2, 0, 0], [0, 2, 0], [0, 0, 2], [0, 0, 9]]
    none, heavy, light, within, beyond = evidence(
        [{"influence": 3}, {}, {"tail_only": True}], rows
    )["combined"]
    assert none == within < light < heavy
    assert beyond > none
