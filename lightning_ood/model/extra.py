"""Support for `extra_scores`: the batch that each function gets, and a digest of its code."""

import hashlib
from collections import namedtuple
from collections.abc import Callable, Mapping
from copy import copy
from functools import partial
from inspect import getclosurevars
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from torch import Tensor, nn

from lightning_ood.model.batches import (
    as_items,
    by_parameter,
    is_graph,
    is_listed,
    is_text,
    last_key,
    parts_of,
    places_in,
    tensors_in,
)
from lightning_ood.model.call import LEFT_OUT, Part, are_equal

ExtraScores = Mapping[str, Callable[[Any, Any], Any]]


class Arguments(NamedTuple):
    """The arguments of a call to the guard, which stand in for a batch."""

    args: tuple
    kwargs: dict[str, Any]

    def places(self, module: nn.Module) -> dict[str, Any]:
        """The arguments by path, under both name and position, as callers may use either."""
        return places_in(by_parameter(module, *self) | dict(enumerate(self.args)))


def outline(batch: Any, labels: frozenset[str]) -> Part:
    """The batch's nesting as plain data, without the labels. `laid_out` rebuilds it."""

    def part(value: Any, path: str) -> Part:
        tensors, prefix = tensors_in(value, path).keys(), f"{path}." if path else ""
        if tensors and tensors <= labels:
            return LEFT_OUT
        if is_graph(value):
            return {"at": path, "without": sorted(map(last_key, tensors & labels))}
        if _is_input(value) or not (parts := parts_of(value)):
            return {"at": path}
        inner = [(key, part(each, f"{prefix}{key}")) for key, each in parts.items()]
        if type(value) in (list, tuple):
            return {"items": [each for _, each in inner]}
        return {"pairs": inner, "named": not isinstance(value, Mapping)}

    return part(batch, "" if as_items(batch) is batch else "0")


def _is_input(value: Any) -> bool:
    return isinstance(value, Tensor) or is_text(value) or is_listed(value) or is_graph(value)


def sources_of(batch: Any, labels: frozenset[str], given: dict[str, Any]) -> dict[str, list[str]]:
    """For each part of the batch that the model gets, its paths among the `given` arguments."""
    sources = {}
    for path, value in places_in(batch).items():
        if path not in labels and _is_input(value):
            equal = [at for at, each in given.items() if _is_input(each) and are_equal(each, value)]
            # Two masks may be equal by chance, and their names then tell them apart.
            sources[path] = sorted(equal, key=lambda at: not last_key(at) == last_key(path) != "0")
    return {path: equal for path, equal in sources.items() if equal}


def laid_out(part: Part, places: Mapping[str, Any]) -> Any:
    """Build a batch from an outline and values by path. Missing values become None."""
    if "items" in part:
        return [laid_out(each, places) for each in part["items"]]
    if "pairs" in part:
        entries = {key: laid_out(each, places) for key, each in part["pairs"]}
        record: Any = namedtuple
        return record("Batch", entries)(**entries) if part["named"] else entries
    value = places.get(part["at"]) if "at" in part else None
    if value is not None and part.get("without"):
        value = copy(value)
        for key in part["without"]:
            value[key] = None
    return value


def digest_of(function: Callable) -> str:
    """A hash of a function's bytecode and the numbers and text bound to it, not its name."""
    return hashlib.sha256(repr(_described(function)).encode()).hexdigest()[:16]


def _described(value: Any, depth: int = 5) -> Any:
    """A stable description to hash. A mutable value, such as a list, gives only its type."""
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, tuple):
        return [_described(each, depth) for each in value]
    parts: tuple = ()
    if isinstance(value, CodeType):
        parts = value.co_code.hex(), value.co_names, value.co_consts
    elif isinstance(value, partial):
        parts = value.func, value.args, *sorted(value.keywords.items())
    elif isinstance(value, FunctionType | MethodType):
        function: Any = value
        bound = (function.__kwdefaults__ or {}) | dict(getclosurevars(value).nonlocals)
        parts = function.__code__, function.__defaults__, *bound.values()
    elif callable(value) and isinstance(call := type(value).__call__, FunctionType):
        parts = (call,)
    return type(value).__name__, _described(parts, depth - 1) if depth else None
