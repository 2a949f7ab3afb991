"""What the default set catches on features alone."""

import json

import numpy as np
import pytest
import torch

from lightning_ood import DetectorSuite
from lightning_ood.detectors import Detector
from tests.benchmarks.quality.features import figure, load_scenario
from tests.detectors.samples import (
    B,
    NearestMean,
    W,
    X,
    Y,
    Z,
)


def test_degenerate_detectors_do_not_reach_the_combined_score():
    class Undefined(Detector):
        def score(self, rows):
            return rows.features[:, 0] * torch.nan

    signed, x = Z - Z.mean(0), X - Z.mean(0)
    sound = ["mahalanobis", "knn"]
    expected = DetectorSuite(sound).fit(signed, Y, head=(W, B)).score(x)["combined"]
    suite = DetectorSuite([*sound, "ash", "scale", NearestMean(sign=0), Undefined()])
    torch.testing.assert_close(suite.fit(signed, Y, head=(W, B)).score(x)["combined"], expected)


@pytest.mark.parametrize(
    "given", [{}, {"labels": Y}, {"head": (W, B)}, {"labels": Y, "head": (W, B)}]
)
def test_every_default_flags_huge_activations(given):
    suite = (
        DetectorSuite()
        .fit(Z, **given)
        .calibrate(np.abs(np.random.default_rng(1).normal(size=(200, 10))))
    )
    assert suite.is_ood(100 * Z[:50]).all()


def test_default_beats_the_best_single_detector_on_real_features(data):
    peers = json.loads((data / "features" / "pytorch_ood_auroc.json").read_text())
    figures = []
    for name, peer in peers.items():
        s = load_scenario(data / "features" / f"{name}.npz")
        suite = DetectorSuite().fit(
            s["train_features"], s["train_labels"], head=(s["weight"], s["bias"])
        )
        figures.append(figure(s, lambda z, suite=suite: suite.score(z))["combined"][0])
        assert figures[-1] > max(peer.values())
        assert suite.calibrate(s["val_features"]).is_ood(s["test_features"]).float().mean() <= 0.07
    assert np.mean(figures) > 93.9
