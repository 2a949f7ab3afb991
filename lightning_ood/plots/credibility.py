"""Credibility curves, heat maps and losses."""

from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure
from torch import Tensor

from lightning_ood.plots.style import array, legend, panels, text

_MOST = 10


def choose_classes(values: Tensor) -> list[int]:
    """The indices of all classes or, if too many to read, of those with the extreme values."""
    if len(values) <= _MOST:
        return list(range(len(values)))
    order = values.argsort().tolist()
    return order[: _MOST // 2] + order[-_MOST // 2 :]


def _of(shown: int, total: int) -> str:
    return f", showing {shown} of {total:,} classes" if shown < total else ""


def heatmaps_figure(
    means: Tensor,
    stds: Tensor,
    surfaces: Tensor,
    names: Sequence[str],
    volumes: Tensor,
    total: int,
    vus: float,
) -> Figure:
    figure, grid = panels(len(names), 5, (2.6, 2.4), sharex=True, sharey=True)
    for axes, surface, name, volume in zip(grid, surfaces, names, volumes, strict=True):
        mesh = axes.pcolormesh(array(means), array(stds), array(surface), vmin=0, vmax=1)
        axes.set_title(f"{text(name, 14)} (VUS {volume:.2f})", fontsize="medium")
    figure.colorbar(mesh, ax=grid, label="credibility", aspect=30)
    figure.supxlabel("test mean (standardised)", fontsize="medium")
    figure.supylabel("test deviation", fontsize="medium")
    figure.suptitle(f"Credibility under a shift: VUS {vus:.2f}{_of(len(names), total)}")
    return figure


def curves_figure(
    curves: Sequence[tuple[Tensor, Tensor]], names: Sequence[str], total: int, score: float
) -> Figure:
    figure, grid = panels(2, size=(5.0, 3.2), sharey=True)
    for axes, (points, values), label in zip(grid, curves, ("mean", "deviation"), strict=True):
        lines = axes.plot(array(points), array(values).T, linewidth=1.2)
        axes.set(xlabel=f"test {label} (standardised)", ylim=(0, 1.02))
    grid[0].set_ylabel("credibility")
    legend(figure, zip(names, lines, strict=True), loc="outside right center", title="class")
    figure.suptitle(f"Credibility curves: CREDS {score:.3f}{_of(len(names), total)}")
    return figure


def losses_figure(features: Mapping[str, float], classes: Mapping[str, float]) -> Figure:
    figure, grid = panels(2, size=(4.5, 1.2 + 0.2 * max(len(features), len(classes))))
    for axes, losses, kind in zip(grid, (features, classes), ("Features", "Classes"), strict=True):
        axes.barh(range(len(losses)), list(losses.values()), tick_label=list(map(text, losses)))
        axes.invert_yaxis()
        axes.locator_params(axis="x", nbins=5)
        axes.set(title=f"{kind} that lose the most", xlabel="credibility lost")
    return figure
