"""`GuardedModel.fit` and `evaluate` on a plain module."""

import pandas as pd
import pytest
import torch
from torch.utils.data import TensorDataset

from lightning_ood import DetectorSuite, GuardedModel, OODCallback
from tests.networks import network, plain
from tests.support import (
    CHECKED,
    FAR,
    TEST,
    TRAIN,
    VAL,
    Model,
    by_hand,
    finished,
    fit,
    hooks_on,
    loader,
    python,
)


def test_gives_what_the_callback_gives():
    ood = OODCallback(ood_data={"far": FAR})
    fitter, model = fit(ood)
    (logged,) = fitter.test(model, loader(*TEST))
    guard = GuardedModel.fit(model.net, loader(*TRAIN, shuffle=True), loader(*VAL))
    report = guard.evaluate(loader(*TEST), ood_data={"far": FAR})
    assert {f"ood_test/{key}": v for key, v in report.metrics.items()} == pytest.approx(logged)
    torch.testing.assert_close(report.p_values, ood.p_values)
    torch.testing.assert_close(guard(FAR).p_value, ood.p_values["far"])
    pd.testing.assert_frame_equal(pd.DataFrame(report.table()), pd.DataFrame(ood.table()))
    assert f"{report.metrics['far/combined/auroc']:.3f} ±" in str(report)
    assert not hooks_on(model)


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x,
        lambda x: x.double().numpy(),
        TensorDataset,
        lambda x: list(x.split(10)),
        lambda x: loader(x, batch_size=7, shuffle=True),
    ],
)
def test_any_form_of_data(form):
    model = Model().eval()
    guard = GuardedModel.fit(model.net, form(TRAIN[0]), form(VAL[0]), ["knn"], task="multiclass")
    expected = by_hand(model, ["knn"]).p_value(model.features(TEST[0]))
    torch.testing.assert_close(guard.evaluate(form(TEST[0])).p_values["id"], expected)


def test_a_saved_or_hand_fitted_suite_is_evaluated_too():
    _, model = fit()
    guard = GuardedModel.fit(model, loader(*TRAIN), loader(*VAL), CHECKED, alpha=0.2)
    guard.suite.save("suite")
    expected = guard.evaluate(loader(*TEST), {"far": FAR}).metrics
    loaded = GuardedModel(model, DetectorSuite.load("suite"))
    assert loaded.evaluate(loader(*TEST), {"far": FAR}).metrics == pytest.approx(expected)
    found = GuardedModel(model, by_hand(model), 0.2).evaluate(loader(*TEST), {"far": FAR}).metrics
    assert found["far/knn/auroc"] == pytest.approx(expected["far/knn/auroc"])
    assert "id/combined/aurc" in found


def test_options_of_the_fit_carry_over_to_the_evaluation():
    def batches(x, y):
        return loader(y.index_fill(0, torch.tensor([0, 1]), 7), x)

    options = {"forward": lambda m, batch: m(batch[1]), "get_labels": lambda batch: batch[0]}
    guard = GuardedModel.fit(Model(), batches(*TRAIN), batches(*VAL), ood_label=7, **options)
    report = guard.evaluate(batches(*TEST))
    assert [len(report.p_values[name]) for name in ("id", "unknown")] == [75, 2]
    assert len(guard.suite.calibration["combined"]) == 99


def test_the_callers_random_state_is_left_alone():
    model, state = Model(), torch.get_rng_state()
    GuardedModel.fit(model, loader(*TRAIN, shuffle=True), loader(*VAL)).evaluate(loader(*TEST))
    assert torch.get_rng_state().equal(state)


def test_a_guard_that_could_not_serve_is_refused_before_the_pass():
    def forward(module, batch):
        calls.append(len(batch[0]))
        mean, log_variance = module(batch[0]).unbind(1)
        return mean, log_variance.exp()

    calls, data = [], loader(TRAIN[0], TRAIN[0][:, 0])
    with pytest.raises(ValueError, match="adapt="):
        GuardedModel.fit(network(plain, 2), data, data, forward=forward)
    assert sum(calls) < len(TRAIN[0])


PLAIN = """
import sys, torch
from lightning_ood import GuardedModel

model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 3))
train, val, test = ([(torch.randn(200, 4), torch.arange(200) % 3)] for _ in range(3))
print(GuardedModel.fit(model, train, val).evaluate(test, {"far": 9 * torch.randn(50, 4)}))
print([name for name in ("lightning", "pytorch_lightning") if name in sys.modules])
"""


def test_lightning_is_not_imported():
    output = finished(python("-c", PLAIN))
    assert "flagged at alpha" in output
    assert output.strip().endswith("[]")
