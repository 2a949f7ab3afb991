"""Ranking each OOD set against the ID rows, for a report."""

import math
from collections.abc import Mapping
from statistics import fmean

import torch

from lightning_ood.data.sources import UNKNOWN
from lightning_ood.detectors.catalogue import COMBINED
from lightning_ood.engine.results import DatasetResults, RowResults
from lightning_ood.functional.binned import ScoreHistogram
from lightning_ood.functional.intervals import ranking_interval
from lightning_ood.functional.ranking import Ranking, SortedScores
from lightning_ood.report.report import Ranked, Report
from lightning_ood.rows import ID

_NO_INTERVAL = math.nan, math.nan


def add_rankings(
    report: Report,
    datasets: Mapping[str, DatasetResults],
    counted: Mapping[str, RowResults],
    input_name: str,
) -> None:
    """Add AUROC and FPR95 for each dataset but ID, and for each score.

    Score maps are ranked by pixel, and `combined` also by whole input.
    """
    if not len(counted.get(ID, ())):
        return
    usual, pixels = counted[ID].scores, datasets[ID].pixels
    if pixels:
        report.whole_input = [f"{COMBINED}_per_{input_name}"]
        if _has_marked(pixels):
            report.rankings[UNKNOWN] = {score: each.ranking() for score, each in pixels.items()}
    for name in (each for each in datasets if each != ID):
        rankings = _of_pixels(pixels, datasets[name].pixels) if pixels else {}
        for score, values in counted[name].scores.items() if len(counted[name]) else ():
            if score not in pixels or score == COMBINED:
                key = report.whole_input[0] if score in pixels else score
                rankings[key] = SortedScores(usual[score], values).ranking()
        if rankings:
            report.rankings[name] = rankings
    for name, rankings in report.rankings.items():
        for score, ranking in rankings.items():
            # The pixels of one image are not the independent rows that an interval assumes.
            low, high = map(float, _NO_INTERVAL if score in pixels else ranking_interval(ranking))
            area, fpr95 = float(ranking.auroc()), float(ranking.fpr_at_tpr(0.95))
            _add(report, Ranked(name, _group_of(name), score, area, low, high, fpr95))


def add_group_means(report: Report, sets: list[str]) -> None:
    """Add each group's mean metrics, in which its sets have equal weight, as in OpenOOD."""
    for group in dict.fromkeys(filter(None, map(_group_of, sets))):
        if group in report.measures:
            continue
        members = [name for name in sets if _group_of(name) == group]
        for score in report.ranked[members[0]]:
            found = [report.ranked[name].get(score) for name in members]
            if len(ranked := [each for each in found if each]) == len(members):
                area, fpr95 = fmean(r.auroc for r in ranked), fmean(r.fpr95 for r in ranked)
                _add(report, Ranked(group, "", score, area, *_NO_INTERVAL, fpr95))
        if all("flagged" in report.measures[name] for name in members):
            shares = (report.measures[name]["flagged"] for name in members)
            report.measures[group]["flagged"] = fmean(shares)


def _group_of(name: str) -> str:
    """The group of a dataset named `group/member`, or an empty string."""
    return name.partition("/")[0] if "/" in name else ""


def _add(report: Report, found: Ranked) -> None:
    report.ranked.setdefault(found.dataset, {})[found.detector] = found
    measures = report.measures.setdefault(found.dataset, {})
    measures |= {f"{found.detector}/auroc": found.auroc, f"{found.detector}/fpr95": found.fpr95}


def _has_marked(pixels: Mapping[str, ScoreHistogram]) -> bool:
    """Whether any pixel has `ood_label`."""
    return bool(pixels[COMBINED].counts[1].any())


def _of_pixels(
    inside: Mapping[str, ScoreHistogram], other: Mapping[str, ScoreHistogram]
) -> dict[str, Ranking]:
    """Rank `other`'s OOD pixels against all ID pixels. If none has `ood_label`, all are OOD."""
    rankings = {}
    for score, (counts, span) in other.items():
        own = ScoreHistogram(counts if _has_marked(other) else counts.flip(0), span)
        unmarked = inside[score]._replace(counts=inside[score].counts * torch.tensor([[1], [0]]))
        rankings[score] = own.merged(unmarked).ranking()
    return rankings
