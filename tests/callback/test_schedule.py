"""Scores during training."""

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from lightning_ood import NotFittedError, OODCallback
from tests.support import (
    CHECKED,
    FAR,
    VAL,
    Model,
    by_hand,
    fit,
    loader,
)


def test_batch_scores_in_every_step():
    class Reading(Model):
        def validation_step(self, batch):
            self(batch[0])
            seen.append(ood.batch_scores()["knn"])

    seen, ood = [], OODCallback(CHECKED, every_n_epochs=1)
    _, model = fit(ood, model=Reading())
    torch.testing.assert_close(
        torch.cat(seen[-4:]), by_hand(model).score(model.features(VAL[0]))["knn"], atol=1e-4, rtol=0
    )
    ood = OODCallback()
    with pytest.raises(NotFittedError, match="every_n_epochs=1"):
        fit(ood, model=Reading())


def test_every_n_epochs_serves_checkpointing_and_early_stopping():
    class Epochs(L.Callback):
        def on_validation_batch_end(self, trainer, *_):
            if ood.is_scoring and not trainer.sanity_checking:
                scored.add(trainer.current_epoch)

    key, scored = "ood_val/far/combined/auroc", set()
    ood = OODCallback(ood_data={"far": FAR}, every_n_epochs=2)
    fit(ood, Epochs(), max_epochs=5)
    assert scored == {1, 3}
    best, stopping = (
        ModelCheckpoint(monitor=key, mode="max"),
        EarlyStopping(key, 1, patience=3, mode="max"),
    )
    fitter, model = fit(ood, best, stopping, max_epochs=50)
    assert fitter.current_epoch == 4
    (logged,) = fitter.validate(model, loader(*VAL), ckpt_path="best")
    assert logged[key] == pytest.approx(best.best_model_score.item())
