"""Matrices in fewer bytes: in the span of few rows, or without a triangle's zeros."""

import torch
from torch import Tensor

from lightning_ood.functional.numerics import inner, squared_length

_PANEL = 256  # Files hold what `packed` returns, so this is part of their format.


class InSpan:
    """For a detector that works along `axes` where its reference rows are few."""

    axes: Tensor | None = None
    outside = 1.0
    """The weight of a squared length outside the axes."""


def are_few(rows: int, width: int) -> bool:
    """Whether work in the span of so many rows costs less than work in all columns."""
    return 2 * rows <= width


def span(rows: Tensor) -> Tensor | None:
    """`[N, D]` orthonormal axes that span the rows, if those are few."""
    return torch.linalg.qr(rows.T).Q.T.contiguous() if are_few(*rows.shape) else None


def along(rows: Tensor, axes: Tensor | None) -> Tensor:
    """The rows' coordinates. Without axes those are the columns."""
    return rows if axes is None else rows @ axes.transpose(-1, -2)


def split(rows: Tensor, axes: Tensor | None) -> tuple[Tensor, Tensor | float]:
    """The coordinates, and the squared length of what they miss. Axes may be stacked."""
    if axes is None:
        return rows, 0.0
    coordinates = along(rows, axes)
    # A difference of squared lengths would cancel, and a small ridge magnifies what is left.
    return coordinates, squared_length(rows - coordinates @ axes)


def packed(matrix: Tensor) -> Tensor:
    """A large lower triangle as one vector of panels that end at the diagonal. Others stay."""
    size = matrix.shape[1]
    if size <= _PANEL or len(matrix) != size or matrix.triu(1).any():
        return matrix
    stops = range(_PANEL, size + _PANEL, _PANEL)
    return torch.cat([matrix[stop - _PANEL : stop, :stop].flatten() for stop in stops])


def inner_packed(rows: Tensor, matrix: Tensor) -> Tensor:
    """`rows @ matrix.T`, contiguous, given the result of `packed`."""
    if matrix.ndim == 2:
        return inner(rows, matrix).contiguous()
    products, used = [], 0
    for start in range(0, rows.shape[1], _PANEL):
        stop = min(start + _PANEL, rows.shape[1])
        panel = matrix[used : used + (stop - start) * stop].view(-1, stop)
        products.append(inner(rows[:, :stop], panel))
        used += panel.numel()
    return torch.cat(products, 1)
