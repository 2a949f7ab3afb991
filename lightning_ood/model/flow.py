"""Tracking which parts of a batch each tensor derives from."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from lightning_ood.model.batches import as_items, tensors_in
from lightning_ood.private import innermost

PREDICTION = "<prediction>"
_MOST_MEETINGS = 32
_MOST_VALUES = 2**20
_IS_LOSS = re.compile(r"loss|cross_entropy|kl_div").search
_COMPARES = re.compile(r"_*r?(sub|eq|ne)_*").fullmatch


def in_batch(*origins: frozenset[str]) -> frozenset[str]:
    """The batch paths among these origins, without added marks such as `PREDICTION`."""
    return frozenset(path for each in origins for path in each if not path.startswith("<"))


class Meeting(NamedTuple):
    """A comparison, as in a loss, of the prediction with a batch part that did not feed it."""

    prediction: Tensor
    other: Tensor
    origins: frozenset[str]
    sources: frozenset[str]
    """The origins of the prediction."""


class Flow(TorchFunctionMode):
    """Inside `with`, tracks each tensor's origins: the paths of the batch tensors behind it.

    Attributes:
        meetings: The comparisons made with any tensor that is marked as `PREDICTION`.
        compared: The batch paths that a prediction was compared with, even those that fed it.
        is_in_model: While set, only loss functions count as comparisons, as layers subtract too.
        last_sigmoid: The number of elements in the last sigmoid's result.
    """

    def __init__(self, batch: Any) -> None:
        self.meetings: list[Meeting] = []
        self.compared: set[str] = set()
        self.is_in_model, self.last_sigmoid = False, 0
        self._origins = WeakTensorKeyDictionary()
        for path, tensor in tensors_in(as_items(batch)).items():
            self.mark(tensor, frozenset([path]))

    def origins(self, value: Any) -> frozenset[str]:
        each = (self._origins.get(innermost(tensor), ()) for tensor in tensors_in(value).values())
        return frozenset().union(*each)

    def mark(self, value: Any, origins: frozenset[str]) -> None:
        for tensor in tensors_in(value).values():
            self._origins[innermost(tensor)] = self.origins(tensor) | origins

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        # These take only a shape or a type from their other arguments.
        given = args[:1] if name == "to" or name.endswith("_as") else [args, kwargs]
        origins = self.origins(given)
        if PREDICTION in origins and (_IS_LOSS(name) or (_COMPARES(name) and not self.is_in_model)):
            self._note_meetings(list(tensors_in(given).values()))
        result = function(*args, **(kwargs or {}))
        if name in ("sigmoid", "sigmoid_"):
            self.last_sigmoid = result.numel()
        if origins and name != "broadcast_tensors":
            self.mark(args[:1] if result is None else result, origins)  # None: `x[index] = value`.
        elif origins:
            for before, after in zip(args, result, strict=False):
                self.mark(after, self.origins(before))
        return result

    def _note_meetings(self, operands: list[Tensor]) -> None:
        prediction = next(each for each in operands if PREDICTION in self.origins(each))
        sources = self.origins(prediction)
        for other in (each for each in operands if PREDICTION not in self.origins(each)):
            paths = in_batch(self.origins(other))
            self.compared |= paths if len(paths) == 1 else set()
            if paths - sources and len(self.meetings) < _MOST_MEETINGS:
                some = prediction.detach().flatten()[:_MOST_VALUES].clone()
                self.meetings.append(Meeting(some, other.detach().clone(), paths, sources))


def paths_of(pick: Callable[[Any], Any], batch: Any) -> frozenset[str]:
    """The paths of the batch tensors that `pick(batch)` derives from. `pick` may pop items."""
    with Flow(batch) as flow:
        copy = apply_to_collection(batch, Tensor, lambda tensor: tensor, allow_frozen=True)
        return flow.origins(pick(copy))
