"""What all figures share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor


def text(name: object, limit: int = 32) -> str:
    """A user's name as a label: never read as maths, and short enough to fit."""
    label = str(name)
    return (label if len(label) <= limit else f"{label[: limit - 1]}…").replace("$", r"\$")


def array(values: Tensor) -> np.ndarray:
    return values.detach().double().cpu().numpy()


def panels(
    count: int, columns: int = 3, size: tuple[float, float] = (4.0, 3.0), **sharing: Any
) -> tuple[Figure, list[Axes]]:
    """A figure with `count` axes in a grid."""
    columns = min(count, columns)
    rows = -(-count // columns)
    figure = Figure((max(5.0, size[0] * columns), size[1] * rows + 0.4), layout="constrained")
    grid = list(figure.subplots(rows, columns, squeeze=False, **sharing).flat)
    for axes in grid:
        axes.spines[["top", "right"]].set_visible(False)
    for spare in grid[count:]:
        spare.remove()
    return figure, grid[:count]


def legend(
    owner: Axes | Figure, handles: Sequence[Artist], labels: Sequence[str], **options: Any
) -> None:
    """Labels go in by hand, as matplotlib would skip those that start with an underscore."""
    owner.legend(handles, labels, frameon=False, fontsize="small", **options)
