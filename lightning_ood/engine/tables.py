"""A report as printed text, and as columns."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from lightning_ood.detectors.catalogue import COMBINED
from lightning_ood.suite.suite import DetectorSuite, fit_of


def summary(
    metrics: Mapping[str, Mapping[str, float]], counts: Mapping[str, int], alpha: float
) -> str:
    """Detectors by dataset, then what is known of each dataset as a whole."""

    def line(label: str, template: str, *keys: str) -> list[str]:
        cells = [[each.get(key) for key in keys] for each in metrics.values()]
        return [label, *("" if None in values else template.format(*values) for values in cells)]

    keys = dict.fromkeys(key for each in metrics.values() for key in each)
    names = [key.removesuffix("/auroc") for key in keys if key.endswith("/auroc")]
    ranked = [line(name, "{:.3f} / {:.3f}", f"{name}/auroc", f"{name}/fpr95") for name in names]
    whole = [
        ["rows", *(f"{counts[name]:,}" if name in counts else "" for name in metrics)],
        line(f"flagged at alpha {alpha:g}", "{:.3f}", "flagged"),
        line("drift p-value", "{:.2g}", "drift_p_value"),
        line("credibility", "{:.3f}", "creds"),
        line("selective risk (AURC)", "{:.3g}", f"{COMBINED}/aurc"),
    ]
    header = ["AUROC / FPR95" if ranked else "", *metrics]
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


def columns(
    scores: Mapping[str, Mapping[str, Tensor]], p_values: Mapping[str, Tensor], suite: DetectorSuite
) -> dict[str, np.ndarray]:
    """One entry for each row of each dataset."""
    counts = [len(each[COMBINED]) for each in scores.values()]
    table = {
        "dataset": np.repeat(np.array(list(scores), dtype=object), counts),
        "row": np.concatenate([np.arange(count) for count in counts]),
    }
    for detector in next(iter(scores.values())):
        table[detector] = np.concatenate([each[detector] for each in scores.values()])
    if p_values:
        table["p_value"] = np.concatenate([p_values[name] for name in scores])
        if fit_of(suite).can_flag_at(suite.alpha):
            table["is_ood"] = table["p_value"] <= suite.alpha
    return table
