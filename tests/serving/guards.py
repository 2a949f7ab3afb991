"""Guards on three kinds of network, each with a function that makes its inputs."""

import torch
from torch import nn

from lightning_ood import GuardedModel


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(50, 16)
        layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)
        self.fc = nn.Linear(16, 3)

    def forward(self, ids, padding_mask):
        tokens = self.encoder(self.embedding(ids), src_key_padding_mask=padding_mask)
        real = ~padding_mask[..., None]
        return self.fc((tokens * real).sum(1) / real.sum(1))


def convolutional():
    def block(inputs, outputs):
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3), nn.BatchNorm2d(outputs), nn.ReLU())

    network = nn.Sequential(
        block(3, 8), block(8, 16), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 3)
    )
    network(images(64)[0])  # BatchNorm learns its statistics.
    return network


def mlp():
    return nn.Sequential(
        nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 3)
    )


def images(rows):
    return (torch.randn(rows, 3, 12, 12) + torch.randn(rows, 3, 1, 1),)


def table(rows):
    return (torch.randn(rows, 8),)


def sentences(rows, length=9):
    padding = torch.arange(length) >= torch.randint(3, length + 1, (rows, 1))
    return torch.randint(1, 50, (rows, length)).masked_fill(padding, 0), padding


KINDS = {"cnn": (convolutional, images), "mlp": (mlp, table), "transformer": (Encoder, sentences)}


def batches(inputs, count=4):
    def batch():
        given, labels = inputs(100), torch.randint(3, (100,))
        if len(given) == 1:
            return given[0], labels
        return {"ids": given[0], "padding_mask": given[1], "labels": labels}

    return [batch() for _ in range(count)]


def guard_of(kind, seed=0, **options):
    torch.manual_seed(seed)
    network, inputs = KINDS[kind]
    return GuardedModel.fit(network(), batches(inputs), batches(inputs), **options), inputs


def assert_same_verdicts(found, expected):
    """Rounding may move a row past a calibration row or two."""
    output, p_value, is_ood = map(torch.as_tensor, found)
    torch.testing.assert_close(output, expected.output, atol=1e-4, rtol=1e-4, equal_nan=True)
    torch.testing.assert_close(p_value, expected.p_value, atol=0.011, rtol=0)
    assert (is_ood == expected.is_ood)[(expected.p_value - 0.05).abs() > 0.011].all()
