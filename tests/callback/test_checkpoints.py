"""A fit belongs to one set of weights, and is found again by them."""

import pickle
import shutil
from copy import deepcopy
from pathlib import Path

import pytest
import torch

from lightning_ood import DetectorSuite, NotFittedError, OODCallback
from tests.callback.checkpointing import earliest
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
    loader,
    trainer,
)


@pytest.mark.parametrize("weights_only", [False, True])
@pytest.mark.parametrize("dirpath", [None, "elsewhere"])
def test_best_checkpoint_in_a_job_without_training_data(weights_only, dirpath):
    best = earliest(dirpath="run", save_weights_only=weights_only)
    _, last = fit(OODCallback(CHECKED, dirpath=dirpath), best, max_epochs=3)
    path = Path(shutil.move("run", "moved [1]"), Path(best.best_model_path).name)
    assert len(pickle.dumps(torch.load(path, weights_only=True).get("lightning_ood"))) < 500
    ood, model = OODCallback(), Model()
    (logged,) = trainer(ood).test(model, loader(*TEST), ckpt_path=path)
    assert not model.net[0].weight.equal(last.net[0].weight)
    assert_scores_match(ood.scores["id"], model, TEST[0])
    assert "ood_test/id/flagged" in logged


def test_the_same_trainer_follows_the_weights():
    ood, kept = OODCallback(CHECKED), earliest(save_top_k=2)
    fitter, model = fit(ood, kept, max_epochs=3)
    fitter.save_checkpoint("final/model.ckpt")
    for path in (None, "best", kept.kth_best_model_path):
        fitter.test(model, loader(*TEST), ckpt_path=path)
        assert_scores_match(ood.scores["id"], model, TEST[0])
    trainer(later := OODCallback(), default_root_dir="other").test(
        model, loader(*TEST), ckpt_path="final/model.ckpt"
    )
    assert_scores_match(later.scores["id"], model, TEST[0])


def test_other_weights_or_options_are_refused():
    _, model = fit(OODCallback(CHECKED))
    for options in ({"detectors": ["msp"]}, {"layer": "net.0"}):
        with pytest.raises(NotFittedError, match="same options"):
            trainer(OODCallback(**options)).test(model, loader(*TEST))
    model.net[1].running_mean += 1e-3
    with pytest.raises(NotFittedError, match=r"reference_data=.*ckpt_path=.*suite="):
        trainer(OODCallback()).test(model, loader(*TEST))
    with pytest.raises(ValueError, match=r"other weights.*running_mean"):
        trainer(OODCallback(suite="checkpoints/ood.safetensors")).test(model, loader(*TEST))


def test_given_data_outranks_a_saved_fit_and_never_overwrites_it():
    _, model = fit(OODCallback(CHECKED))
    before = Path("checkpoints/ood.safetensors").read_bytes()
    ood = OODCallback(CHECKED, reference_data=loader(*VAL))
    trainer(ood).test(model, loader(*TEST))
    assert_scores_match(ood.scores["id"], model, TEST[0], by_hand(model, train=VAL, val=TRAIN))
    assert Path("checkpoints/ood.safetensors").read_bytes() == before
    trainer(ood := OODCallback()).test(model, loader(*TEST))
    assert_scores_match(ood.scores["id"], model, TEST[0])


def test_training_again_keeps_the_fit_of_the_earlier_checkpoint():
    first, _ = fit(OODCallback(CHECKED), max_epochs=1)
    fit(OODCallback(CHECKED), max_epochs=2)
    ood, model = OODCallback(), Model()
    trainer(ood).test(model, loader(*TEST), ckpt_path=first.checkpoint_callback.best_model_path)
    assert_scores_match(ood.scores["id"], model, TEST[0])


@pytest.mark.parametrize("precision", ["bf16-true", "16-true", "64-true"])
def test_a_cast_is_not_other_weights(precision):
    _, model = fit(OODCallback(CHECKED))
    original = deepcopy(model)
    trainer(ood := OODCallback(), precision=precision).test(model, loader(*TEST))
    assert_scores_match(
        ood.scores["id"], original, TEST[0], names=["knn", "energy"], tolerance=0.03
    )


def test_a_suite_fitted_by_hand():
    _, model = fit()
    ood = OODCallback(suite=by_hand(model))
    fitter = trainer(ood)
    fitter.test(model, loader(*TEST))
    assert_scores_match(ood.scores["id"], model, TEST[0])
    model.net[0].bias.data += 1
    with pytest.raises(ValueError, match="other weights"):
        fitter.test(model, loader(*TEST))
    with pytest.raises(ValueError, match="other weights"):
        trainer(OODCallback(suite=by_hand(model))).test(Model(), loader(*TEST))
    with pytest.raises(NotFittedError):
        OODCallback(suite=DetectorSuite())


def test_remote_checkpoint_folder():
    best = earliest(dirpath="memory://bucket/run")
    fit(OODCallback(CHECKED), best, max_epochs=2)
    ood, model = OODCallback(), Model()
    trainer(ood).test(model, loader(*TEST), ckpt_path=best.best_model_path)
    assert_scores_match(ood.scores["id"], model, TEST[0])


@pytest.mark.parametrize("max_epochs", [2, 3])
def test_resuming_even_at_the_last_epoch(max_epochs):
    fitter, _ = fit()
    ood, model = OODCallback(CHECKED), Model()
    trainer(ood, max_epochs=max_epochs).fit(
        model, loader(*TRAIN), loader(*VAL), ckpt_path=fitter.checkpoint_callback.best_model_path
    )
    assert_scores_match(ood.suite.score(model.features(FAR)), model, FAR)
    assert len(ood.suite.calibration["knn"]) == 101


def test_a_best_checkpoint_from_before_a_resume():
    first = earliest(dirpath="run", save_last=True)
    fitter, _ = fit(first)
    fitter.save_checkpoint("resume.ckpt")
    resumed = trainer(OODCallback(CHECKED), earliest(dirpath="run"), max_epochs=3)
    resumed.fit(Model(), loader(*TRAIN), loader(*VAL), ckpt_path="resume.ckpt")
    ood, model = OODCallback(), Model()
    trainer(ood).test(model, loader(*TEST), ckpt_path=first.best_model_path)
    assert_scores_match(ood.scores["id"], model, TEST[0])
