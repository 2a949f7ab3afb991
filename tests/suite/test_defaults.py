"""What the default set catches on features alone."""

import json

import numpy as np
import pytest
import torch
from sklearn.datasets import load_wine
from sklearn.metrics import roc_auc_score
from sklearn.utils import shuffle

from lightning_ood import DetectorSuite
from lightning_ood.detectors import KNN, Detector
from tests.benchmarks.quality.features import figure, load_scenario
from tests.detectors.samples import (
    B,
    NearestMean,
    W,
    X,
    Y,
    Z,
)
from tests.support import HEAD, TEST, blobs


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


@pytest.mark.parametrize("labelled", [False, True])
@pytest.mark.parametrize("units", [1, 10.0 ** np.arange(-3, 10)])
def test_a_table_given_as_it_is(labelled, units):
    x, y = load_wine(return_X_y=True)
    x, y = shuffle((x - x.mean(0)) / x.std(0), y, random_state=0)
    suite = DetectorSuite().fit(x[:130] * units, y[:130] if labelled else None)
    inside = x[130:]
    moved = inside + 5 * np.eye(13)[np.arange(len(inside)) % 13]
    for outside in (3 * inside, moved):
        scores = suite.score(np.concatenate([inside, outside]) * units)["combined"]
        assert roc_auc_score(np.arange(len(scores)) >= len(inside), scores) > 0.95


@pytest.mark.parametrize("jitter", [0, 1e-4])
def test_near_copies_in_the_reference_swamp_nothing(jitter):
    """As video frames or oversampling give. Their nearest neighbours are all but themselves."""
    x, y = (part.repeat_interleave(8, 0) for part in blobs(300, 0))
    suite = DetectorSuite().fit(x + jitter * torch.randn_like(x), y, head=HEAD)
    suite.calibrate(blobs(1000, 1)[0])
    assert suite.is_ood(10 * TEST[0]).all()
    assert suite.is_ood(blobs(1000, 2)[0]).float().mean() == pytest.approx(0.05, abs=0.025)


def test_the_default_keeps_only_a_few_thousand_rows():
    suite = DetectorSuite().fit(*blobs(20_000, 0))
    assert [len(d.points) for d in suite.detectors.values() if isinstance(d, KNN)] == [4096] * 2
