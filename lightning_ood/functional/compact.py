"""Matrices in fewer bytes: in the span of few rows, or without a triangle's zeros."""

import torch
from torch import Tensor

from lightning_ood.functional.numerics import inner, squared_length

_PANEL = 256  # Files hold what `packed` returns, so this is part of their format.


class InSpan:
    """Mixin for a detector that, given few reference rows, works in their span along `axes`."""

    axes: Tensor | None = None
    outside = 1.0
    """The weight, in a squared distance, of the part of a row that lies outside the span."""


def are_few(rows: int, width: int) -> bool:
    """Whether it is cheaper to work in the span of this many rows than in all `width` columns."""
    return 2 * rows <= width


def span(rows: Tensor) -> Tensor | None:
    """`[N, D]` orthonormal axes that span the rows, or None unless the rows are few."""
    return torch.linalg.qr(rows.T).Q.T.contiguous() if are_few(*rows.shape) else None


def along(rows: Tensor, axes: Tensor | None) -> Tensor:
    """The rows' coordinates along `axes`, or the rows themselves if `axes` is None."""
    return rows if axes is None else rows @ axes.transpose(-1, -2)


def split(rows: Tensor, axes: Tensor | None) -> tuple[Tensor, Tensor | float]:
    """Coordinates along `axes`, which may be batched, and the squared length outside their span."""
    if axes is None:
        return rows, 0.0
    coordinates = along(rows, axes)
    # A difference of squared lengths would cancel, and a small ridge magnifies what is left.
    return coordinates, squared_length(rows - coordinates @ axes)


def packed(matrix: Tensor) -> Tensor:
    """Flatten a large lower triangle into panels cut at the diagonal. Other matrices are kept."""
    size = matrix.shape[1]
    if size <= _PANEL or len(matrix) != size or matrix.triu(1).any():
        return matrix
    stops = range(_PANEL, size + _PANEL, _PANEL)
    return torch.cat([matrix[stop - _PANEL : stop, :stop].flatten() for stop in stops])


def inner_packed(rows: Tensor, matrix: Tensor) -> Tensor:
    """The contiguous product `rows @ matrix.T`, where `matrix` is a result of `packed`."""
    if matrix.ndim == 2:
        return inner(rows, matrix).contiguous()
    products, used = [], 0
    for start in range(0, rows.shape[1], _PANEL):
        stop = min(start + _PANEL, rows.shape[1])
        panel = matrix[used : used + (stop - start) * stop].view(-1, stop)
        products.append(inner(rows[:, :stop], panel))
        used += panel.numel()
    return torch.cat(products, 1)
