"""Score histograms, ROC and risk-coverage curves, and the most OOD inputs."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from lightning_ood.functional.ranking import Ranking
from lightning_ood.functional.selective import RiskCoverage
from lightning_ood.plots.style import array, legend, panels, text

_POINTS = 1000


def _thinned(*curves: Tensor) -> list[np.ndarray]:
    index = torch.linspace(0, len(curves[0]) - 1, min(len(curves[0]), _POINTS), dtype=torch.float64)
    return [array(curve[index.round().long().to(curve.device)]) for curve in curves]


def histograms_figure(
    scores: Mapping[str, Mapping[str, Tensor]], thresholds: Mapping[str, float]
) -> Figure:
    """A panel for each detector, from `scores[dataset][detector]`."""
    detectors = list(next(iter(scores.values())))
    figure, grid = panels(len(detectors), size=(4.0, 2.6))
    for axes, detector in zip(grid, detectors, strict=True):
        sets = [array(each[detector]) for each in scores.values()]
        ranges = [np.quantile(v, [0.005, 0.995]) for s in sets if len(v := s[np.isfinite(s)])]
        edges = np.histogram_bin_edges(ranges, 50)
        handles: list = []
        for place, values in enumerate(sets):
            # Outliers go into the end bins, so that they count without squeezing the rest.
            counts, _ = np.histogram(values.clip(edges[0], edges[-1]), edges)
            handles.append(
                axes.stairs(counts / len(values), edges, fill=True, alpha=0.5, color=f"C{place}")
            )
        if detector in thresholds:
            handles.append(
                axes.axvline(thresholds[detector], color="black", linestyle="--", linewidth=1)
            )
        axes.set(title=text(detector), yticks=[])
        axes.locator_params(axis="x", nbins=5)
    labels = [*map(text, scores), "threshold"][: len(handles)]
    legend(figure, handles, labels, loc="outside upper center", ncols=min(len(labels), 5))
    figure.supxlabel("score (higher is more OOD)", fontsize="medium")
    return figure


def roc_figure(rankings: Mapping[str, Mapping[str, Ranking]]) -> Figure:
    """A panel for each dataset, from `rankings[dataset][detector]`. The last detector is bold."""
    figure, grid = panels(len(rankings), size=(4.6, 4.0))
    for axes, (dataset, detectors) in zip(grid, rankings.items(), strict=True):
        areas = {name: float(ranking.auroc()) for name, ranking in detectors.items()}
        *others, last = detectors
        shown = [*sorted(others, key=areas.__getitem__, reverse=True)[:9], last]
        lines = [axes.plot(*_thinned(*detectors[n].roc_curve()), linewidth=1.1)[0] for n in shown]
        lines[-1].set(color="black", linewidth=2)
        axes.plot([0, 1], [0, 1], color="0.8", linestyle=":")
        legend(axes, lines, [f"{text(n)}  {areas[n]:.3f}" for n in shown], loc="lower right")
        axes.set(title=text(dataset), xlabel="share of ID flagged", ylabel="share of OOD caught")
    return figure


def risk_coverage_figure(curve: RiskCoverage, axes: Axes | None = None) -> tuple[Figure, Axes]:
    axes = axes or panels(1, size=(5.0, 3.4))[1][0]
    axes.plot(*_thinned(curve.coverage, curve.risk))
    axes.set(xlabel="coverage (share of rows kept)", ylabel="risk (their mean loss)", xlim=(0, 1))
    axes.set_title("Rejecting the highest scores")
    figure = axes.get_figure(root=True)
    assert figure is not None
    return figure, axes


def images_figure(
    images: Tensor, captions: Sequence[str], title: str, maps: Tensor | None = None
) -> Figure:
    """`[N, channels, height, width]` images in a grid, each with its score map if there are any."""
    each = 1 if maps is None else 2
    figure, grid = panels(each * len(images), 8, (1.3, 1.8))
    for place, (image, caption) in enumerate(zip(images.float(), captions, strict=True)):
        image = image.nan_to_num(0, 0, 0)
        image = (image - image.min()) / (image.max() - image.min()).clamp_min(1e-12)
        pixels = image.permute(1, 2, 0) if len(image) == 3 else image.mean(0)
        grid[each * place].imshow(array(pixels).clip(0, 1), cmap="gray")
        grid[each * place].set_title(caption, fontsize="small")
        if maps is not None:
            finite = maps.nan_to_num(0, 0, 0)
            limits = float(finite.min()), float(finite.max())
            grid[2 * place + 1].imshow(array(maps[place]), cmap="magma").set_clim(*limits)
    for axes in grid:
        axes.set_axis_off()
    figure.suptitle(text(title, 60))
    return figure
