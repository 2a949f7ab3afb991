"""Features to time."""

import torch

from tests.benchmarks.quality.feature_scenarios import image_encoder, load_fashion


def features(rows, width, classes, device):
    """Like a ReLU network's: class clusters with a falling spectrum, and a head that reads them."""
    generator = torch.Generator().manual_seed(0)
    centres = torch.randn(classes, width, generator=generator)
    mixing = torch.randn(32, width, generator=generator) / 8
    y = torch.arange(rows) % classes
    z = torch.randn(rows, width).mul_(0.6).add_(centres[y])
    z.addmm_(torch.randn(rows, 32), mixing).relu_()
    head = 12 * centres / width, 0.1 * torch.randn(classes, generator=generator)
    return z.to(device), y.to(device), tuple(part.to(device) for part in head)


def queries(rows, width, classes, device):
    """From ID all the way to noise."""
    z = features(rows, width, classes, device)[0]
    return torch.lerp(z, torch.rand_like(z), torch.rand_like(z[:, :1]))


def real_features(device):
    """ResNet-18's, of Fashion-MNIST: a bank, and other images of which half are upside down."""
    images = torch.tensor(load_fashion()[0])[:, None] / 255
    others = images[50_000:54_096]
    others[1::2] = others[1::2].flip(2)
    encode = image_encoder("timm/resnet18.a1_in1k", 64)
    return [
        torch.cat([encode(batch) for batch in part.split(256)]).to(device)
        for part in (images[:50_000], others)
    ]
