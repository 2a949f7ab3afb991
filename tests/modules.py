"""LightningModules without a `forward`, and a run of the callback with no argument but OOD data."""

import lightning as L
import torch
from torch import nn

from lightning_ood import OODCallback
from tests.support import hooks_on, trainer


class Stepping(L.LightningModule):
    """Each of its steps is `loss(self, batch)` over the given layers."""

    def __init__(self, loss, **layers):
        super().__init__()
        self.loss, self.steps = loss, 0
        for name, layer in layers.items():
            self.add_module(name, layer)

    def training_step(self, batch):
        self.steps += 1
        return self.loss(self, batch)

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch), batch_size=1)

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 16), nn.ReLU(), nn.Linear(16, outputs))


def train_and_test(model, train, val, test, far, **options):
    """Returns the callback, and what it logged in the test."""
    fitter = trainer(ood := OODCallback(ood_data={"far": far}), **options)
    fitter.fit(model, train, val)
    (logged,) = fitter.test(model, test, verbose=False)
    assert not hooks_on(model)
    assert "forward" not in vars(model)
    return ood, {key.removeprefix("ood_test/"): value for key, value in logged.items()}
