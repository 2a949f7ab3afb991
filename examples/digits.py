"""scikit-learn's handwritten digits, with 0 to 5 as the known classes. Nothing is downloaded."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split


def load():
    """Train, validation and test loaders of the digits 0 to 5, and a loader of 6 to 9."""
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
    labels = torch.tensor(digits.target)
    known = TensorDataset(images[labels < 6], labels[labels < 6])
    train, val, test = random_split(known, [0.5, 0.25, 0.25], torch.Generator().manual_seed(0))
    unseen = TensorDataset(images[labels >= 6], labels[labels >= 6])
    return DataLoader(train, 32, shuffle=True), *(DataLoader(d, 64) for d in (val, test, unseen))


def network():
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(16 * 64, 64), nn.ReLU(), nn.Linear(64, 6)),
    )
