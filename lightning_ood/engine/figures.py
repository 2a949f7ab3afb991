"""A report's figures, each with its tag. They are drawn only as they are asked for."""

from collections.abc import Iterator

import torch
from matplotlib.figure import Figure
from torch import Tensor

from lightning_ood.detectors.catalogue import COMBINED
from lightning_ood.engine.report import Report
from lightning_ood.engine.results import PREDICTION
from lightning_ood.functional import risk_coverage_curve
from lightning_ood.plots.scores import (
    histograms_figure,
    images_figure,
    risk_coverage_figure,
    roc_figure,
)
from lightning_ood.suite.explanation import explanation
from lightning_ood.suite.suite import DetectorSuite, fit_of
from lightning_ood.suite.threshold import Threshold

Figures = Iterator[tuple[str, Figure]]


def evaluation_figures(report: Report) -> Figures:
    if report.scores:
        yield "scores", histograms_figure(report.scores, _thresholds(report.suite))
    if report.rankings:
        yield "roc", roc_figure(report.rankings)
    if report.selective:
        yield "id/risk_coverage", risk_coverage_figure(risk_coverage_curve(*report.selective))[0]
    for name, result in report.credibility.items():
        yield f"{name}/creds_curves", result.plot_curves()
        yield f"{name}/creds_features", result.plot_features()
    for name, found in report.datasets.items():
        if worst := found.pictures:
            places = torch.searchsorted(report.ids[name], worst.ids)
            captions = _captions(report, name, places)
            tag = "most_ood" if worst.maps is None else "score_maps"
            title = f"{name}: the highest combined scores"
            yield f"{name}/{tag}", images_figure(worst.images, captions, title, worst.maps)


def _captions(report: Report, dataset: str, rows: Tensor) -> list[str]:
    """Each row's number, predicted class and cause."""
    scores, details = (
        {name: column[rows] for name, column in each[dataset].items()}
        for each in (report.scores, report.outcome.details)
    )
    found = explanation(fit_of(report.suite), scores, details)
    captions = []
    for place, row in enumerate(rows.tolist()):
        parts = [f"row {row}", *([found["cause"][place]] if "cause" in found else [])]
        if PREDICTION in found:
            word = "predicts" if details[PREDICTION].is_floating_point() else "class"
            parts.insert(1, f"{word} {found[PREDICTION][place]:.4g}")
        captions.append("\n".join(parts))
    return captions


def training_figures(suite: DetectorSuite) -> Figures:
    if suite.profile:
        yield "creds_heatmap", suite.profile.plot_heatmap()


def _thresholds(suite: DetectorSuite) -> dict[str, float]:
    """The score above which a row is flagged, unless that depends on its class."""
    if suite.per_class or not fit_of(suite).can_flag_at(suite.alpha):
        return {}
    level = float(Threshold.of(fit_of(suite), suite.alpha, suite.confidence).levels)
    above = max(1, int(level * (len(suite.calibration[COMBINED]) + 1)))
    return {name: float(scores[-above]) for name, scores in suite.calibration.items()}
