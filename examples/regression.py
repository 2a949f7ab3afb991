"""Predict a power plant's output, with the hottest days as OOD. Data: Tufekci and Kaya, UCI.

Without `--data` it uses scikit-learn's diabetes data, with the highest body mass as OOD.
"""

import argparse
from pathlib import Path

import lightning as L
import numpy as np
import torch
from sklearn.datasets import load_diabetes
from torch import nn
from torch.nn.functional import gaussian_nll_loss, mse_loss, softplus
from torch.utils.data import DataLoader, TensorDataset, random_split

from lightning_ood import OODCallback


class Regressor(L.LightningModule):
    """Returns a point prediction or, `with_variance`, (mean, variance)."""

    def __init__(self, inputs, with_variance):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU())
        self.mean = nn.Linear(64, 1)
        self.variance = nn.Linear(64, 1) if with_variance else None

    def forward(self, x):
        features = self.body(x)
        if self.variance is None:
            return self.mean(features)
        return self.mean(features), softplus(self.variance(features)) + 1e-4

    def training_step(self, batch):
        x, y = batch
        if self.variance is None:
            return mse_loss(self(x), y)
        mean, variance = self(x)
        return gaussian_nll_loss(mean, y, variance)

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch))

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 3e-3)


def split(table, column):
    """Train, validation and test rows, and the fifth that is highest in `column`. Target last."""
    table = torch.as_tensor(table, dtype=torch.float32)
    high = table[:, column] > table[:, column].quantile(0.8)
    table = (table - table[~high].mean(0)) / table[~high].std(0)
    inside, outside = (TensorDataset(table[rows, :-1], table[rows, -1:]) for rows in (~high, high))
    return *random_split(inside, [0.6, 0.2, 0.2]), outside


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the folder of uci_power_plant.csv")
    folder = parser.parse_args().data

    L.seed_everything(0)
    if folder:
        table, column = np.loadtxt(folder / "uci_power_plant.csv", delimiter=",", skiprows=1), 0
    else:
        table, column = np.column_stack(load_diabetes(return_X_y=True)), 2
    train, val, test, held_out = split(table, column)

    for with_variance in (False, True):
        model = Regressor(table.shape[1] - 1, with_variance)
        ood = OODCallback(ood_data={"held out": held_out})
        trainer = L.Trainer(max_epochs=10, devices=1, callbacks=[ood])
        trainer.fit(model, DataLoader(train, 64, shuffle=True), DataLoader(val, 256))
        trainer.test(model, DataLoader(test, 256))
