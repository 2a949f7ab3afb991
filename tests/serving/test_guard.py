import pickle
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader

from lightning_ood import DetectorSuite, GuardedModel, NotFittedError, NotHeldOutError, OODCallback
from tests.support import (
    FAR,
    TEST,
    TRAIN,
    VAL,
    Model,
    blobs,
    by_hand,
    finished,
    fit,
    hooks_on,
    python,
)


@pytest.fixture
def served():
    _, model = fit(OODCallback())
    return model, DetectorSuite.load("checkpoints/ood.safetensors")


def test_gives_the_output_and_the_suites_verdict(served):
    model, suite = served
    guarded = GuardedModel(model, suite, alpha=0.2)
    for each in (guarded, deepcopy(guarded), pickle.loads(pickle.dumps(guarded))):
        output, p_value, is_ood = each(TEST[0])
        assert output.equal(model(TEST[0]))
        assert p_value.equal(suite.p_value(model.features(TEST[0]), views={"input": TEST[0]}))
        assert is_ood.equal(p_value <= 0.2)
    assert not hooks_on(model)


def test_one_row_at_a_time_flags_about_alpha():
    _, model = fit()
    guarded = GuardedModel(model, by_hand(model, val=blobs(2000, 7)))
    flagged = torch.cat([guarded(row[None]).is_ood for row in blobs(600, 8)[0]])
    assert flagged.float().mean() == pytest.approx(0.05, abs=0.025)


def test_follows_its_suite_when_that_is_calibrated_again():
    _, model = fit()
    guarded = GuardedModel(model, by_hand(model))
    guarded.suite.calibrate(model.features(blobs(500, 7)[0]))
    assert guarded(TEST[0]).p_value.equal(guarded.suite.p_value(model.features(TEST[0])))


def test_a_non_finite_row_is_flagged_alone(served):
    guarded, x = GuardedModel(*served), TEST[0].clone()
    x[0, 0], x[1, 1] = torch.nan, torch.inf
    assert guarded(x).is_ood[:2].all()
    assert guarded(x).p_value[2:].equal(guarded(TEST[0]).p_value[2:])


def test_other_weights_are_refused_now_or_later(served):
    model, suite = served
    with pytest.raises(ValueError, match="other weights"):
        GuardedModel(Model(), suite)
    guarded = GuardedModel(model, suite)
    model.load_state_dict(Model().state_dict())
    for _ in range(2):
        with pytest.raises(ValueError, match="other weights"):
            guarded.to("cpu")(FAR)


def test_what_is_missing_is_named(served):
    model, suite = served
    with pytest.raises(NotFittedError, match="calibrate"):
        GuardedModel(model, DetectorSuite().fit(model.features(TRAIN[0]), head=model.net[-1]))
    with pytest.raises(ValueError, match="eval"):
        GuardedModel(model, suite).train()(FAR)
    headless = DetectorSuite().fit(model.features(TRAIN[0])).calibrate(model.features(VAL[0]))
    with pytest.raises(ValueError, match="layer="):
        GuardedModel(model, headless)
    for place in ({"head": "net.4"}, {"layer": "net.2"}):
        assert GuardedModel(model, headless, **place)(FAR).p_value.equal(
            headless.p_value(model.features(FAR))
        )


def test_follows_a_cast_or_a_device_but_keeps_its_precision(served):
    expected = GuardedModel(*served)(TEST[0]).p_value
    guarded = GuardedModel(*served).to(torch.bfloat16)
    assert guarded.suite.detectors["knn"].points.dtype == torch.float32
    torch.testing.assert_close(guarded(TEST[0].bfloat16()).p_value, expected, atol=0.1, rtol=0)
    assert guarded.to("meta")(TEST[0].bfloat16().to("meta")).is_ood.is_meta
    assert served[1].detectors["knn"].points.device.type == "cpu"


@pytest.mark.parametrize("compiled", [False, True])
def test_threads_never_see_each_others_rows(served, compiled):
    model, suite = served
    batches = [blobs(5 + seed % 7, seed)[0] * (1 + seed % 3) for seed in range(200)]
    expected = [suite.p_value(model.features(x), views={"input": x}) for x in batches]
    if compiled:
        model.net = torch.compile(model.net, backend="eager")
        model(FAR)
    guarded = GuardedModel(model, suite)
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda x: guarded(x).p_value, batches))
    torch.testing.assert_close(found, expected)


def test_serving_imports_no_training_or_plotting_library(served):
    code = """
import sys
from lightning_ood import DetectorSuite, GuardedModel
DetectorSuite.load("checkpoints/ood.safetensors")
print(*sorted({"lightning", "torchmetrics", "matplotlib"} & set(sys.modules)), "and no more")
"""
    assert finished(python("-c", code)).strip() == "and no more"


def test_a_guard_takes_the_arrays_and_frames_that_it_was_fitted_on():
    train, val, test = (
        pd.DataFrame(x.numpy(), columns=[*"abcdefgh"]) for x, _ in (TRAIN, VAL, TEST)
    )
    guard = GuardedModel.fit(Model(), train, val, task="multiclass")
    expected = guard(TEST[0]).p_value
    assert guard(test[[*"hgfedcba"]]).p_value.equal(expected)
    assert guard(test.to_numpy().astype(float)).p_value.equal(expected)
    with pytest.raises(ValueError, match=r"lacks \['h'\]"):
        guard(test.drop(columns="h"))
    with pytest.warns(UserWarning, match="not held out"), pytest.raises(NotHeldOutError):
        GuardedModel.fit(Model(), train, train, task="multiclass")


def test_a_model_that_takes_arrays_itself_still_gets_them():
    class FromNumPy(Model):
        def forward(self, x):
            return self.net(torch.from_numpy(x))

    train, val = (DataLoader(x.numpy(), 32, collate_fn=np.stack) for x, _ in (TRAIN, VAL))
    guard = GuardedModel.fit(FromNumPy(), train, val, task="multiclass", forward=lambda m, x: m(x))
    assert guard(100 * TEST[0].numpy()).is_ood.all()
