"""Fitted detectors, scoring rows together."""

from collections.abc import Mapping
from copy import copy
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_ood.combination import Combination
from lightning_ood.detectors import Detector
from lightning_ood.detectors.catalogue import COMBINED
from lightning_ood.detectors.logits import Tempered
from lightning_ood.functional.calibration import fit_temperature
from lightning_ood.functional.numerics import exact, tiles
from lightning_ood.rows import Head, Rows
from lightning_ood.statistics.base import moved

OUTPUTS = ("features", "logits", "variances", "members")


class Fit(NamedTuple):
    """All that scoring needs. It never changes, so threads can share it."""

    detectors: dict[str, Detector]
    combination: Combination
    head: Head | None
    example: Rows
    """No rows, but the reference's columns, widths, precision and device."""

    @property
    def device(self) -> torch.device:
        return self.example.any_column.device

    @property
    def tuned(self) -> list[Tempered]:
        """The detectors whose temperature calibration is to fit."""
        return [d for d in self.detectors.values() if isinstance(d, Tempered) and d.fit_temperature]

    def to(self, device: torch.device | str) -> "Fit":
        detectors = {name: copy(detector) for name, detector in self.detectors.items()}
        for detector in detectors.values():
            vars(detector).update(moved(vars(detector), device))
        return Fit(detectors, *moved((self.combination, self.head, self.example), device))

    def only(self, name: str) -> "Fit":
        """With just the detectors that this score needs."""
        if name == COMBINED:
            return self
        detector = self.detectors[name]
        combination = Combination.plain([detector], self.device)
        return self._replace(detectors={name: detector}, combination=combination)

    def conform(self, rows: Rows) -> Rows:
        """Refuse rows that lack what the detectors were fitted with, and drop what they weren't."""
        spare = {"logits"} if self.head else set()
        if "logits" in rows and not any("features" in d.needs for d in self.detectors.values()):
            spare.add("features")
        for name, column in self.example.columns.items():
            if name not in rows and name not in spare:
                raise ValueError(f"The suite was fitted with `{name}=`, so it needs them here too.")
            shape = rows.columns.get(name, column).shape[1 : column.ndim]
            if shape != column.shape[1:]:
                raise ValueError(
                    f"`{name}` has rows of width {list(shape)}, but the suite was fitted on width "
                    f"{list(column.shape[1:])}. Pass the same layer of the same model."
                )
        return Rows(self.example.task, **rows.only(*self.example.columns, "labels").columns)

    @exact()
    def score(self, rows: Rows, *, checked: bool = False) -> dict[str, Tensor]:
        """Float32 scores by detector, on the rows' device.

        A non-finite row scores infinity. Rows that were `checked` to be finite skip that pass.
        """
        device, shape = rows.any_column.device, rows.any_column.shape
        rows = rows.pixels() if rows.task == "segmentation" else rows.only(*OUTPUTS)
        width = sum(column.shape[1:].numel() for column in self.example.columns.values())
        parts = [
            self._score(rows[tile], checked)
            for tile in tiles(rows.any_column.shape[0], width, 2**21)
        ]
        scores = torch.cat(parts, 1).to(device)
        if rows.task == "segmentation":
            scores = scores.unflatten(1, (shape[0], *shape[2:]))
        return dict(zip([*self.detectors, COMBINED], scores.unbind(), strict=True))

    def _score(self, rows: Rows, checked: bool) -> Tensor:
        rows = rows.to(self.device, self.example.any_column.dtype)
        finite = checked or rows.finite
        if any(set(d.needs) - {"features", "labels"} for d in self.detectors.values()):
            rows = rows.with_logits(self.head)
        scores = torch.stack([detector.score(rows).float() for detector in self.detectors.values()])
        scores = torch.where(~scores.isnan() & finite, scores, torch.inf)
        return torch.cat([scores, self.combination(scores)[None]])


def per_row(scores: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Scores as they are, and maps of scores as their mean."""
    return {name: s.flatten(1).mean(1) if s.ndim > 1 else s for name, s in scores.items()}


def tune_temperatures(
    fit: Fit, scores: Mapping[str, Tensor], rows: Rows
) -> tuple[Fit, Mapping[str, Tensor]]:
    """Fit temperatures on half of the calibration rows. Returns the other half's scores."""
    if not fit.tuned:
        return fit, scores
    rows = rows.to(fit.device).with_logits(fit.head)
    if "labels" not in rows or rows.task not in ("multiclass", "binary") or len(rows) < 8:
        raise ValueError(
            f"{fit.tuned[0].name!r} has `fit_temperature=True`, which needs a classifier and 8 or "
            "more calibration rows with `labels`."
        )
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0)).to(fit.device)
    tuning, kept = order.chunk(2)
    temperature = fit_temperature(rows.logits[tuning], rows.labels[tuning])
    fit = fit.to(fit.device)
    table = {name: scores[name].to(fit.device) for name in fit.detectors}
    for detector in fit.tuned:
        detector.temperature = temperature
        table[detector.name] = detector.score(rows).float()
    stacked = torch.stack(list(table.values()))
    combination = fit.combination
    if len(table) > 1:  # A new temperature changes a score's scale.
        counted = (combination.weights[:, 0] > 0).tolist()
        combination = Combination.fit(fit.detectors.values(), stacked[:, tuning], counted)
    table[COMBINED] = combination(stacked)
    return fit._replace(combination=combination), {name: s[kept] for name, s in table.items()}
