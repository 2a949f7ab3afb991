"""Sizes and values that strain memory or precision."""

import numpy as np
import pytest
import torch
from scipy import stats
from scipy.spatial.distance import cdist

from lightning_ood import DetectorSuite
from lightning_ood.detectors import KNN
from tests.detectors.samples import (
    squared_distance,
)


def test_mahalanobis_in_float32_is_accurate_far_from_the_origin():
    labels = torch.arange(9000) % 5
    z = torch.randn(9000, 300) @ torch.randn(300, 300) / 17 + labels[:, None] + 1e4
    found = DetectorSuite(["mahalanobis"]).fit(z[100:], labels[100:]).score(z[:100])["mahalanobis"]
    z = z.double().numpy()
    np.testing.assert_allclose(
        found, squared_distance(z[100:], labels[100:].numpy(), z[:100]) ** 0.5, rtol=1e-3
    )


def test_large_inputs_that_broke_other_libraries():
    z, labels = torch.randn(8193, 2048).relu(), torch.arange(8193) % 1000
    react = DetectorSuite(["react"]).fit(z, head=torch.nn.Linear(2048, 3))
    assert react.detectors["react"].cap == pytest.approx(stats.norm.ppf(0.9), abs=0.01)
    many = DetectorSuite(["mahalanobis"]).fit(z[:, :1024], labels)
    assert many.score(z[:600, 1024:])["mahalanobis"].isfinite().all()


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [("mahalanobis", (8300, 16_500), "2.0 GiB.*Pool"), ("gmm", (2100, 2048), "31.2 GiB.*pooled")],
)
def test_refuses_at_once_what_cannot_fit(name, shape, message):
    labels = torch.arange(shape[0]).clamp_max(999)
    with pytest.raises(ValueError, match=message):
        DetectorSuite([name]).update(torch.ones(1).expand(shape), labels)


def test_refuses_a_stream_once_its_rows_are_too_many_to_keep():
    suite, rows = DetectorSuite(["gmm"]), torch.ones(2560, 1024)
    suite.update(rows, torch.arange(2560) % 1000)
    with pytest.raises(ValueError, match=r"7.8 GiB.*pooled"):
        suite.update(rows, torch.zeros(2560, dtype=torch.long))


@pytest.mark.parametrize("gap", [20, 60])
def test_kl_matching_keeps_the_tiny_probabilities_of_a_confident_model(gap):
    labels = torch.arange(6000) % 3
    logits, x = torch.randn(6000, 3) + gap * torch.eye(3)[labels], torch.randn(50, 3)
    p, q = (each.double().softmax(1).numpy() for each in (x, logits))
    expected = np.min([stats.entropy(p, q[c::3].mean(0), axis=1) for c in range(3)], 0)
    found = DetectorSuite(["kl_matching"]).fit(logits=logits).score(logits=x)["kl_matching"]
    np.testing.assert_allclose(found, expected, rtol=1e-4)


@pytest.mark.parametrize("place", [0, 1500, -1])
@pytest.mark.parametrize("factor", [1e3, 1e6])
def test_one_huge_reference_row_does_not_round_the_others_away(place, factor):
    z, x = torch.randn(2561, 300).relu(), torch.randn(50, 300).relu()  # The last is a block alone.
    z[place] *= factor
    cov = np.cov(z.double().T, bias=True)
    inverse = np.linalg.inv(cov + 1e-6 * cov.diagonal().mean() * np.eye(300))
    expected = cdist(x.double(), z.double().mean(0)[None], "mahalanobis", VI=inverse)[:, 0]
    found = DetectorSuite(["mahalanobis"]).fit(z).score(x)["mahalanobis"]
    np.testing.assert_allclose(found, expected, rtol=1e-4)
    found = DetectorSuite([KNN(normalize=False)]).fit(z).score(x)["knn"]
    np.testing.assert_allclose(found, cdist(x.double(), z.double()).min(1), rtol=1e-5)
