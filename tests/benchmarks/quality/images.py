"""Images in [0, 1], and what cameras and pipelines do to them."""

import math
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tests.benchmarks.quality.scenario import Data, known_classes

FILES = {
    "mnist": "mnist.npz",
    "fashion": "fashion_mnist_train.npz",
    "cifar10": "cifar10_sample.npz",
    "cifar100": "cifar100_sample.npz",
    "textures": "textures32.npz",
}


def images(folder: Path, name: str, known, far: list[str], held_out: int, most: int) -> Data:
    pixels, labels = (_read(folder, name, key) for key in ("images", "labels"))
    data = known_classes(pixels, labels, torch.as_tensor(known), held_out, most).map(_as_float)
    test = data.inputs["test"]
    for other in far:
        data.add("far", **{other: _like(test, _as_float(_read(folder, other, "images")[:250]))})
    for corrupt in (pixelated, brightened, impulses, occluded, rotated, motion_blurred):
        data.add("shift", **{corrupt.__name__: corrupt(test[:120])})
    for corrupt in (wrong_stride, standardised_twice, truncated, stripes):
        data.add("broken", **{corrupt.__name__: corrupt(test[:40])})
    return data


def pixelated(x: Tensor) -> Tensor:
    return F.interpolate(F.avg_pool2d(x, 2), scale_factor=2)


def brightened(x: Tensor) -> Tensor:
    return (x + 0.2).clamp(0, 1)


def impulses(x: Tensor) -> Tensor:
    return x.where(torch.rand_like(x) > 0.02, torch.randint_like(x, 2))


def occluded(x: Tensor, side: int = 10) -> Tensor:
    x = x.clone()
    corners = torch.randint(x.shape[-1] - side, (len(x), 2))
    for image, (top, left) in zip(x, corners, strict=True):
        image[:, top : top + side, left : left + side] = 0
    return x


def rotated(x: Tensor, degrees: float = 30) -> Tensor:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    rotation = torch.tensor([[cos, -sin, 0], [sin, cos, 0]]).expand(len(x), 2, 3)
    grid = F.affine_grid(rotation, x.shape, align_corners=False)
    return F.grid_sample(x, grid, padding_mode="border", align_corners=False)


def motion_blurred(x: Tensor) -> Tensor:
    return F.avg_pool2d(x, (1, 5), 1, (0, 2), count_include_pad=False)


def wrong_stride(x: Tensor) -> Tensor:
    """A buffer whose rows are padded by five pixels, read as if they were not."""
    return F.pad(x, (0, 5)).flatten(2)[..., : x.shape[2:].numel()].reshape(x.shape)


def standardised_twice(x: Tensor) -> Tensor:
    """The caller does what the network does itself."""
    return (x - x.mean()) / x.std()


def truncated(x: Tensor, rows: int = 6) -> Tensor:
    """A decoder fills in grey where a file ends early."""
    return F.pad(x[:, :, :rows], (0, 0, 0, x.shape[2] - rows), value=0.5)


def stripes(x: Tensor) -> Tensor:
    """A sensor that repeats one line."""
    return x[:, :, [x.shape[2] // 2] * x.shape[2]]


def _read(folder: Path, name: str, key: str) -> Tensor:
    """With the file's own training and test parts joined."""
    arrays = np.load(folder / FILES[name])
    return torch.cat([torch.from_numpy(arrays[part]) for part in arrays if part.endswith(key)])


def _as_float(pixels: Tensor) -> Tensor:
    return (pixels[:, None] if pixels.ndim == 3 else pixels.movedim(3, 1).contiguous()) / 255


def _like(model: Tensor, x: Tensor) -> Tensor:
    """With the size and channels of `model`."""
    if x.shape[1] != model.shape[1]:
        x = x.mean(1, keepdim=True).repeat(1, model.shape[1], 1, 1)
    return F.interpolate(x, model.shape[2:], mode="bilinear")
