"""Inputs as pictures, and maps of their scores."""

from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from torch import Tensor

from lightning_ood.plots.style import array, text

_COLUMNS = 8
_CAPTION = 0.45  # A caption's height, in column widths.


def as_pixels(images: Sequence[Tensor], usual: Sequence[Tensor]) -> list[np.ndarray]:
    """RGB pixels from each `[channels, height, width]`, whose normalisation is unknown.

    The range of the `usual` images becomes black to white, so that a dark image looks dark.
    """
    extremes = [bound(each, (0, 1)) for each in map(_rgb, usual) for bound in (np.min, np.max)]

    def stretched(pixels: np.ndarray) -> np.ndarray:
        low = np.min([*extremes, pixels.min((0, 1))], 0)
        high = np.max([*extremes, pixels.max((0, 1))], 0)
        if low.min() >= 0:  # Only standardised images have a scale for each channel.
            low, high = 0, high.max()
        return (pixels - low) / np.where(high > low, high - low, 1)

    return [stretched(_rgb(image)) for image in images]


def heat(maps: Sequence[Tensor]) -> list[np.ndarray]:
    """Colours for each map, on one scale so that they can be compared."""
    values = list(map(_finite, maps))
    scale = Normalize(min(map(np.min, values)), max(map(np.max, values)))
    return [colormaps["magma"](scale(each)) for each in values]


def _rgb(image: Tensor) -> np.ndarray:
    return _finite(image.expand(3, -1, -1).permute(1, 2, 0))


def _finite(values: Tensor) -> np.ndarray:
    return np.nan_to_num(array(values), posinf=0, neginf=0)


def images_figure(cells: Sequence[list[np.ndarray]], captions: Sequence[str], title: str) -> Figure:
    """A grid in which each cell is an image, or an image and its score map."""
    across, side = _COLUMNS // len(cells[0]), 0.9
    lines, height = (
        -(-len(cells) // across),
        side * min(2, cells[0][0].shape[0] / cells[0][0].shape[1]),
    )
    pitch = height + _CAPTION
    # Draw all images in one axes, since laying out an axes for each is several times slower.
    figure = Figure((1.25 * _COLUMNS, 1.25 * lines * pitch + 0.45))
    axes = figure.add_axes((0, 0, 1, 1 - 0.45 / figure.get_figheight()))
    for place, (cell, caption) in enumerate(zip(cells, captions, strict=True)):
        left, top = place % across * len(cell) + (1 - side) / 2, place // across * pitch
        for shift, pixels in enumerate(cell):
            edges = left + shift, left + shift + side, top + height, top
            axes.imshow(pixels, extent=edges, interpolation="nearest")
        axes.text(left, top + height + 0.04, caption, fontsize="small", va="top")
    axes.set(xlim=(0, _COLUMNS), ylim=(lines * pitch, 0))
    axes.set_axis_off()
    figure.suptitle(text(title, 60), y=1 - 0.1 / figure.get_figheight())
    return figure
