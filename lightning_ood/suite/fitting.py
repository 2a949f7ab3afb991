"""From reference rows to fitted detectors."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_ood import distributed
from lightning_ood.detectors import Detector, ProbingDetector
from lightning_ood.detectors.catalogue import require_needs, resolve
from lightning_ood.detectors.probing import OF_THE_MODEL, ExtraScore
from lightning_ood.functional.numerics import exact
from lightning_ood.rows import Head, Rows
from lightning_ood.statistics import Statistic
from lightning_ood.statistics.reference import Place, Reference
from lightning_ood.suite.combine import Combiner, MeanOfScores, fit_combiner
from lightning_ood.suite.defaults import default_detectors
from lightning_ood.suite.detect import detect, per_row
from lightning_ood.suite.fit import Fallback, Fit
from lightning_ood.suite.own import as_on_rank_0, fitted_copy, is_own

_MOST_EXACT_VALUES = 3_000_000


class Recipe(NamedTuple):
    """What a suite is to be made of."""

    detectors: list[Detector] | None
    """None stands for the default."""
    rule: Combiner
    input_leads: bool = True
    """The argument of that name to `default_detectors`."""
    extra_scores: tuple[str, ...] = ()
    """The names of the user's extra scores, each of which becomes a further detector."""


def choose(recipe: Recipe, rows: Rows, has_head: bool) -> list[Detector]:
    """The recipe's detectors, or the default ones. Raises if the rows lack what they need."""
    available = set(rows.columns)
    if has_head and rows.task.has_logits:
        available |= {"head", "logits"}
    if "logits" in available and rows.task.softmax:
        available.add("softmax")
    detectors = recipe.detectors or default_detectors(rows, available, recipe.input_leads)
    if recipe.extra_scores:
        detectors = resolve([*detectors, *(ExtraScore(name=name) for name in recipe.extra_scores)])
    for each in detectors:
        if isinstance(each, ProbingDetector) and not rows.views_in(str(each.view)):
            raise ValueError(
                f"The detector {each.name!r} needs the model itself, and not only its features. "
                "Give it to `GuardedModel.fit` or `OODCallback`."
            )
        if each.view is not None and not rows.views_in(each.view):
            raise ValueError(f"{each.name!r} reads a view, so pass `views={{{each.view!r}: ...}}`.")
        require_needs([each], available | OF_THE_MODEL | rows.view(each.view).columns.keys())
    return detectors


@exact()
def add_rows(
    reference: Reference | None, recipe: Recipe, rows: Rows, head: Head | None
) -> Reference:
    """Add to the reference, or start one. The head may still be given later, at the fit."""
    if head is not None:
        _require_matching(head, rows)
    if reference is None:
        # The default set depends on the head, so until that is known, prepare for either.
        detectors = choose(recipe, rows, has_head="features" in rows)
        if recipe.detectors is None and head is None:
            detectors += choose(recipe, rows, has_head=False)
        statistics = {
            _place(detector, name, each): each
            for detector in detectors
            for name, each in detector.statistics().items()
        }
        reference = Reference(statistics, rows, hold_out=len(detectors) > 1)
    reference.update(rows, head)
    return reference


def _place(detector: Detector, name: str, statistic: Statistic) -> Place:
    """A statistic's key in the reference. Detectors share it only if it is `shareable`."""
    owner = None if statistic.shareable else (detector.name, name)
    return detector.view, (statistic.key, owner)


def _require_matching(head: Head, rows: Rows) -> None:
    if "features" not in rows or rows.features.shape[1] != head.weight.shape[1]:
        found = rows.features.shape[1] if "features" in rows else "none"
        raise ValueError(
            f"`head` takes {head.weight.shape[1]} features, but `features` has {found}. "
            "Pass the features that enter the head, or leave the head out."
        )


