"""A report as printed text."""

import math
from collections.abc import Mapping

from lightning_ood.detectors.catalogue import COMBINED
from lightning_ood.engine.data import ID
from lightning_ood.engine.outcome import Outcome, Ranked


def printed(metrics: Mapping[str, Mapping[str, float]], outcome: Outcome, alpha: float) -> str:
    """Detectors by dataset, then what is known of each dataset as a whole."""
    counts = {name: len(scores[COMBINED]) for name, scores in outcome.scores.items()}
    cells = {
        (row.detector, name): _ranked(row) for name, rows in outcome.ranked.items() for row in rows
    }

    def line(label: str, template: str, *keys: str) -> list[str]:
        cells = [[each.get(key) for key in keys] for each in metrics.values()]
        return [label, *("" if None in values else template.format(*values) for values in cells)]

    detectors = dict.fromkeys(detector for detector, _ in cells)
    ranked = [[each, *(cells.get((each, name), "") for name in metrics)] for each in detectors]
    whole = [
        ["rows", *(f"{counts[name]:,}" if name in counts else "" for name in metrics)],
        line(f"flagged at alpha {alpha:g}", "{:.3f}", "flagged"),
        *_worst_class(outcome, metrics, alpha),
        line("drift p-value", "{:.2g}", "drift_p_value"),
        line("credibility", "{:.3f}", "creds"),
        line("selective risk (AURC)", "{:.3g}", f"{COMBINED}/aurc"),
    ]
    header = ["AUROC ±95% / FPR95" if ranked else "", *metrics]
    sections = [[row for row in rows if any(row[1:])] for rows in ([header], ranked, whole)]
    widths = [
        max(map(len, column))
        for column in zip(*(row for rows in sections for row in rows), strict=True)
    ]

    def aligned(row: list[str]) -> str:
        cells = (cell.rjust(width) for cell, width in zip(row[1:], widths[1:], strict=True))
        return "   ".join([row[0].ljust(widths[0]), *cells]).rstrip()

    rule = "-" * (sum(widths) + 3 * (len(widths) - 1))
    return f"\n{rule}\n".join("\n".join(map(aligned, rows)) for rows in sections if rows)


def _ranked(row: Ranked) -> str:
    """The margin is the longer side of the interval."""
    margin = max(row.auroc - row.auroc_low, row.auroc_high - row.auroc)
    known = "" if math.isnan(margin) else f" ±{margin:.3f}"
    return f"{row.auroc:.3f}{known} / {row.fpr95:.3f}"


def _worst_class(
    outcome: Outcome, metrics: Mapping[str, Mapping[str, float]], alpha: float
) -> list[list[str]]:
    """The class whose false alarms chance explains least, which a small one's often does."""
    if "flagged" not in metrics.get(ID, ()) or len(counts := outcome.counts_by_class(ID)) < 2:
        return []
    worst = max(counts, key=lambda c: (counts[c][0] - alpha * counts[c][1]) / counts[c][1] ** 0.5)
    flagged, rows = counts[worst]
    cell = f"{flagged / rows:.3f} of {rows:,}"
    return [[f"  in the worst class, {worst}", *(cell * (name == ID) for name in metrics)]]
