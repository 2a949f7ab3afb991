"""A monitored stream: its p-values, and the evidence that it has changed."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from lightning_ood.plots.style import DASHED, legend, panels


def stream_figure(
    rows: np.ndarray,
    p_values: np.ndarray,
    evidence: np.ndarray,
    threshold: float,
    change_began_at: int | None,
) -> Figure:
    """Plot p-values above evidence. With `change_began_at`, the last row raised the alarm."""
    figure, (upper, lower) = panels(2, columns=1, size=(7.0, 2.3), sharex=True)
    title, shown = "No alarm", slice(None)
    if change_began_at is not None:
        title = f"Alarm at row {rows[-1]:,}, for a change near row {change_began_at:,}"
        shown = slice(-max(10 * (rows[-1] - change_began_at), 500), None)
    upper.plot(rows[shown], p_values[shown], ".", markersize=2.5, alpha=0.6)
    upper.set(title=title, ylabel="p-value", yscale="log")
    lower.plot(rows[shown], evidence[shown], linewidth=1)
    lower.set(xlabel="row", ylabel="evidence of a change", yscale="log")
    lower.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    lower.xaxis.set_major_formatter("{x:,.0f}")
    marks = {"alarm level": lower.axhline(threshold, **DASHED)}
    if change_began_at is not None and change_began_at >= rows[0]:
        for axes in (upper, lower):
            marks["change began"] = axes.axvline(change_began_at, color="C3", linewidth=1)
    legend(figure, marks.items(), loc="outside lower center", ncols=2)
    return figure
