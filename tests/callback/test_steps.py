"""Following the user's own steps."""

import pytest
import torch

from lightning_ood import OODCallback
from tests.support import (
    TEST,
    TRAIN,
    Model,
    fit,
    loader,
)


@pytest.mark.parametrize("inner", [False, True])
def test_one_forward_pass_a_batch_however_many_detectors(inner):
    class Counting(Model):
        def test_step(self, batch):
            (self.net if inner else self)(batch[0])

    model, rows = Counting(), []
    model.net[0].register_forward_hook(
        lambda module, x, _: rows.append(0 if module.training else len(x[0]))
    )
    fitter, _ = fit(OODCallback(["msp", "knn", "vim", "react"]), model=model, limit_val_batches=0)
    assert len(TRAIN[0]) <= sum(rows) <= len(TRAIN[0]) + 5 * 32
    rows.clear()
    fitter.test(model, loader(*TEST))
    assert rows == [32, 32, 13]


def test_a_step_that_takes_its_labels_out_of_the_batch():
    class Popping(Model):
        def test_step(self, batch):
            batch.pop().zero_()
            self(batch[0])

    ood = OODCallback(ood_label=-1)
    fitter, model = fit(ood, model=Popping())
    fitter.test(model, loader(TEST[0], TEST[1].index_fill(0, torch.tensor([4]), -1)))
    assert len(ood.scores["unknown"]["knn"]) == 1
