"""What a suite's file holds, in the present format version.

A change to these types, or to a built-in detector's or combiner's attributes, needs a new version
in `migrations.py`.
"""

from collections.abc import Iterable, Mapping
from typing import Any, TypedDict, TypeVar

from torch import Tensor

from lightning_ood.detectors import Detector
from lightning_ood.detectors.catalogue import BUILT_IN
from lightning_ood.detectors.component import Component
from lightning_ood.detectors.probing import ExtraScore
from lightning_ood.rows import Head, Rows
from lightning_ood.suite.combine import COMBINERS, Combiner
from lightning_ood.suite.fit import Fallback, Fit, Traits
from lightning_ood.suite.own import restore_modules, without_modules
from lightning_ood.suite.tuning import Nearness, Tuned
from lightning_ood.tasks import Task

C = TypeVar("C", bound=Component)

_DETECTORS = BUILT_IN | {kind.default_name(): kind for kind in (Nearness, ExtraScore)}
_COMBINERS = COMBINERS | {Tuned.default_name(): Tuned}

OwnClasses = Iterable[Component | type[Component] | str]
"""The user's own detectors and combiners, as classes or instances. Strings are ignored."""


class SavedComponent(TypedDict):
    kind: str
    """A built-in's name, or `class Name` for a user's class. It is looked up, never imported."""
    state: dict[str, Any]


SavedTraits = Mapping[str, tuple[float, Tensor, Tensor | None]]


class SavedFit(TypedDict):
    detectors: list[SavedComponent]
    head: dict[str, Tensor] | None
    example: dict[str, Tensor]
    views: dict[str, Tensor]
    combiner: SavedComponent
    calibration: list[tuple[str, Tensor]]
    traits: SavedTraits
    seen: dict[str, Tensor]
    names: dict[str, list[str]]
    fallback: tuple[SavedComponent, list[tuple[str, Tensor]], SavedTraits] | None


class Provenance(TypedDict):
    """The model and data that a fit came from. A fit on bare features has no provenance."""

    layout: dict[str, Any]
    """The fields of `model.layout.Layout`."""
    weights: dict[str, str]
    token: str
    """An id shared by the fits that one callback made from the same data."""
    trained: bool
    """Whether the run that trained these weights made the fit."""
    time: float
    left_out: dict[str, float | None] | None
    """`ood_label` and `ignore_index`, unless the file is older than this record."""
    data: list[str]
    """Digests of the data, where a job that did not train took it from its DataModule."""


class SavedSuite(TypedDict):
    alpha: float
    confidence: float | None
    per_class: bool
    task: str
    wanted: list[SavedComponent] | None
    """The detectors as the user gave them, before any fit. None stands for the default."""
    rule: SavedComponent
    """The combiner as the user gave it, before any fit."""
    fit: SavedFit
    profile: dict[str, Any] | None
    provenance: Provenance | None


def _kind(kind: type[Component]) -> str:
    built_in = kind in _DETECTORS.values() or kind in _COMBINERS.values()
    return kind.default_name() if built_in else f"class {kind.__name__}"


def save_component(component: Component) -> SavedComponent:
    state = without_modules(component.state())
    if isinstance(component, Tuned):
        state["untuned"] = save_component(component.untuned)
    return {"kind": _kind(type(component)), "state": state}


def _load(saved: SavedComponent, built_in: Mapping[str, type[C]], own: OwnClasses) -> C:
    classes = [type(each) if isinstance(each, Component) else each for each in own]
    kinds: dict[str, Any] = {_kind(each): each for each in classes if isinstance(each, type)}
    if (kind := (kinds | dict(built_in)).get(saved["kind"])) is None:
        raise ValueError(
            f"The file holds {saved['state'].get('name', 'a combiner')!r} ({saved['kind']}), which "
            "is not built in, and a file never imports code. Pass its class in `detectors=[...]`."
        )
    component = kind.from_state(saved["state"])
    name = saved["state"].get("name")
    given = (x for x in own if type(x) is kind and getattr(x, "name", None) in (name, "", None))
    restore_modules(component, next(given, None))
    return component


def load_detectors(saved: list[SavedComponent], own: OwnClasses) -> list[Detector]:
    return [_load(each, _DETECTORS, own) for each in saved]


def load_combiner(saved: SavedComponent, own: OwnClasses) -> Combiner:
    if isinstance(rule := _load(saved, _COMBINERS, own), Tuned):
        rule.untuned = load_combiner(saved["state"]["untuned"], own)
    return rule


def save_fit(fit: Fit) -> SavedFit:
    fallback = fit.fallback
    return {
        "detectors": [save_component(each) for each in fit.detectors.values()],
        "head": fit.head._asdict() if fit.head else None,
        "example": fit.example.replace(views={}).columns,
        "views": fit.example.views,
        "combiner": save_component(fit.combiner),
        "calibration": list(fit.calibration.items()),
        "traits": fit.traits,
        "names": fit.names,
        "seen": fit.seen,
        "fallback": fallback
        and (
            save_component(fallback.combiner),
            list(fallback.calibration.items()),
            fallback.traits,
        ),
    }


def _load_traits(saved: SavedTraits) -> dict[str, Traits]:
    return {name: Traits(*each) for name, each in saved.items()}


def load_fit(saved: SavedFit, task: Task, own: OwnClasses) -> Fit:
    fallback = saved["fallback"]
    return Fit(
        detectors={each.name: each for each in load_detectors(saved["detectors"], own)},
        head=Head(**saved["head"]) if saved["head"] else None,
        example=Rows(task, **saved["example"], views=saved["views"]),
        combiner=load_combiner(saved["combiner"], own),
        calibration=dict(saved["calibration"]),
        traits=_load_traits(saved["traits"]),
        names=saved["names"],
        seen=saved["seen"],
        fallback=fallback
        and Fallback(load_combiner(fallback[0], own), dict(fallback[1]), _load_traits(fallback[2])),
    )
