"""Small grey images and a network for them. torchvision downloads the images into `data`.

On a machine without internet, `--data FOLDER` reads arrays of bytes from these files instead:

- `mnist.npz`: `train_images`, `train_labels`, `test_images` and `test_labels`.
- `fashion_mnist_train.npz` and, for testing, `fashion_mnist_sample.npz`: `images` and `labels`.
- `cifar100_sample.npz`: `train_images`, with the colours last.
"""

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


def fashion_mnist(folder, split="test"):
    if folder is None:
        return _download("FashionMNIST", split == "train")
    arrays = np.load(folder / f"fashion_mnist_{'train' if split == 'train' else 'sample'}.npz")
    return _dataset(arrays["images"], arrays["labels"])


def grey_cifar100(folder):
    """Training images without labels, cropped to the size of the others."""
    if folder is None:
        from torchvision.datasets import CIFAR100

        images = CIFAR100("data", download=True).data
    else:
        images = np.load(folder / "cifar100_sample.npz")["train_images"]
    return torch.as_tensor(images)[:, None, 2:30, 2:30].float().mean(-1) / 255


def small_network():
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, 2, 1), nn.BatchNorm2d(32), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)),
    )
