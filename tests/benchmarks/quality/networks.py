"""The architectures. Each names its `head`, and the `stages` that a person would pick for peers."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence


class Stack(nn.Module):
    """Layers in a row: a stem, the stages, a neck and the head."""

    def __init__(self, stem: list, stages: list, neck: list, head: nn.Linear) -> None:
        super().__init__()
        self.stem = nn.Sequential(*stem)
        self.stages = nn.Sequential(*stages)
        self.neck = nn.Sequential(*neck)
        self.head = head

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.neck(self.stages(self.stem(x))))


class Standardise(nn.Module):
    """By the statistics of `train` over `dims`."""

    def __init__(self, train: Tensor, dims: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("mean", train.mean(dims, keepdim=True))
        self.register_buffer("deviation", train.std(dims, keepdim=True))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.deviation


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class Transpose(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.mT


class ClassToken(nn.Module):
    """Puts a learned token first, and adds positions."""

    def __init__(self, patches: int, width: int) -> None:
        super().__init__()
        self.token = nn.Parameter(torch.zeros(1, 1, width))
        self.positions = nn.Parameter(0.1 * torch.randn(patches + 1, width))

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.token.expand(len(x), -1, -1), x], dim=1) + self.positions


class Step(nn.Module):
    """One step of `[rows, steps, width]`."""

    def __init__(self, index: int) -> None:
        super().__init__()
        self.index = index

    def forward(self, x: Tensor) -> Tensor:
        return x[:, self.index]


def vgg(train: Tensor, outputs: int) -> Stack:
    def convolution(before, after):
        return [nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU()]

    stages = [
        nn.Sequential(*convolution(before, after), *convolution(after, after), nn.MaxPool2d(2))
        for before, after in pairwise([3, 16, 32, 64])
    ]
    neck = [nn.Flatten(), nn.Dropout(0.3), nn.Linear(64 * 4 * 4, 192), nn.ReLU(), nn.Dropout(0.3)]
    return Stack([Standardise(train, (0, 2, 3))], stages, neck, nn.Linear(192, outputs))


def mobilenet(train: Tensor, outputs: int) -> Stack:
    def convolution(before, after, size=1, stride=1, groups=1):
        layer = nn.Conv2d(before, after, size, stride, size // 2, groups=groups, bias=False)
        return [layer, nn.BatchNorm2d(after), nn.Hardswish()]

    def inverted_bottleneck(before, after, stride):
        wide = 3 * before
        layers = [*convolution(before, wide), *convolution(wide, wide, 3, stride, groups=wide)]
        return [*layers, nn.Conv2d(wide, after, 1, bias=False), nn.BatchNorm2d(after)]

    stages = [
        nn.Sequential(
            *inverted_bottleneck(before, after, 2), Residual(*inverted_bottleneck(after, after, 1))
        )
        for before, after in pairwise([12, 24, 40, 64])
    ]
    stem = [Standardise(train, (0, 2, 3)), *convolution(1, 12, 3, 2)]
    neck = [*convolution(64, 192), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return Stack(stem, stages, neck, nn.Linear(192, outputs))


def vit(train: Tensor, outputs: int, width: int = 64) -> Stack:
    stages = [
        nn.TransformerEncoderLayer(
            width, 4, 2 * width, 0, "gelu", batch_first=True, norm_first=True
        )
        for _ in range(4)
    ]
    stem = [*_patches(train, width), ClassToken(16, width)]
    return Stack(stem, stages, [nn.LayerNorm(width), Step(0)], nn.Linear(width, outputs))


def mixer(train: Tensor, outputs: int, width: int = 80) -> Stack:
    stages = [
        nn.Sequential(
            Residual(nn.LayerNorm(width), Transpose(), *_feed_forward(16), Transpose()),
            Residual(nn.LayerNorm(width), *_feed_forward(width)),
        )
        for _ in range(4)
    ]
    neck = [nn.LayerNorm(width), Transpose(), nn.AdaptiveAvgPool1d(1), nn.Flatten()]
    return Stack(_patches(train, width), stages, neck, nn.Linear(width, outputs))


def temporal_cnn(train: Tensor, outputs: int) -> Stack:
    stages = [
        nn.Sequential(nn.Conv1d(before, after, 3, dilation=2**depth), nn.GELU())
        for depth, (before, after) in enumerate(pairwise([train.shape[2], 32, 48, 64]))
    ]
    stem, neck = [Standardise(train, (0, 1)), Transpose()], [nn.AdaptiveMaxPool1d(1), nn.Flatten()]
    return Stack(stem, stages, neck, nn.Linear(64, outputs))


def residual_mlp(train: Tensor, outputs: int, width: int = 96) -> Stack:
    stem = [nn.BatchNorm1d(train.shape[1]), nn.Linear(train.shape[1], width)]
    stages = [Residual(nn.BatchNorm1d(width), *_feed_forward(width)) for _ in range(3)]
    return Stack(stem, stages, [nn.BatchNorm1d(width), nn.ReLU()], nn.Linear(width, outputs))


def layer_norm_mlp(train: Tensor, outputs: int) -> Stack:
    stages = [
        nn.Sequential(nn.Linear(before, after), nn.LayerNorm(after), nn.SiLU(), nn.Dropout(0.1))
        for before, after in pairwise([train.shape[1], 128, 64, 32])
    ]
    return Stack([Standardise(train, (0,))], stages, [], nn.Linear(32, outputs))


def tanh_mlp(train: Tensor, outputs: int) -> Stack:
    widths = pairwise([train.shape[1], 32, 16])
    stages = [nn.Sequential(nn.Linear(before, after), nn.Tanh()) for before, after in widths]
    return Stack([], stages, [], nn.Linear(16, outputs))


class Forecaster(nn.Module):
    def __init__(self, train: Tensor, outputs: int, width: int = 48) -> None:
        super().__init__()
        self.standardise = Standardise(train, (0, 1))
        self.lstm = nn.LSTM(train.shape[2], width, num_layers=2, batch_first=True)
        self.head = nn.Linear(width, outputs)

    @property
    def stages(self) -> list[nn.Module]:
        return [self.standardise, self.lstm]

    def forward(self, x: Tensor) -> Tensor:
        states, _ = self.lstm(self.standardise(x))
        return self.head(states[:, -1])


class WordGRU(nn.Module):
    def __init__(self, words: int, outputs: int, width: int = 64) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, width, padding_idx=0)
        self.dropout = nn.Dropout(0.3)
        self.gru = nn.GRU(width, width, batch_first=True, bidirectional=True)
        self.head = nn.Linear(2 * width, outputs)

    @property
    def stages(self) -> list[nn.Module]:
        return [self.embedding]

    def forward(self, words: Tensor) -> Tensor:
        vectors, lengths = self.dropout(self.embedding(words)), words.count_nonzero(1)
        packed = pack_padded_sequence(vectors, lengths, batch_first=True, enforce_sorted=False)
        _, (forwards, backwards) = self.gru(packed)
        return self.head(torch.cat([forwards, backwards], dim=1))


class ResNetProbe(nn.Module):
    """A timm ResNet on enlarged images. It gives features until it gets a head."""

    def __init__(self, body: nn.Module, train: Tensor, size: int) -> None:
        super().__init__()
        self.standardise = Standardise(train, (0, 2, 3))
        self.enlarge = nn.Upsample(size, mode="bicubic")
        self.body = body
        self.head = nn.Identity()

    @property
    def stages(self) -> list[nn.Module]:
        return [self.body.maxpool, self.body.layer1, self.body.layer2, self.body.layer3]

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.body(self.enlarge(self.standardise(x))))


class EncoderProbe(nn.Module):
    """A BERT's mean token at unit length. It gives features until it gets a head."""

    def __init__(self, body: nn.Module) -> None:
        super().__init__()
        self.body = body
        self.head = nn.Identity()

    @property
    def stages(self) -> list[nn.Module]:
        return list(self.body.encoder.layer[::3])

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        tokens = self.body(input_ids, attention_mask).last_hidden_state
        return self.head(nn.functional.normalize((tokens * attention_mask[..., None]).sum(1)))


def _patches(train: Tensor, width: int) -> list[nn.Module]:
    """Images to a grid of four by four tokens."""
    side = train.shape[-1] // 4
    embed = nn.Conv2d(train.shape[1], width, side, stride=side)
    return [Standardise(train, (0, 2, 3)), embed, nn.Flatten(2), Transpose()]


def _feed_forward(width: int) -> list[nn.Module]:
    return [nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)]
