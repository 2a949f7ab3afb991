"""A fit as the plain tree that `storage` writes, and back."""

from collections.abc import Iterable
from typing import Any

from lightning_ood.combination import Combination
from lightning_ood.detectors import CATALOGUE, Detector
from lightning_ood.rows import Head, Rows, Task
from lightning_ood.scoring import Fit

OwnDetectors = Iterable[Detector | type[Detector] | str]


def _kind(kind: type[Detector]) -> str:
    """A built-in detector's name, or the name of a user's class. It is only ever looked up."""
    return kind.default_name() if kind in CATALOGUE.values() else f"class {kind.__name__}"


def of_detectors(detectors: Iterable[Detector]) -> list[dict[str, Any]]:
    return [{"kind": _kind(type(each)), "attributes": vars(each)} for each in detectors]


def to_detectors(saved: list[dict[str, Any]], own: OwnDetectors) -> list[Detector]:
    classes = [type(each) if isinstance(each, Detector) else each for each in own]
    kinds = CATALOGUE | {_kind(each): each for each in classes if isinstance(each, type)}
    detectors = []
    for entry in saved:
        if entry["kind"] not in kinds:
            raise ValueError(
                f"The file's detector {entry['attributes'].get('name')!r} ({entry['kind']}) is not "
                "built in, and a file never imports code. Pass its class in `detectors=[...]`."
            )
        detector = object.__new__(kinds[entry["kind"]])
        vars(detector).update(entry["attributes"])
        detectors.append(detector)
    return detectors


def of_fit(fit: Fit) -> dict[str, Any]:
    return {
        "detectors": of_detectors(fit.detectors.values()),
        "combination": fit.combination._asdict(),
        "head": fit.head and fit.head._asdict(),
        "example": fit.example.columns,
    }


def to_fit(saved: dict[str, Any], task: Task, own: OwnDetectors) -> Fit:
    return Fit(
        {detector.name: detector for detector in to_detectors(saved["detectors"], own)},
        Combination(**saved["combination"]),
        saved["head"] and Head(**saved["head"]),
        Rows(task, **saved["example"]),
    )
