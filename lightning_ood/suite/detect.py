"""Running detectors over rows, and over the positions of a dense task's rows."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from lightning_ood.detectors import Detector
from lightning_ood.functional.numerics import tiles
from lightning_ood.rows import Head, Rows

Scores = dict[str, Tensor]


def detect(
    detectors: Collection[Detector], rows: Rows, head: Head | None, like: Rows, checked: bool
) -> Scores:
    """Each detector's scores, computed in tiles on the device and in the dtype of `like`."""

    def tiled(detectors: list[Detector], rows: Rows) -> Scores:
        width = sum(column.shape[1:].numel() for column in like.columns.values())
        places = tiles(rows.first_column.shape[0], width, 2**21) if detectors else []
        if len(places) == 1:
            return _detect(detectors, rows.to(like.device, like.dtype), head, checked)
        parts = [tiled(detectors, rows[tile]) for tile in places]
        return {d.name: torch.cat([part[d.name] for part in parts]) for d in detectors}

    if not rows.task.dense:
        return tiled(list(detectors), rows.outputs())
    maps = tiled([each for each in detectors if each.view is None], rows.pixels())
    shape = rows.logits.shape[0], *rows.logits.shape[2:]
    scores = tiled([each for each in detectors if each.view is not None], rows.outputs())
    return {name: _filled(each.view(shape), rows) for name, each in maps.items()} | scores


def _filled(scores: Tensor, rows: Rows) -> Tensor:
    """Fill padded positions with the mean of the row's real tokens, so padding moves no mean."""
    if "real" not in rows:
        return scores
    total = scores.where(rows.real, 0).sum(1, keepdim=True)
    return scores.where(rows.real, total / rows.real.sum(1, keepdim=True).clamp_min(1))


def _detect(detectors: list[Detector], rows: Rows, head: Head | None, checked: bool) -> Scores:
    finite = checked or rows.finite
    if any(set(detector.needs) - {"features", "labels"} for detector in detectors):
        rows = rows.with_logits(head)
    table = [detector.score(rows.view(detector.view)).float() for detector in detectors]
    for detector, scores in zip(detectors, table, strict=True):
        if scores.shape != rows.first_column.shape[:1]:
            raise ValueError(
                f"{detector.name!r} must give one score a row, but gave shape "
                f"{list(scores.shape)} for {len(rows)} rows."
            )
    stacked = torch.stack(table)
    stacked = stacked.where(~stacked.isnan() & finite, torch.inf)
    return dict(zip((detector.name for detector in detectors), stacked.unbind(), strict=True))


def per_row(scores: Mapping[str, Tensor]) -> Scores:
    """One score for each row: a score map becomes its mean."""
    return {name: s.flatten(1).mean(1) if s.ndim > 1 else s for name, s in scores.items()}
