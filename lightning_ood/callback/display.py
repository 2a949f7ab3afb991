"""A report as a printed table, and as figures in TensorBoard."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from torch import Tensor

from lightning_ood.callback.reporting import Report
from lightning_ood.callback.running import boards
from lightning_ood.detectors.catalogue import COMBINED
from lightning_ood.functional import risk_coverage_curve
from lightning_ood.plots.scores import (
    histograms_figure,
    images_figure,
    risk_coverage_figure,
    roc_figure,
)


def table(report: Report) -> str:
    """Detectors by dataset, then what is known of each dataset as a whole."""
    metrics = report.metrics

    def line(label: str, template: str, *keys: str) -> list[str]:
        cells = [[each.get(key) for key in keys] for each in metrics.values()]
        return [label, *("" if None in values else template.format(*values) for values in cells)]

    ranked = [
        line(name, "{:.3f} / {:.3f}", f"{name}/auroc", f"{name}/fpr95")
        for name in (*report.suite.detectors, COMBINED)
    ]
    whole = [
        [
            "rows",
            *(f"{len(report.datasets[n]):,}" if n in report.datasets else "" for n in metrics),
        ],
        line(f"flagged at alpha {report.suite.alpha:g}", "{:.3f}", "flagged"),
        line("drift p-value", "{:.2g}", "drift_p_value"),
        line("credibility", "{:.3f}", "creds"),
        line("selective risk (AURC)", "{:.3g}", f"{COMBINED}/aurc"),
    ]
    header = ["AUROC / FPR95" if report.rankings else "", *metrics]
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
    scores: Mapping[str, Mapping[str, Tensor]], p_values: Mapping[str, Tensor], alpha: float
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
        table["is_ood"] = table["p_value"] <= alpha
    return table


def show(trainer: Any, prefix: str, figures: Iterator[tuple[str, Figure]]) -> None:
    """Figures are drawn only if a TensorBoard logger will take them."""
    if loggers := boards(trainer) if trainer.is_global_zero else []:
        for tag, figure in figures:
            for logger in loggers:
                logger.experiment.add_figure(f"{prefix}/{tag}", figure, trainer.global_step)


def evaluation_figures(report: Report) -> Iterator[tuple[str, Figure]]:
    if report.scores:
        yield "scores", histograms_figure(report.scores, _thresholds(report))
    if report.rankings:
        yield "roc", roc_figure(report.rankings)
    if report.selective:
        yield "id/risk_coverage", risk_coverage_figure(risk_coverage_curve(*report.selective))[0]
    for name, result in report.credibility.items():
        yield f"{name}/creds_curves", result.plot_curves()
        yield f"{name}/creds_features", result.plot_features()
    for name, found in report.datasets.items():
        for worst in found.pictures:
            captions = [f"{score:.2f}" for score in worst.columns["scores"][:, -1]]
            maps, title = worst.columns.get("maps"), f"{name}: the highest combined scores"
            tag = "most_ood" if maps is None else "score_maps"
            yield f"{name}/{tag}", images_figure(worst.columns["pictures"], captions, title, maps)


def training_figures(report: Report) -> Iterator[tuple[str, Figure]]:
    if report.suite.profile:
        yield "creds_heatmap", report.suite.profile.plot_heatmap()


def _thresholds(report: Report) -> dict[str, float]:
    """The score above which a row is flagged."""
    if report.alpha is None:
        return {}
    calibration = report.suite.calibration
    above = max(1, int(report.alpha * (len(calibration[COMBINED]) + 1)))
    return {name: float(scores[-above]) for name, scores in calibration.items()}
