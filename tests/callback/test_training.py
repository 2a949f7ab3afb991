"""Training never notices the callback."""

import pickle
import random
import signal
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import StochasticWeightAveraging
from torch import nn

from lightning_ood import OODCallback
from tests.callback.checkpointing import earliest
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


def moving_average():
    pytest.importorskip("lightning", "2.6", reason="`EMAWeightAveraging` needs Lightning 2.6")
    return L.pytorch.callbacks.EMAWeightAveraging(decay=0.8)


@pytest.mark.parametrize("averaging", [moving_average, lambda: StochasticWeightAveraging(0.05, 2)])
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
    with pytest.raises(OSError, match="disk gone") as failure:
        fitter.fit(model, loader(*TRAIN, shuffle=True), loader(*VAL))
    torch.testing.assert_close(model.state_dict(), last.state_dict(), rtol=0, atol=0)
    (saved,) = Path().rglob("trained.ckpt")
    assert saved.name in failure.value.__notes__[-1]
    torch.testing.assert_close(torch.load(saved)["state_dict"], last.state_dict(), rtol=0, atol=0)
    trainer(ood := OODCallback(CHECKED)).fit(model, Data(), ckpt_path=saved)
    assert_scores_match(ood.scores["id"], last, VAL[0])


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
