"""A fit belongs to one set of weights, and training never notices the callback."""

import pickle
import random
import shutil
import signal
from copy import deepcopy
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import (
    EMAWeightAveraging,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn

from lightning_ood import DetectorSuite, NotFittedError, OODCallback
from tests.support import (
    CHECKED,
    FAR,
    TEST,
    TRAIN,
    VAL,
    Data,
    Model,
    assert_scores_match,
    by_hand,
    fit,
    hooks_on,
    loader,
    trainer,
)


def earliest(**options):
    """Keeps the first epoch as the best, so that it differs from the last."""
    return ModelCheckpoint(monitor="epoch", mode="min", **options)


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
    assert_scores_match(ood.scores["id"], model, TEST[0], by_hand(model, train=VAL))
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


@pytest.mark.parametrize(
    "averaging", [lambda: EMAWeightAveraging(decay=0.8), lambda: StochasticWeightAveraging(0.05, 2)]
)
@pytest.mark.parametrize("order", [1, -1])
def test_averaged_weights_in_either_order(averaging, order):
    class Check(Model):
        def validation_step(self, batch):
            self(batch[0])
            if not self.trainer.sanity_checking:
                assert_scores_match(ood.batch_scores(), self, batch[0])

    ood = OODCallback(CHECKED, every_n_epochs=1)
    _, model = fit(*[ood, averaging()][::order], model=Check(), max_epochs=4)
    assert_scores_match(ood.suite.score(model.features(FAR)), model, FAR)


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
@pytest.mark.parametrize("lazy", [False, True])
def test_training_is_bit_identical_and_the_model_is_left_as_found(options, lazy):
    class Noisy(Model):
        def forward(self, x):
            return self.net(x.mul_(0.5))

        def on_after_batch_transfer(self, batch, _):
            noise = (
                random.random() + np.random.rand() + torch.randn(()) if self.trainer.training else 0
            )
            return [batch[0] + noise, *batch[1:]]

    def train(*callbacks):
        L.seed_everything(0)
        first = nn.LazyLinear(16) if lazy else nn.Linear(8, 16)
        model = Noisy(
            nn.Sequential(first, nn.BatchNorm1d(16).eval(), nn.Dropout(), nn.Linear(16, 3))
        )
        batches = loader(
            *TRAIN, shuffle=True, generator=torch.Generator().manual_seed(0), **options
        )
        trainer(*callbacks, earliest(), max_epochs=3, num_sanity_val_steps=0).fit(
            model, batches, loader(*VAL)
        )
        return model, (torch.rand(1).item(), random.random(), np.random.rand())

    ood = OODCallback(CHECKED, ood_data={"far": loader(FAR)}, every_n_epochs=1)
    (plain, plain_draws), (watched, draws) = train(), train(ood)
    torch.testing.assert_close(watched.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert draws == plain_draws
    assert [m.training for m in watched.modules()] == [m.training for m in plain.modules()]
    assert not hooks_on(pickle.loads(pickle.dumps(watched.net)))
    clean = by_hand(watched, train=(TRAIN[0] / 2, TRAIN[1]))
    assert_scores_match(ood.scores["far"], watched, FAR / 2, clean)


def test_the_datamodules_transfer_hook_applies():
    class Halving(Data):
        def on_before_batch_transfer(self, batch, _):
            return [batch[0] / 2, batch[1]]

    ood, model = OODCallback(CHECKED), Model()
    trainer(ood).fit(model, Halving())
    assert_scores_match(
        ood.scores["id"], model, VAL[0] / 2, by_hand(model, train=(TRAIN[0] / 2, TRAIN[1]))
    )


class NoForward(Model):
    forward = L.LightningModule.forward

    def loss(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])


class Normalising(Model):
    def loss(self, batch):
        return super().loss((batch[0].div_(5), batch[1]))


class Bypassing(Model):
    def forward(self, x):
        return self.net(x / 5)

    loss = NoForward.loss


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (NoForward, {}, "no `forward`"),
        (Normalising, {}, "other inputs"),
        (Bypassing, {}, "other inputs"),
        (Model, {"layer": "net.22"}, "Did you mean 'net.2'"),
        (Model, {"head": "net.2"}, "ReLU"),
        (Model, {"detectors": ["mutual_information"]}, "needs members"),
        (Model, {"get_labels": lambda batch: batch[0]}, "task="),
        (Model, {"feature_importance": [1.0]}, "16 features"),
        (Model, {"ood_data": {"far": "missing"}}, "method of that name"),
        (Model, {"ood_data": {"far": iter([FAR])}}, "only once"),
        (Model, {"ood_data": {"far": FAR[:, :3]}}, "running the model on 'far'"),
    ],
)
def test_mistakes_surface_before_the_first_step(model, options, message):
    model, fitter = model(), trainer(OODCallback(**options))
    with pytest.raises((ValueError, RuntimeError), match=message):
        fitter.fit(model, loader(*TRAIN), loader(*VAL))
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


@pytest.mark.parametrize("checkpointing", [True, False])
def test_a_failure_at_the_end_leaves_the_weights_whole(checkpointing):
    def forward(module, batch):
        if fitter.current_epoch == 2 and (
            not checkpointing or not module.net[0].weight.equal(last.net[0].weight)
        ):
            raise OSError("disk gone")
        return module(batch[0])

    _, last = fit(enable_checkpointing=False)
    model, callbacks = Model(), [earliest()] if checkpointing else []
    fitter = trainer(OODCallback(forward=forward), *callbacks, enable_checkpointing=checkpointing)
    with pytest.raises(OSError, match="disk gone"):
        fitter.fit(model, loader(*TRAIN, shuffle=True), loader(*VAL))
    torch.testing.assert_close(model.state_dict(), last.state_dict(), rtol=0, atol=0)
    (saved,) = Path().rglob("*.ckpt")
    assert torch.load(saved)["global_step"] == (7 if checkpointing else 14)


@pytest.mark.parametrize("in_reference_pass", [False, True])
def test_ctrl_c_leaves_no_fit_and_no_hook(in_reference_pass):
    class Interrupted(Model):
        def forward(self, x):
            if self.current_epoch == 1 + in_reference_pass:
                raise KeyboardInterrupt
            return super().forward(x)

    ood, model, handler = OODCallback(CHECKED), Interrupted(), signal.getsignal(signal.SIGINT)
    with pytest.raises(SystemExit):
        fit(ood, model=model)
    signal.signal(signal.SIGINT, handler)  # Lightning leaves it ignored.
    assert not hooks_on(model)
    assert not list(Path().rglob("*.safetensors"))
    trainer(ood).test(model, datamodule=Data())
    assert_scores_match(ood.scores["id"], model, TEST[0])


def test_a_best_checkpoint_from_before_a_resume():
    first = earliest(dirpath="run", save_last=True)
    fitter, _ = fit(first)
    fitter.save_checkpoint("resume.ckpt")
    resumed = trainer(OODCallback(CHECKED), earliest(dirpath="run"), max_epochs=3)
    resumed.fit(Model(), loader(*TRAIN), loader(*VAL), ckpt_path="resume.ckpt")
    ood, model = OODCallback(), Model()
    trainer(ood).test(model, loader(*TEST), ckpt_path=first.best_model_path)
    assert_scores_match(ood.scores["id"], model, TEST[0])


def test_sharded_strategies_are_refused_by_name():
    class Sharded(Model):
        def configure_model(self):
            pass

    with pytest.raises(ValueError, match="ModelParallelStrategy"):
        OODCallback().setup(trainer(strategy=ModelParallelStrategy()), Sharded(), "fit")
