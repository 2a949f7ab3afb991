"""How the user's step calls the model, as plain data that can be saved and repeated."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from lightning_ood.model.batches import (
    FORWARD_HINT,
    as_items,
    cloned,
    is_listed,
    is_text,
    parts_of,
    places_in,
    rows_in,
    usual_forward,
)

Part = dict[str, Any]
"""An argument: `{"at": path}` in the batch, a constant `{"value": ...}`, or the `{"items": [...]}`
or `{"entries": {...}}` of a container that the step built from such parts."""

LEFT_OUT: Part = {"value": None}


@dataclass
class Call:
    """The arguments of the module that a layout names as `called`. Labels are None in them."""

    args: list[Part] = field(default_factory=list)
    kwargs: dict[str, Part] = field(default_factory=dict)
    then: list[str] = field(default_factory=list)
    """Further modules, each of which takes the result of the one before."""

    @property
    def paths(self) -> list[str]:
        """The paths of the batch's parts that the call takes."""
        return _paths([*self.args, *self.kwargs.values()])

    def arguments(self, batch: Any) -> tuple[list, dict[str, Any]] | None:
        """The args and kwargs for this batch, or None if it has none of the call's paths."""
        places, paths = places_in(batch), self.paths
        if not any(path in places for path in paths):
            return None
        if lacking := [path for path in _paths(self.args) if path not in places]:
            raise ValueError(
                f"The step gives the model the items {paths} of its batch, and this batch lacks "
                f"{lacking}. Lay all data out alike, with or without labels. {FORWARD_HINT}"
            )
        return [_value(part, places) for part in self.args], _entries(self.kwargs, places)

    def require_unlabelled(self, batch: Any, targets: str) -> None:
        """Refuse to pass the model a last item that looks like classes, if `targets` is absent.

        Only a step without a loss leaves it unclear whether that item is the labels.
        """
        places, last = places_in(batch), str(len(as_items(batch)) - 1)
        found = places.get(last) if last in self.paths and targets not in places else None
        if isinstance(found, Tensor) and found.ndim == 1 and not found.is_floating_point():
            raise ValueError(
                f"The step gives the model item {last} of the batch, which may be the labels. If "
                f"it is, leave it out: {FORWARD_HINT} If not, pass `get_labels=lambda batch: None`."
            )

    def run(self, network: nn.Module, batch: Any) -> Any:
        if (arguments := self.arguments(batch)) is None:
            return usual_forward(network, batch)
        return network(*arguments[0], **arguments[1])


def _paths(parts: Iterable[Part]) -> list[str]:
    found: list[str] = []
    for part in parts:
        inner = part.get("items") or part.get("entries", {}).values()
        found += [part["at"]] if "at" in part else _paths(inner)
    return found


def _value(part: Part, places: Mapping[str, Any]) -> Any:
    if "items" in part:
        return [_value(each, places) for each in part["items"]]
    if "entries" in part:
        return _entries(part["entries"], places)
    if "value" in part:
        return part["value"]
    found = places[part["at"]]
    # Without its targets, an object detector's batch may be the list of images itself.
    is_one_image = part.get("listed") and isinstance(found, Tensor) and found.ndim == 3
    return places[""] if is_one_image else found


def _entries(parts: Mapping[str, Part], places: Mapping[str, Any]) -> dict[str, Any]:
    """The values of the entries that the batch has, as `**batch` would pass them."""
    present = (key for key, part in parts.items() if "at" not in part or part["at"] in places)
    return {key: _value(parts[key], places) for key in present}


class Chain(nn.Module):
    """Modules that a step calls one after another."""

    def __init__(self, parts: list[nn.Module]) -> None:
        super().__init__()
        self.parts = nn.ModuleList(parts)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        first, *others = self.parts
        result = first(*args, **kwargs)
        for part in others:
            result = part(result)
        return result


def network_of(modules: Mapping[str, nn.Module], called: str, call: Call | None) -> nn.Module:
    if call is None or not call.then:
        return modules[called]
    return Chain([modules[name] for name in (called, *call.then)])


class BatchParts:
    """Tells which arguments are parts of a batch, as they were when the step got it.

    Attributes:
        batch: A copy of the batch that the step cannot change.
    """

    def __init__(self, batch: Any) -> None:
        self.batch, self._rows = cloned(batch), rows_in(batch)
        self._live, self._before = places_in(batch), places_in(self.batch)
        self._ids = {id(each) for each in self._live.values()}

    def holds(self, value: Any) -> bool:
        return id(value) in self._ids

    def part(self, value: Any) -> Part | None:
        """Describe an argument as a `Part`, or None if the step computed or changed it."""
        if value is None or isinstance(value, bool | int | float | str):
            # An integer that equals the batch size probably varies with it, so it is no constant.
            return None if type(value) is int and value == self._rows > 1 else {"value": value}
        if isinstance(value, Tensor) and not self.holds(value):
            return None
        for path, live in self._live.items():
            is_copy = (is_text(live) or is_listed(live)) and isinstance(value, list | tuple)
            if (live is value or is_copy) and are_equal(value, self._before.get(path)):
                return {"at": path, "listed": True} if path and is_listed(live) else {"at": path}
        if type(value) in (list, tuple):
            items = [self.part(each) for each in value]
            return {"items": items} if all(items) else None
        if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
            entries = {key: self.part(each) for key, each in value.items()}
            return {"entries": entries} if all(entries.values()) else None
        return None


def are_equal(now: Any, before: Any) -> bool:
    if isinstance(now, Tensor):
        if not isinstance(before, Tensor) or now.layout != torch.strided or now.is_nested:
            return isinstance(before, Tensor)
        alike = (now.shape, now.dtype, now.device) == (before.shape, before.dtype, before.device)
        return alike and now.allclose(before, 0, 0, equal_nan=True)
    if is_text(now):
        return is_text(before) and list(now) == list(before)
    ours, theirs = parts_of(now), parts_of(before)
    return ours.keys() == theirs.keys() and all(are_equal(ours[key], theirs[key]) for key in ours)


def labels_by(
    get_labels: Callable[[Any], Any] | None, path: str | None
) -> Callable[[Any], Any] | None:
    """The user's `get_labels`, or else a function that reads the targets at `path`, if set."""
    if get_labels is not None or path is None:
        return get_labels
    return lambda batch: places_in(batch).get(path) if path else None
