"""How many rows were flagged: in each dataset, and in each class."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure

from lightning_ood.plots.style import CAUSE_COLOURS, DASHED, legend, panels, text

_MOST_CLASSES = 20


def flagged_figure(shares: Mapping[str, Mapping[str, float]], alpha: float) -> Figure:
    """A bar for each dataset, from `shares[dataset][cause]`."""
    figure, (axes,) = panels(1, size=(7.0, 1.1 + 0.32 * len(shares)))
    places, totals, marks = np.arange(len(shares)), np.zeros(len(shares)), dict[str, object]()
    for cause, colour in CAUSE_COLOURS.items():
        widths = [each[cause] for each in shares.values()]
        marks[f"for {cause}"] = axes.barh(places, widths, 0.7, totals, color=colour)
        totals = totals + widths
    for place, total in enumerate(totals):
        axes.text(max(total, alpha) + 0.01, place, f"{total:.3f}", va="center", fontsize="small")
    marks[f"alpha = {alpha:g}"] = axes.axvline(alpha, **DASHED)
    axes.set_yticks(places, list(map(text, shares)))
    axes.set(xlim=(0, 1.08), xlabel="share of rows flagged", title="What was flagged, and why")
    axes.invert_yaxis()
    legend(figure, marks.items(), loc="outside right center")
    return figure


def flagged_by_class_figure(counts: Mapping[int, tuple[int, int]], alpha: float) -> Figure:
    """A bar for each class, from its `(flagged, rows)`. Of many classes, only the worst."""
    worst = sorted(counts, key=lambda c: counts[c][0] - alpha * counts[c][1])[-_MOST_CLASSES:]
    flagged, rows = np.array([counts[each] for each in sorted(worst)]).T
    figure, (axes,) = panels(1, size=(5.0, 3.0))
    bars = axes.bar(range(len(worst)), flagged / rows, tick_label=list(map(str, sorted(worst))))
    axes.bar_label(bars, [f"{each:,}" for each in flagged], fontsize="x-small")
    axes.axhline(alpha, **DASHED)
    axes.tick_params("x", rotation=90 * (len(worst) > 12))
    of_all = f" (the worst {len(worst)} of {len(counts):,})" if len(worst) < len(counts) else ""
    axes.set(title="False alarms in each class", ylabel="share of ID rows flagged")
    axes.set(xlabel=f"predicted class{of_all}", ymargin=0.1)
    return figure
