from collections import namedtuple

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, StackDataset

from lightning_ood import DetectorSuite, GuardedModel, OODCallback
from lightning_ood.checks import NotFittedError
from lightning_ood.model.batches import tensors_in
from tests.support import FAR, TEST, TRAIN, VAL, Model, fit, loader, trainer


def size(module, batch):
    x, y = batch
    assert y is None
    return x.norm(dim=1)


def test_is_reported_calibrated_and_combined_beside_the_default():
    ood = OODCallback(extra_scores={"size": size}, ood_data={"far": FAR, "huge": 9 * FAR})
    fitter, model = fit(ood)
    (logged,) = fitter.test(model, loader(*TEST), verbose=False)
    assert {"knn", "size", "shift_input"} < ood.scores["id"].keys()
    assert not [name for name in ood.scores["id"] if "probe" in name]
    torch.testing.assert_close(ood.scores["far"]["size"], FAR.norm(dim=1))
    torch.testing.assert_close(ood.suite.calibration["size"], VAL[0].norm(dim=1).sort().values)
    assert logged["ood_test/huge/size/auroc"] == 1
    guard = GuardedModel(
        model, DetectorSuite.load("checkpoints/ood.safetensors"), extra_scores={"size": size}
    )
    torch.testing.assert_close(guard(FAR).p_value, ood.p_values["far"])
    assert ood.suite.is_ood(model.features(FAR)).shape == (53,)


def test_flags_what_the_model_itself_ignores():
    model = Model()
    model.net[0].weight.data[:, 0] = 0
    odd, first = TEST[0] + 30 * torch.eye(8)[0], {"first": lambda _, batch: batch[0][:, 0]}
    blind, seeing = (
        GuardedModel.fit(model, loader(*TRAIN), VAL[0], ["knn", "energy"], extra_scores=each)
        for each in (None, first)
    )
    assert blind(odd).is_ood.float().mean() < 0.15
    assert seeing(odd).is_ood.all()


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = Model().net

    def forward(self, left, right):
        return self.net(torch.cat([left, right], 1))


Named = namedtuple("Named", ["x", "y"])
LAYOUTS = {
    "bare": (lambda x, y: x, lambda batch: batch),
    "pair": (lambda x, y: (x, y), lambda batch: batch[0]),
    "named": (Named, lambda batch: batch.x),
    "dict": (lambda x, y: {"label": y, "image": x}, lambda batch: batch["image"]),
}


@pytest.mark.parametrize(("lay_out", "pick"), LAYOUTS.values(), ids=LAYOUTS)
def test_one_function_serves_the_data_bare_inputs_and_the_guard(lay_out, pick):
    seen = []

    def score(module, batch):
        seen.append(batch)
        return pick(batch).norm(dim=1)

    train, val = (DataLoader([*map(lay_out, *part)], 32) for part in (TRAIN, VAL))
    guard = GuardedModel.fit(
        Model(), train, val, ["knn"], extra_scores={"size": score}, task="multiclass"
    )
    report = guard.evaluate(val, {"far": FAR})
    torch.testing.assert_close(report.scores["far"]["size"], FAR.norm(dim=1))
    torch.testing.assert_close(guard(FAR).p_value, report.p_values["far"])
    torch.testing.assert_close(guard(x=FAR).p_value, report.p_values["far"])
    assert {len(tensors_in(each)) for each in seen} == {1}  # No labels.


def test_the_guard_puts_each_argument_in_its_place():
    def data(x, y):
        return StackDataset(right=x[:, 4:], labels=y, left=x[:, :4])

    def score(module, batch):
        assert batch["labels"] is None
        return batch["left"].sum(1) - batch["right"].sum(1)

    guard = GuardedModel.fit(TwoInputs(), data(*TRAIN), data(*VAL), extra_scores={"gap": score})
    expected, (left, right) = guard.evaluate(data(*TEST)).p_values["id"], TEST[0].split(4, 1)
    torch.testing.assert_close(guard(left, right).p_value, expected)
    torch.testing.assert_close(guard(right=right, left=left).p_value, expected)


def test_the_guard_refuses_when_its_input_is_not_the_batchs():
    options = {"extra_scores": {"size": size}, "forward": lambda m, batch: m(batch[0] / 2)}
    guard = GuardedModel.fit(Model(), loader(*TRAIN), loader(*VAL), **options)
    with pytest.raises(ValueError, match="cannot give `extra_scores` a batch"):
        guard(FAR / 2)


def scaled(factor):
    return lambda module, batch: factor * batch[0].norm(dim=1)


def test_a_saved_fit_needs_the_same_functions_again():
    fitter, model = fit(ood := OODCallback(extra_scores={"size": scaled(1)}))

    def later(**options):
        job, path = OODCallback(**options), fitter.checkpoint_callback.best_model_path
        trainer(job).test(Model(), loader(*TEST), path, verbose=False)
        return job.scores["id"]

    torch.testing.assert_close(later(extra_scores={"size": scaled(1)})["size"], TEST[0].norm(dim=1))
    with pytest.raises(ValueError, match="Pass the same `extra_scores=` again"):
        later()
    with pytest.raises(ValueError, match="Pass the same `extra_scores=` again"):
        GuardedModel(model, ood.suite)
    with pytest.raises(ValueError, match=r"without the extra scores \['more'\]"):
        GuardedModel(model, ood.suite, extra_scores={"size": size, "more": size})
    for other in ({"length": scaled(1)}, {"size": scaled(2)}, {"size": size}, {}):
        with pytest.raises(NotFittedError, match="no fit"):
            later(extra_scores=other)


@pytest.mark.parametrize(
    ("scores", "message"),
    [
        ({"error": lambda _, batch: batch[0]}, r"'error' must give one number.*\[32, 8\]"),
        ({"error": lambda _, batch: batch[0].mean()}, r"'error' must give one number.*\[\]"),
        ({"error": lambda _, batch: batch[0][:, 0] * torch.nan}, "'error' is not finite"),
        ({"knn": size}, "distinct names"),
        ({"combined": size}, "names other than"),
        ([size], "functions by name"),
    ],
)
def test_a_mistake_shows_before_any_training(scores, message):
    model = Model()
    with pytest.raises(ValueError, match=message):
        fit(OODCallback(extra_scores=scores), model=model)
    assert model.global_step == 0
