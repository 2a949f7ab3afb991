"""Inputs as pictures, and maps of their scores."""

from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from torch import Tensor

from lightning_ood.plots.style import array, text

_COLUMNS = 8
_CAPTION = 0.45  # A caption's height, in column widths.


def as_pixels(image: Tensor) -> np.ndarray:
    """RGB pixels from `[channels, height, width]`, scaled to 0-1 as normalisation is unknown."""
    return _stretched(image.expand(3, -1, -1).permute(1, 2, 0))


def heat(score_map: Tensor) -> np.ndarray:
    return colormaps["magma"](_stretched(score_map))


def _stretched(values: Tensor) -> np.ndarray:
    finite = np.nan_to_num(array(values), posinf=0, neginf=0)
    low, high = finite.min(), finite.max()
    return (finite - low) / (high - low) if high > low else finite.clip(0, 1)


def images_figure(
    images: Sequence[Tensor], captions: Sequence[str], title: str, maps: Sequence[Tensor] = ()
) -> Figure:
    """A grid in which each image is followed by its score map, if there are any."""
    cells = [[as_pixels(image)] for image in images]
    for cell, score_map in zip(cells, maps, strict=False):
        cell.append(heat(score_map))
    across, side = _COLUMNS // len(cells[0]), 0.9
    lines, height = -(-len(cells) // across), side * min(2, images[0].shape[1] / images[0].shape[2])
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
