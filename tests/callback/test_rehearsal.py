"""Mistakes in the set-up show at the start."""

import pytest

from lightning_ood import OODCallback
from tests.support import (
    CHECKED,
    FAR,
    TEST,
    TRAIN,
    VAL,
    Model,
    assert_scores_match,
    by_hand,
    fit,
    hooks_on,
    loader,
    trainer,
)


class Normalising(Model):
    def loss(self, batch):
        return super().loss((batch[0].div_(5), batch[1]))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (Normalising, {}, "other inputs"),
        (Model, {"layer": "net.22"}, "Did you mean 'net.2'"),
        (Model, {"head": "net.2"}, "ReLU"),
        (Model, {"detectors": ["mutual_information"]}, "needs members"),
        (Model, {"get_labels": lambda batch: batch[0], "task": "multiclass"}, "do not fit"),
        (Model, {"feature_importance": [1.0]}, "16 features"),
        (Model, {"ood_data": {"far": "missing"}}, "method of that name"),
        (Model, {"ood_data": {"far": iter([FAR])}}, "only once"),
        (Model, {"ood_data": {"far": FAR[:, :3]}}, "running the model on 'far'"),
    ],
)
@pytest.mark.parametrize("validates", [True, False])
def test_mistakes_surface_before_the_first_step(model, options, message, validates):
    model, fitter = model(), trainer(OODCallback(**options))
    with pytest.raises((ValueError, RuntimeError), match=message):
        fitter.fit(model, loader(*TRAIN), loader(*VAL) if validates else None)
    assert fitter.global_step == 0
    assert not hooks_on(model)


def test_forward_fixes_a_step_that_prepares_its_input():
    ood = OODCallback(CHECKED, forward=lambda module, batch: module(batch[0] / 5))
    fitter, model = fit(ood, model=Normalising())
    fitter.validate(model, loader(*TEST))
    assert_scores_match(
        ood.scores["id"], model, TEST[0] / 5, by_hand(model, train=(TRAIN[0] / 5, TRAIN[1]))
    )


@pytest.mark.parametrize("calls", [0, 2])
def test_steps_that_run_the_model_other_than_once(calls):
    class Augmenting(Model):
        def test_step(self, batch):
            return [self(batch[0] + shift) for shift in range(calls)] and None

    ood = OODCallback(CHECKED)
    fitter, model = fit(ood, model=Augmenting())
    fitter.test(model, loader(*TEST))
    assert_scores_match(ood.scores["id"], model, TEST[0])
