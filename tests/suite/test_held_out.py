"""Rows that the suite was fitted on must not calibrate it."""

import pytest
import torch

from lightning_ood import DetectorSuite, GuardedModel
from tests.support import TRAIN, VAL, Model, loader


def flagged(suite, rows):
    return float(suite.is_ood(rows).float().mean())


@pytest.mark.parametrize("detectors", [None, ["mahalanobis"]])
@pytest.mark.parametrize(
    "again",
    [
        lambda x: x,
        lambda x: x.double().numpy(),
        lambda x: x[:25],
        lambda x: x * (1 + 3e-7 * torch.randn_like(x)),
        lambda x: torch.cat([x, torch.randn(5, 40)]),
    ],
    ids=["same", "cast", "few", "recomputed", "nearly all"],
)
def test_the_reference_cannot_calibrate(detectors, again):
    x = torch.randn(1000, 40)
    with pytest.raises(ValueError, match="also reference rows"):
        DetectorSuite(detectors).fit(x).calibrate(again(x))


def test_a_reference_is_known_when_repeated_merged_or_saved():
    x = torch.randn(1200, 8)
    suite, other = DetectorSuite(), DetectorSuite()
    for _ in range(3):
        suite.update(x[:600])
        other.update(x[600:])
    suite.merge(other)
    suite.fit().save("suite")
    with pytest.raises(ValueError, match="also reference rows"):
        DetectorSuite.load("suite").calibrate(x[600:])


def test_maps_of_the_reference_cannot_calibrate():
    maps = torch.randn(40, 3, 8, 8)
    with pytest.raises(ValueError, match="also reference rows"):
        DetectorSuite(task="segmentation").fit(logits=maps).calibrate(logits=maps)


def test_only_the_held_out_half_calibrates():
    x, held_out, fresh = torch.randn(3, 2000, 16)
    fitted = DetectorSuite().fit(x)
    expected = fitted.to("cpu").calibrate(held_out).calibration
    fitted.calibrate(torch.cat([x, held_out]))
    torch.testing.assert_close(fitted.calibration, expected, rtol=1e-4, atol=1e-4)
    assert flagged(fitted, fresh) == pytest.approx(0.05, abs=0.02)


def test_a_large_reference_calibrates_on_the_rows_that_it_can_check():
    x, held_out = torch.randn(2**16, 4), torch.randn(2000, 4)
    suite = DetectorSuite(["mahalanobis"]).fit(x).calibrate(torch.cat([x[:2000], held_out]))
    assert len(suite.calibration["combined"]) == pytest.approx(1000, abs=80)


@pytest.mark.parametrize("categories", [8, 300, 5000])
@pytest.mark.parametrize("skew", [0, 1.2])
def test_discrete_rows_repeat_by_chance_and_all_calibrate(categories, skew):
    table, weights = torch.randn(categories, 4), torch.arange(1.0, categories + 1) ** -skew
    for _ in range(10):
        x = table[weights.multinomial(1500, replacement=True)]
        suite = DetectorSuite(["mahalanobis"]).fit(x[:1000]).calibrate(x[1000:])
        assert len(suite.calibration["combined"]) == 500


@torch.no_grad()
def test_a_suite_fitted_on_a_model_knows_its_references_features():
    model = Model()
    suite = GuardedModel.fit(model, loader(*TRAIN), loader(*VAL), ["knn", "energy"]).suite
    with pytest.raises(ValueError, match="also reference rows"):
        suite.calibrate(model.features(TRAIN[0]))
