"""An ordinary LightningModule for the examples. It knows nothing of OOD detection."""

import lightning as L
import torch
from torch.nn.functional import cross_entropy


class Classifier(L.LightningModule):
    def __init__(self, network, learning_rate=3e-3):
        super().__init__()
        self.network = network
        self.learning_rate = learning_rate

    def forward(self, x):
        return self.network(x)

    def training_step(self, batch):
        x, y = batch
        return cross_entropy(self(x), y)

    def validation_step(self, batch):
        x, y = batch
        self.log("accuracy", (self(x).argmax(1) == y).float().mean(), sync_dist=True)

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.learning_rate)
