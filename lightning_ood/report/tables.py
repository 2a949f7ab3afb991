"""A report's tables as rows of text, for the console and for the web page."""

import math
from collections.abc import Iterable
from statistics import fmean
from typing import TYPE_CHECKING

import scipy

from lightning_ood.detectors.catalogue import COMBINED, NOVELTY, SHIFT
from lightning_ood.rows import ID
from lightning_ood.suite.suite import fit_of

if TYPE_CHECKING:
    from lightning_ood.report.report import Ranked, Report

Grid = list[list[str]]
"""A header and then the rows. It is empty if there are no rows."""

_MOST_PRINTED_SCORES, _MOST_PRINTED_SETS = 12, 4


def printed(report: "Report") -> str:
    """The report as console text, with the scores and sets cut down to fit one screen."""
    sets = list(report.ranked)
    if len(sets) > _MOST_PRINTED_SETS:  # A group stands for its members.
        sets = [name for name in sets if name.partition("/")[0] not in set(sets) - {name}]
    named = best_first(report, [*report.named, *report.whole_input])
    shown = named[:_MOST_PRINTED_SCORES]
    remarks = notes(report)
    if len(shown) < len(named) or (named and len(sets) > _MOST_PRINTED_SETS):
        remarks.append("These are only some of the scores and sets. `summary()` has them all.")
    scores = by_score(report, shown, sets[:_MOST_PRINTED_SETS])
    title = f"OOD results of the combined score, flagged at alpha {report.suite.alpha:g}"
    parts = [f"{title}\n{_aligned(by_dataset(report))}", _aligned(scores), "\n".join(remarks)]
    return "\n\n".join(filter(None, parts))


def by_dataset(report: "Report") -> Grid:
    """The table of the combined score's results, with a line for each dataset and group."""

    def line(name: str) -> list[str]:
        def cell(key: str, form: str = ".3f") -> str:
            return format(measures[key], form) if key in measures else ""

        measures, combined = report.measures[name], report.ranked.get(name, {}).get(COMBINED)
        return [
            name,
            f"{len(report.scores[name][COMBINED]):,}" if name in report.scores else "",
            cell("flagged"),
            _auroc(combined) if combined else "",
            cell(f"{COMBINED}/fpr95"),
            cell(f"{NOVELTY}/auroc"),
            cell(f"{SHIFT}/auroc"),
            "<0.001" if measures.get("drift_p_value", 1) < 0.001 else cell("drift_p_value"),
        ]

    header = ["dataset", "rows", "flagged", "AUROC", "FPR95", NOVELTY, SHIFT, "drift p"]
    return _grid(header, map(line, report.measures))


def by_score(report: "Report", scores: Iterable[str], sets: list[str]) -> Grid:
    def cell(found: "Ranked | None") -> str:
        return f"{_auroc(found)} / {found.fpr95:.3f}" if found else ""

    lines = ([score, *(cell(report.ranked[name].get(score)) for name in sets)] for score in scores)
    return _grid(["AUROC / FPR95", *sets], lines)


def best_first(report: "Report", scores: Iterable[str]) -> list[str]:
    """The scores that have an AUROC, in descending order of their mean AUROC."""
    areas = {
        score: [each[score].auroc for each in report.ranked.values() if score in each]
        for score in scores
    }
    return sorted(filter(areas.get, areas), key=lambda score: -fmean(areas[score]))


def notes(report: "Report") -> list[str]:
    """Remarks to go below the tables, such as why a column is missing."""
    found, fit = [], fit_of(report.suite)
    if not report.p_values:
        found.append("Nothing can be flagged, as there was no held-out ID data to calibrate on.")
    elif ID in report.flags and "flagged" not in report.measures[ID]:
        found.append("The ID rows set the threshold, so their flagged share is left out.")
    elif not fit.per_class and (worst := _worst_class(report)) is not None:
        flagged, rows = report.class_counts[ID][worst]
        found.append(
            f"Of the {rows:,} ID rows predicted as class {worst}, {flagged:,} were flagged, "
            "which is more than chance.\n`per_class=True` holds alpha within each class."
        )
    if report.p_values and (dependence := fit.traits[COMBINED].dependence) >= 2:
        rows = len(fit.calibration[COMBINED])
        found.append(
            f"The {rows:,} calibration rows resemble their neighbours, and are worth about "
            f"{rows / dependence:,.0f} independent\nones. False alarms may be far from alpha."
        )
    if report.whole_input and report.ranked:
        found.append("AUROC and FPR95 count pixels or tokens. The other columns count inputs.")
    return found


def _worst_class(report: "Report") -> int | None:
    """The predicted class whose false alarms chance explains least, if it cannot explain them."""
    counts = report.class_counts.get(ID, {})
    rate = max(report.suite.alpha, report.measures.get(ID, {}).get("flagged", 0))
    chances = {c: scipy.stats.binom.sf(k - 1, rows, rate) for c, (k, rows) in counts.items()}
    unlikely = [label for label, chance in chances.items() if chance * len(counts) < 0.01]
    return min(unlikely, key=chances.__getitem__, default=None)


def _auroc(found: "Ranked") -> str:
    """An AUROC as text, with the longer side of its 95% interval as the margin."""
    margin = max(found.auroc - found.auroc_low, found.auroc_high - found.auroc)
    return f"{found.auroc:.3f}" + ("" if math.isnan(margin) else f" ±{margin:.3f}")


def _grid(header: list[str], lines: Iterable[list[str]]) -> Grid:
    """A grid of the header and the lines, without the empty columns."""
    columns = [column for column in zip(header, *lines, strict=True) if any(column[1:])]
    return [list(line) for line in zip(*columns, strict=True)]


def _aligned(grid: Grid) -> str:
    widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
    lines = [
        "  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]).rstrip()
        for first, *rest in grid
    ]
    return "\n".join(lines and [lines[0], "-" * len(lines[0]), *lines[1:]])
