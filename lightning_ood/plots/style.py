"""What all figures share."""

import warnings
from collections.abc import Iterable
from io import BytesIO
from typing import Any, Literal

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

CAUSE_COLOURS = {"novelty": "tab:purple", "shift": "tab:cyan"}
DASHED: dict[str, Any] = {"color": "black", "linestyle": "--", "linewidth": 1}


def text(name: object, limit: int = 32) -> str:
    """A user's name as a label: shortened to fit, and with `$` escaped from mathtext."""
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


def legend(owner: Axes | Figure, entries: Iterable[tuple[str, Any]], **options: Any) -> None:
    """Add a legend of `(label, artist)` pairs, even labels with a leading `_`.

    Matplotlib would skip those, so the labels are set after the legend is made.
    """
    labels, marks = zip(*entries, strict=True)
    shown = owner.legend(marks, ["-"] * len(marks), frameon=False, fontsize="small", **options)
    for place, label in zip(shown.get_texts(), labels, strict=True):
        place.set_text(text(label))


def rendered(figure: Figure, kind: Literal["png", "svg"]) -> bytes:
    """The figure's bytes. SVG keeps text as text, so a browser can supply missing fonts."""
    with rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(file := BytesIO(), format=kind, dpi=100)
    figure.set_layout_engine("none")  # Keep the layout, which is most of the work, for reuse.
    return file.getvalue()
