"""Score histograms, and ROC and risk-coverage curves."""

from collections.abc import Mapping

import numpy as np
import torch
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from lightning_ood.functional.ranking import Ranking
from lightning_ood.functional.selective import RiskCoverage
from lightning_ood.plots.style import CAUSE_COLOURS, DASHED, array, legend, panels, text

_POINTS = 1000


def _thinned(*curves: Tensor) -> list[np.ndarray]:
    index = torch.linspace(0, len(curves[0]) - 1, min(len(curves[0]), _POINTS), dtype=torch.float64)
    return [array(curve[index.round().long().to(curve.device)]) for curve in curves]


def histograms_figure(
    scores: Mapping[str, Mapping[str, Tensor]], shown: list[str], thresholds: Mapping[str, float]
) -> Figure:
    """A panel for each of the `shown` scores, from `scores[dataset][score]`."""
    figure, grid = panels(len(shown), size=(3.3, 2.6))
    marks: dict[str, Artist] = {}
    lines: dict[str, Artist] = {}
    for axes, score in zip(grid, shown, strict=True):
        sets = {name: array(each[score]) for name, each in scores.items()}
        finite = [v for each in sets.values() if len(v := each[np.isfinite(each)])]
        edges = np.histogram_bin_edges([np.quantile(v, [0.005, 0.995]) for v in finite], 50)
        for place, (name, values) in enumerate(sets.items()):
            # Outliers go into the end bins, so that they count without squeezing the rest.
            shares = np.histogram(values.clip(edges[0], edges[-1]), edges)[0] / len(values)
            marks[name] = axes.stairs(shares, edges, fill=True, alpha=0.5, color=f"C{place}")
        if score in thresholds:
            lines["threshold"] = axes.axvline(thresholds[score], **DASHED)
        axes.set(title=text(score), yticks=[])
        axes.locator_params(axis="x", nbins=5)
    entries = [*marks.items(), *lines.items()]
    legend(figure, entries, loc="outside upper center", ncols=min(len(entries), 2 + len(shown), 5))
    figure.supxlabel("score (higher is more OOD)", fontsize="medium")
    return figure


def roc_figure(rankings: Mapping[str, Mapping[str, Ranking]], shown: list[str]) -> Figure:
    """A panel for each dataset, from `rankings[dataset][score]`. The first score is bold."""
    figure, grid = panels(len(rankings), size=(3.8, 3.4))
    others = (f"C{place}" for place in (0, 1, 2, 3, 5, 6, 8))
    colours = {score: CAUSE_COLOURS.get(score) or next(others) for score in shown[1:]}
    for axes, (dataset, found) in zip(grid, rankings.items(), strict=True):
        entries = []
        for score in (each for each in shown if each in found):
            (line,) = axes.plot(*_thinned(*found[score].roc_curve()))
            line.set(color=colours.get(score, "black"), linewidth=2 if score == shown[0] else 1.2)
            entries.append((f"{found[score].auroc():.3f}  {score}", line))
        axes.plot([0, 1], [0, 1], color="0.8", linestyle=":")
        legend(axes, entries, loc="lower right", title="AUROC", alignment="left")
        axes.set(title=text(dataset), xlabel="share of ID flagged", ylabel="share of OOD caught")
    return figure


def risk_coverage_figure(curve: RiskCoverage, axes: Axes | None = None) -> tuple[Figure, Axes]:
    axes = axes or panels(1, size=(5.0, 3.0))[1][0]
    axes.plot(*_thinned(curve.coverage, curve.risk))
    axes.set(xlabel="coverage (share of rows kept)", ylabel="risk (their mean loss)", xlim=(0, 1))
    axes.set_title("Rejecting the highest scores")
    return axes.figure.figure, axes  # The axes may be in a subfigure.
