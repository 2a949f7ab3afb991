"""Tables in their own units, and what sensors and pipelines do to them."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.datasets import load_diabetes
from torch import Tensor

from tests.benchmarks.quality.scenario import Data, deal, shuffled


def concrete_grades(folder: Path) -> Data:
    """Four grades of strength. Mixes with over 180 kg of slag a cubic metre are held out."""
    rows = read_csv(folder / "uci_concrete.csv").unique(dim=0)
    x, strength = rows[:, :-1], rows[:, -1].contiguous()
    grades = torch.bucketize(strength, torch.tensor([20, 35, 50]))
    return _without(x[:, 1] > 180, x, grades, folder)


def diabetes_progression(folder: Path) -> Data:
    """Patients with a body mass index over 31 are held out."""
    x, y = (torch.tensor(part).float() for part in load_diabetes(return_X_y=True, scaled=False))
    return _without(x[:, 2] > 31, x, ((y - y.mean()) / y.std())[:, None], folder)


def add_faults(data: Data, folder: Path) -> Data:
    """Adds the far, shifted and broken sets of a table."""
    train, test = data.inputs["train"], shuffled(data.inputs["test"])[:500]
    wines = shuffled(read_csv(folder / "uci_wine_quality_red.csv"))[:500, : train.shape[1]]
    low, high = train.quantile(torch.tensor([0.01, 0.99]), dim=0)
    data.add(
        "far",
        other_table=on_scale_of(train, wines),
        uniform=low + (high - low) * torch.rand(500, train.shape[1]),
    )
    faulty, step = one_column(test), 1.5 * train.std(0)
    data.add(
        "shift",
        gain=test.where(~faulty, 1.5 * test),
        missing_as_zero=test.where(~faulty, 0),
        quantised=(test / step).round() * step,
        swapped=_neighbours_swapped(test),
    )
    data.add(
        "broken",
        sentinel=test.where(~faulty, -999),
        zeros=torch.zeros_like(test),
        off_by_one=test.roll(1, dims=1),
        standardised_twice=(test - train.mean(0)) / train.std(0),
    )
    return data


def read_csv(path: Path) -> Tensor:
    return torch.from_numpy(np.loadtxt(path, "float32", delimiter=",", skiprows=1))


def on_scale_of(model: Tensor, x: Tensor) -> Tensor:
    """With the mean and deviation of each of `model`'s columns, so that units give nothing away."""
    model, rows = model.flatten(0, -2), x.flatten(0, -2)
    return (x - rows.mean(0)) / rows.std(0) * model.std(0) + model.mean(0)


def one_column(x: Tensor) -> Tensor:
    """A mask `[rows, columns]` that picks a random column of each row."""
    return F.one_hot(torch.randint(x.shape[-1], (len(x),)), x.shape[-1]).bool()


def _without(near: Tensor, x: Tensor, y: Tensor, folder: Path) -> Data:
    data = Data.split(x, y, deal(~near, held_out=int((~near).sum()) // 5))
    data.add("near", range=x[near])
    return add_faults(data, folder)


def _neighbours_swapped(x: Tensor) -> Tensor:
    left = one_column(x)
    right = left.roll(1, dims=1)
    return x.roll(-1, dims=1).where(left, x.roll(1, dims=1).where(right, x))
