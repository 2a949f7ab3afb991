"""Pooling feature maps, tokens or the model's input into one short vector for each row."""

from collections.abc import Iterable
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, one_hot, pad
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from lightning_ood.model.batches import first_tensor
from lightning_ood.private import is_exporting

_ORDERS = 3
_BANDS = 16
_SPANS = 8
_WORDS = 2048


class Padding:
    """Tells a batch's real positions from its padding, by the masks seen in a forward pass.

    Attributes:
        named: Masks `[rows, positions]` and lengths `[rows]` that came under a usual name.
        implied: The mask that the input's own values imply, used if no named one fits.
    """

    def __init__(self) -> None:
        self.named: list[Tensor] = []
        self.implied: Tensor | None = None

    def real(self, sequences: Tensor) -> Tensor | None:
        """The mask of real positions in `[rows, positions, channels]`, or None if none fits."""
        rows, positions = sequences.shape[:2]
        for mark in (*self.named, self.implied):
            if mark is not None and mark.shape in ((rows,), (rows, positions)):
                mark = mark.to(sequences.device)
                return mark if mark.ndim == 2 else _within(mark, positions)
        return None


def _within(lengths: Tensor, positions: int) -> Tensor:
    return torch.arange(positions, device=lengths.device) < lengths[:, None]


def between_padding(sequences: Tensor, value: float) -> Tensor:
    """A mask for `[rows, positions, channels]`, false on leading and trailing `value`s."""
    other = (sequences != value).any(2)
    return (other.cumsum(1) > 0) & (other.flip(1).cumsum(1).flip(1) > 0)


def unpacked(output: Any) -> tuple[Tensor | None, Tensor | None]:
    """A module's first output tensor, and its mask if it came as packed or nested sequences."""
    first = output[0] if type(output) in (tuple, list) and output else output
    if isinstance(first, PackedSequence):
        values, lengths = pad_packed_sequence(first, batch_first=True)
    elif isinstance(first, Tensor) and first.is_nested:  # As inside `nn.TransformerEncoder`.
        values, lengths = (
            first.to_padded_tensor(0.0),
            torch.tensor([len(x) for x in first.unbind()]),
        )
    else:
        return first_tensor(output), None
    return values, _within(lengths.to(values.device), values.shape[1])


def usual_channel_axis(ndim: int) -> int:
    """The default channel axis: last in a sequence, and just after the rows in a feature map."""
    return -1 if ndim == 3 else 1


def mean_over(positions: Tensor, real: Tensor | None = None) -> Tensor:
    """The mean over the real positions of `[rows, positions, channels]`, in float32 or wider."""
    dtype = torch.promote_types(positions.dtype, torch.float32)
    if real is None:
        return positions.sum(1, dtype=dtype) / max(positions.shape[1], 1)
    total = positions.where(real[..., None], 0).sum(1, dtype=dtype)
    return total / real.sum(1, keepdim=True).clamp_min(1)


def perplexity(logits: Tensor, ids: Tensor, real: Tensor) -> Tensor:
    """Each row's perplexity, from next-token logits `[rows, tokens, words]`.

    Padding and the first token are left out. The vocabulary is taken in chunks, so that no tensor
    of the logits' size is allocated.
    """
    logits, counted = logits.detach()[:, :-1], real[:, 1:] & real[:, :-1]
    totals = reduce(torch.logaddexp, (x.float().logsumexp(2) for x in logits.split(_WORDS, 2)))
    surprise = totals[..., None] - logits.gather(2, ids[:, 1:, None].long())
    return mean_over(surprise, counted).clamp_max(80).exp()


def channel_means(maps: Tensor, axis: int) -> Tensor:
    """Each channel's mean in batch-first maps. It avoids a reshape, which ONNX would copy."""
    is_plain = (maps.ndim, axis, maps.dtype) == (4, 1, torch.float32)
    if is_exporting() and is_plain and all(isinstance(n, int) for n in maps.shape[2:]):
        # ONNX Runtime can pool in its convolutions' blocked layout, but must convert it for a mean.
        return avg_pool2d(maps, maps.shape[2:]).flatten(1)
    positions = [each for each in range(1, maps.ndim) if each != axis % maps.ndim]
    return maps.mean(positions, dtype=torch.promote_types(maps.dtype, torch.float32))


def describe_image(images: Tensor) -> Tensor:
    """Each channel's mean, and the texture of their mean, for `[rows, channels, ...]`.

    For a tall image it reads only a few bands of lines, which show the same texture at less cost.
    """
    height, band = images.shape[2], _ORDERS + 1
    if height > _BANDS * band:
        starts = (
            (2 * torch.arange(_BANDS, device=images.device) + 1) * (height - band) // (2 * _BANDS)
        )
        lines = starts[:, None] + torch.arange(band, device=images.device)
        images = images.index_select(2, lines.flatten()).unflatten(2, (_BANDS, band))
    else:
        images = images.unsqueeze(2)
    grey = reduce(torch.add, images.unbind(1)) if images.shape[1] <= 4 else images.sum(1)
    texture = _texture((grey / images.shape[1])[..., None], None, range(2, grey.ndim))
    return torch.cat([channel_means(images, 1), texture], 1)


def describe_series(series: Tensor, real: Tensor | None) -> Tensor:
    """Each channel's mean in a few spans of time, and its texture, for `[rows, time, channels]`."""
    real = torch.ones_like(series[..., 0], dtype=torch.bool) if real is None else real
    span = (real.cumsum(1) - 1).clamp_min(0) * _SPANS // real.sum(1, keepdim=True).clamp_min(1)
    members = one_hot(span, _SPANS).bool() & real[..., None]
    means = [mean_over(series, each) for each in members.unbind(2)]
    return torch.cat([*means, _texture(series, real, [1])], 1)


def _texture(signal: Tensor, real: Tensor | None, axes: Iterable[int]) -> Tensor:
    """The log of how much `[rows, ..., channels]` varies: overall, and in its differences.

    Higher differences weigh finer detail, which noise adds and blur removes. Their mean absolute
    and root mean square sizes differ by how much of that detail lies in a few sharp edges.
    """

    def mean(values: Tensor, real: Tensor | None) -> Tensor:
        if real is None and values.shape[-1] == 1:  # ONNX Runtime is far faster on the last axis.
            return values.flatten(1).mean(1, keepdim=True)
        return mean_over(values.flatten(1, -2), real)

    level = mean(signal, real)
    deviations = signal.flatten(1, -2) - level[:, None]
    squares, sizes = [mean(deviations * deviations, real)], []
    for axis in axes:
        steps, counted = signal, real
        for _ in range(_ORDERS):
            steps = steps.diff(dim=axis) if steps.shape[axis] > 1 else torch.zeros_like(steps)
            if counted is not None and counted.shape[1] > 1:
                counted = counted[:, 1:] & counted[:, :-1]
            sizes.append(mean(steps.abs(), counted))
            squares.append(mean(steps * steps, counted))
    table = torch.cat([torch.stack(squares, 1).sqrt(), torch.stack(sizes, 1)], 1)
    floor = 1e-4 * (table[:, 0] + level.abs()) + 1e-12  # Keeps rounding noise out of the log.
    return (table + floor[:, None]).log().flatten(1)


def folded(vectors: Tensor, width: int | None) -> Tensor:
    """Reduce to at most `width` columns by summing several into each, so none is dropped."""
    if width is None or vectors.shape[1] <= width:
        return vectors
    return pad(vectors, (0, -vectors.shape[1] % width)).unflatten(1, (-1, width)).sum(1)
