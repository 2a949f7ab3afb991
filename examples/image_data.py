"""MNIST and Fashion-MNIST, from `.npz` files in a folder or through torchvision, and a network."""

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset


def _dataset(images, labels):
    return TensorDataset(torch.as_tensor(images)[:, None] / 255, torch.as_tensor(labels))


def _download(name, train):
    from torchvision import datasets

    dataset = getattr(datasets, name)("data", train=train, download=True)
    return _dataset(dataset.data, dataset.targets)


def mnist(folder, split):
    if folder is None:
        return _download("MNIST", split == "train")
    arrays = np.load(folder / "mnist.npz")
    return _dataset(arrays[f"{split}_images"], arrays[f"{split}_labels"])


def fashion_mnist(folder):
    if folder is None:
        return _download("FashionMNIST", train=False)
    arrays = np.load(folder / "fashion_mnist_sample.npz")
    return _dataset(arrays["images"], arrays["labels"])


def small_network():
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, 2, 1), nn.BatchNorm2d(32), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)),
    )