@exact()
def fit_reference(reference: Reference | None, recipe: Recipe, head: Head | None) -> Fit:
    """Fit on the rows of all ranks, each of which must call this."""
    device = reference.example.device if reference else head.weight.device if head else "cpu"
    reference = distributed.merged(reference, torch.device(device))
    if reference is None:
        raise ValueError("There are no rows to fit on. Pass `features`, or `update` first.")
    with distributed.together():
        fit = _fit(reference, recipe, head or reference.head)
    if distributed.world_size() > 1 and (own := [*filter(is_own, fit.detectors.values())]):
        # Users' detectors may train differently on each rank, and so may the combiners over them.
        rules = [fit.combiner, fit.fallback.combiner] if fit.fallback else [fit.combiner]
        as_on_rank_0([*own, *rules], fit.device)
    return fit


def _fit(reference: Reference, recipe: Recipe, head: Head | None) -> Fit:
    """Fit the detectors, and the combiners on trial detectors' scores for held-out rows."""
    example = reference.example
    if head is not None:
        _require_matching(head, example)
        head = head.to(example.device, example.dtype)
        if "logits" in example:  # Drop a head that does not reproduce the model's real logits.
            factor = head.factor_to(example.features, example.logits)
            head = None if factor is None else head.scaled(factor)
    detectors = choose(recipe, example, head is not None)
    held_out, scores = reference.finish(head), dict[str, Tensor]()
    if held_out is not None and len(held_out) >= 4:
        held_out = held_out.with_logits(head)
        for detector in detectors:  # One at a time, as each may hold a large bank.
            trial = _fitted(detector, reference, head)
            if trial.suits(held_out.view(trial.view)):
                scores |= detect([trial], held_out, head, example, checked=True)
    reference.release()
    detectors = [_fitted(detector, reference, head) for detector in detectors]
    if recipe.detectors is None:
        _shorten(detectors)
    example = example.with_logits(head).outputs()
    parts = (example.views_in(each.view) for each in detectors if each.view is not None)
    viewed = {name: view for each in parts for name, view in each.items()}
    own = [each for each in detectors if each.view is None]
    # Each pixel's scores are joined by their mean, which is far cheaper.
    rule = MeanOfScores() if example.task.dense else recipe.rule
    pixels = {name: each.flatten() for name, each in scores.items()}
    without_views = fit_combiner(rule, own, pixels, example.device) if own else None
    combiner = without_views
    if viewed or combiner is None:
        combiner = fit_combiner(recipe.rule, detectors, per_row(scores), example.device)
    return Fit(
        detectors={detector.name: detector for detector in detectors},
        head=head,
        example=_without_rows(example.replace(views=viewed)),
        combiner=combiner,
        calibration={},
        traits={},
        seen=reference.seen.tables(),
        names=reference.names,
        fallback=Fallback.uncalibrated(without_views) if viewed and without_views else None,
    )


def _shorten(detectors: list[Detector]) -> None:
    """If the `bulk` tensors are large, round them to float16 values, which halves their file."""
    places = [(detector, name) for detector in detectors for name in detector.bulk]
    if sum(getattr(*place).numel() for place in places) > _MOST_EXACT_VALUES:
        for detector, name in places:
            if (values := getattr(detector, name)).dtype == torch.float32:
                rounded = values.half().float()
                if (rounded - values).norm() < 1e-3 * values.norm():  # Within float16's range.
                    setattr(detector, name, rounded)


def _without_rows(rows: Rows) -> Rows:
    """Empty rows with the same columns. Logit maps lose their positions, as sizes may vary."""
    empty = rows[:0].clone()
    if not rows.task.dense:
        return empty
    real = empty.real.flatten() if "real" in empty else None
    return empty.replace(logits=empty.pixels().logits, real=real)


def _fitted(detector: Detector, reference: Reference, head: Head | None) -> Detector:
    arguments: dict[str, object] = {
        name: reference.statistics[_place(detector, name, wish)]
        for name, wish in detector.statistics().items()
    }
    arguments |= {"head": head} if "head" in detector.needs else {}
    return fitted_copy(detector, arguments, reference.example)
