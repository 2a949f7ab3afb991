"""Every tensor is made on the device of the data. `test_cuda.py` has the tests for a real GPU."""

from copy import deepcopy
from functools import partial

import pytest
import torch
from lightning_utilities import apply_to_collection
from torch import nn

from lightning_ood import CredibilityProfile, DetectorSuite, GuardedModel
from lightning_ood.detectors import CATALOGUE, PROBING
from tests.elsewhere import ELSEWHERE, second_device
from tests.metrics.cases import CASES, ROWS, assert_result
from tests.support import CENTRES, FAR, TEST, TRAIN, VAL, Model, loader

NAMES = [name for name in CATALOGUE if name != "mutual_information"]


def on(device, value):
    return apply_to_collection(value, torch.Tensor, lambda tensor: tensor.to(device))


def brought_back(value):
    def bring(tensor):
        assert tensor.device == ELSEWHERE
        return tensor.cpu()

    return apply_to_collection(value, torch.Tensor, bring)


def test_the_second_device_refuses_what_a_gpu_refuses():
    with second_device():
        there = torch.ones(3, device=ELSEWHERE)
        assert (there * torch.tensor(2.0))[torch.tensor([0])].tolist() == [2.0]
        for mistake in (
            lambda: there + torch.ones(3),
            lambda: torch.ones(3)[there > 0],
            there.numpy,
        ):
            with pytest.raises((RuntimeError, TypeError)):
                mistake()


@pytest.mark.parametrize("detectors", [None, *([name] for name in NAMES)], ids=str)
def test_fitting_calibrating_and_scoring(detectors):
    def results(device):
        suite = DetectorSuite(detectors).fit(*on(device, TRAIN), head=(CENTRES, None))
        suite.calibrate(VAL[0].to(device))
        return suite.score(FAR.to(device)), suite.p_value(FAR.to(device))

    with second_device():
        found = brought_back(results(ELSEWHERE))
    torch.testing.assert_close(found, results("cpu"), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", CASES)
def test_metrics(name):
    case = CASES[name]
    with second_device():
        metric = case.make().to(ELSEWHERE)
        for rows in torch.arange(ROWS).chunk(2):
            metric.update(*on(ELSEWHERE, case.arguments(rows)))
        found = brought_back(metric.compute())
    assert_result(found, case)


def test_credibility():
    def results(device):
        result = CredibilityProfile.fit(*on(device, TRAIN)).evaluate(*on(device, TEST))
        return result.score, result.max_mean(), result.auc_std(), result.baseline

    with second_device():
        found = brought_back(results(ELSEWHERE))
    torch.testing.assert_close(found, results("cpu"))


def flat():
    return Model().net, TRAIN, VAL, FAR


def images(layers, targets):
    torch.manual_seed(0)
    x = torch.randn(150, 3, 8, 8)
    model, y = nn.Sequential(nn.Conv2d(3, 6, 3, padding=1), nn.ReLU(), *layers()), targets()
    return model, (x[:100], y[:100]), (x[100:], y[100:]), 2 * x[:9]


def pooled(outputs):
    return lambda: (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, outputs))


def tokens():
    torch.manual_seed(0)
    ids, model = torch.randint(1, 9, (150, 6)), nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 9))
    return model, (ids[:100], ids[:100].roll(1, 1)), (ids[100:], ids[100:].roll(1, 1)), ids[:9] // 2


classifier = partial(images, pooled(3), lambda: torch.randint(3, (150,)))
GUARDS = {
    "default": (flat, {}),
    "tuned": (flat, {"tuning_data": FAR * 0.9}),
    "sampled": (flat, {"per_class": True, "alpha": 0.2, "max_reference_rows": 99}),
    "images": (classifier, {}),
    "regression": (partial(images, pooled(1), lambda: torch.randn(150, 1)), {}),
    "segmentation": (
        partial(images, lambda: [nn.Conv2d(6, 4, 1)], lambda: torch.randint(4, (150, 8, 8))),
        {},
    ),
    "tokens": (tokens, {}),
    "probes": (classifier, {"detectors": [*PROBING]}),
}


@pytest.mark.parametrize("name", GUARDS)
def test_a_guard_is_fitted_and_evaluated_there_from_data_on_the_cpu(name):
    def results(device):
        guard = GuardedModel.fit(
            deepcopy(model).to(device), loader(*train), loader(*val), **options
        )
        report = guard.evaluate(loader(*val), {"far": far})
        reasons = guard.explain(far.to(device))
        return guard(far.to(device)).p_value, report.scores, reasons["p_value"]

    make, options = GUARDS[name]
    model, train, val, far = make()
    expected = results("cpu")
    with second_device():
        served, *others = results(ELSEWHERE)
        found = brought_back(served), *others
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


def test_a_guard_follows_its_model():
    guard = GuardedModel.fit(Model().net, loader(*TRAIN), loader(*VAL))
    expected = guard(FAR).p_value
    with second_device():
        found = brought_back(guard.to(ELSEWHERE)(FAR.to(ELSEWHERE)).p_value)
    torch.testing.assert_close(found, expected)
