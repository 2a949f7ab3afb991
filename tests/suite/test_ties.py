"""Discrete data has tied scores, which must stay tied in a batch of any size."""

import pytest
import torch
from torch import nn

from lightning_ood import DetectorSuite, GuardedModel
from tests.support import loader


def categories(width, rows):
    drawn = torch.randint(width, (rows,))
    return torch.eye(width)[drawn], drawn % 3


def mlp(width):
    layers = nn.Linear(width, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 3)
    return nn.Sequential(*layers).eval()


@pytest.mark.parametrize("width", [8, 60])
@pytest.mark.parametrize("detectors", [None, ["knn"], ["mahalanobis", "energy"]])
@torch.no_grad()
def test_a_category_has_one_p_value_alone_and_in_a_batch(width, detectors):
    model, (x, y) = mlp(width), categories(width, 3000)
    body = model[:-1]
    suite = DetectorSuite(detectors).fit(body(x[:2000]), y[:2000], head=model[-1])
    suite.calibrate(body(x[2000:])).save("suite")
    suite, each = DetectorSuite.load("suite"), torch.eye(width)
    alone = torch.cat([body(row[None]) for row in each])
    for name in suite.calibration:
        together = suite.p_value(body(each.repeat(8, 1)), name)[:width]
        assert torch.cat([suite.p_value(row[None], name) for row in alone]).equal(together)
    assert suite.is_ood(alone).float().mean() <= 0.07
    assert suite.drift_p_value(alone[x[2000:].argmax(1)] * (1 + 2e-7)) == 1


def test_a_guard_and_its_export_keep_ties():
    model, each = mlp(8), torch.eye(8)
    guard = GuardedModel.fit(model, loader(*categories(8, 2000)), loader(*categories(8, 500)))
    together = guard(each.repeat(8, 1)).p_value[:8]
    rows = {0: torch.export.Dim("rows")}
    exported = torch.export.export(guard, (each,), dynamic_shapes={"args": (rows,)}).module()
    for served in (guard, exported):
        assert torch.cat([served(row[None])[1] for row in each]).equal(together)
        assert served(each[:1] + each[1:2])[2]
    assert together.min() > 0.05


def test_one_common_row_among_continuous_ones_keeps_its_tie():
    logits = torch.randn(3000, 3)
    logits[::5] = torch.tensor([-5.0, -6, -7])
    suite = DetectorSuite(["max_logit"]).fit(logits=logits[:1000]).calibrate(logits=logits[1000:])
    assert suite.p_value(logits=logits[:1] - 6e-6) == 401 / 2001


@pytest.mark.parametrize("confidence", [1, 15])
def test_continuous_scores_keep_the_exact_formula_though_some_are_equal(confidence):
    reference, held_out, test = (confidence * torch.randn(50_100, 5)).split([50, 50_000, 50])
    suite = DetectorSuite(["msp", "energy"]).fit(logits=reference).calibrate(logits=held_out)
    for name in suite.detectors:
        calibration, scores = (suite.score(logits=each)[name] for each in (held_out, test))
        assert len(calibration.unique()) < len(calibration)
        rounded = (scores + 1).abs() < 1e-5  # A probability that float32 can hardly tell from 1.
        expected = (1 + (calibration >= scores[:, None]).sum(1)).double() / 50_001
        assert suite.p_value(logits=test, detector=name)[~rounded].equal(expected[~rounded])
