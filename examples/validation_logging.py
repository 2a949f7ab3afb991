"""Log OOD Metrics from your own `validation_step`, exactly, on any number of devices."""

import argparse

import digits
import lightning as L
import torch
from classifier import Classifier
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MetricCollection

from lightning_ood import AURC, OODAUROC, FPRAtTPR, OODAveragePrecision


class Monitored(Classifier):
    def __init__(self, network):
        super().__init__(network)
        self.ranking = MetricCollection(
            {"auroc": OODAUROC(), "average_precision": OODAveragePrecision(), "fpr95": FPRAtTPR()}
        )
        self.aurc = AURC()

    def validation_step(self, batch):
        x, y, ids = batch
        logits = self(x)
        energy = -logits.logsumexp(1)
        # With ids, the rows that a distributed sampler repeats count once.
        self.ranking.update(energy, is_ood=y >= 6, ids=ids)
        self.aurc.update(energy, loss=logits.argmax(1) != y, ids=ids)
        self.log_dict({**self.ranking, "aurc": self.aurc})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=1)
    devices = parser.parse_args().devices

    L.seed_everything(0)
    train, val, _, unseen = digits.load()
    x, y = map(torch.cat, zip(*val, *unseen, strict=True))
    mixed = DataLoader(TensorDataset(x, y, torch.arange(len(y))), 64)

    model = Monitored(digits.network())
    accelerator = "gpu" if torch.cuda.device_count() >= devices else "cpu"
    trainer = L.Trainer(
        max_epochs=10, accelerator=accelerator, devices=devices, num_sanity_val_steps=0
    )
    trainer.fit(model, train, mixed)
    trainer.validate(model, mixed)
