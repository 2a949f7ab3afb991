"""From reference rows to fitted detectors."""

from copy import copy

import torch
from torch import Tensor

from lightning_ood.combination import Combination
from lightning_ood.detectors import Detector
from lightning_ood.detectors.catalogue import availability, default_detectors, require_needs
from lightning_ood.rows import Head, Rows
from lightning_ood.scoring import OUTPUTS, Fit
from lightning_ood.statistics.reference import Reference
from lightning_ood.statistics.sampling import scramble

_PIXELS_PER_IMAGE = 256


def choose(wanted: list[Detector] | None, rows: Rows, has_head: bool) -> list[Detector]:
    """The wanted detectors if such rows can serve them, or else the default set."""
    available = availability(rows.columns, rows.task, has_head)
    detectors = wanted or default_detectors(rows.task, available)
    require_needs(detectors, available)
    return detectors


def add_rows(
    reference: Reference | None, wanted: list[Detector] | None, rows: Rows, head: Head | None
) -> Reference:
    """Add to the reference, or start one. The head may still be given later, at the fit."""
    if rows.task == "segmentation":
        rows = _some_pixels(rows)
    if head is not None:
        require_matching(head, rows)
    if reference is None:
        # The default set depends on the head, so until that is known, prepare for either.
        detectors = choose(wanted, rows, has_head="features" in rows)
        if wanted is None and head is None:
            detectors += choose(None, rows, has_head=False)
        statistics = [each for detector in detectors for each in detector.statistics().values()]
        reference = Reference(statistics, rows, hold_out=len(detectors) > 1)
    reference.update(rows, head)
    return reference


def _some_pixels(rows: Rows) -> Rows:
    if "logits" not in rows:
        raise ValueError("Segmentation needs `logits=`, of shape [rows, classes, ...].")
    logits = rows.logits.flatten(2)
    places = torch.arange(min(_PIXELS_PER_IMAGE, logits.shape[2]), device=logits.device)
    # The golden ratio spreads the pixels evenly, and in step with no image's width.
    chosen = (places * 0.6180339887 % 1 * logits.shape[2]).long()
    ids = (scramble(rows.ids)[:, None] + places).flatten() if "ids" in rows else None
    pixels = Rows(rows.task, logits=logits[:, :, chosen]).pixels().replace(ids=ids)
    return (
        pixels[rows.columns["usable"].flatten(1)[:, chosen].flatten()]
        if "usable" in rows
        else pixels
    )


def require_matching(head: Head, rows: Rows) -> None:
    if "features" not in rows or rows.features.shape[1] != head.weight.shape[1]:
        found = rows.features.shape[1] if "features" in rows else "none"
        raise ValueError(
            f"`head` takes {head.weight.shape[1]} features, but `features` has {found}. "
            "Pass the features that enter the head, or leave the head out."
        )


def fit_detectors(reference: Reference, wanted: list[Detector] | None, head: Head | None) -> Fit:
    example = reference.example
    if head is not None:
        require_matching(head, example)
        head = head.to(example.features.device, example.features.dtype)
        if "logits" in example:  # The model's real logits outrank a head that does not give them.
            factor = head.factor_to(example.features, example.logits)
            head = None if factor is None else head.scaled(factor)
    detectors = choose(wanted, example, head is not None)
    held_out = reference.finish(head)
    combination = Combination.plain(detectors, example.any_column.device)
    if held_out is not None and len(held_out) >= 4:
        combination = _standardise(detectors, reference, head, held_out.with_logits(head))
    reference.release()
    fitted = {detector.name: _fitted(detector, reference, head) for detector in detectors}
    return Fit(fitted, combination, head, example[:0].with_logits(head).only(*OUTPUTS).clone())


def _standardise(
    detectors: list[Detector], reference: Reference, head: Head | None, held_out: Rows
) -> Combination:
    scores, suits = [], []
    for detector in detectors:
        trial = _fitted(detector, reference, head)
        scores.append(trial.score(held_out).double())
        suits.append(trial.suits(held_out))
        if scores[-1].shape != (len(held_out),):
            raise ValueError(
                f"{detector.name!r} must give one score a row, but gave shape "
                f"{list(scores[-1].shape)} for {len(held_out)} rows."
            )
    return Combination.fit(detectors, torch.stack(scores), suits)


def _fitted(detector: Detector, reference: Reference, head: Head | None) -> Detector:
    arguments: dict[str, object] = {
        name: reference.statistics[wish.key] for name, wish in detector.statistics().items()
    }
    detector = copy(detector)
    detector.fit(**arguments, **({"head": head} if "head" in detector.needs else {}))
    dtype = reference.example.any_column.dtype
    for name, value in vars(detector).items():
        if isinstance(value, Tensor) and value.is_floating_point():
            setattr(detector, name, value.to(dtype))
    return detector
