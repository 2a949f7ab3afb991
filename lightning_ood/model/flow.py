"""Following which parts of a batch each tensor derives from."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from lightning_ood.model.batches import tensors_in

PREDICTION = "<prediction>"
_MOST_MEETINGS = 32
_COMPARES = re.compile(r"loss|cross_entropy|kl_div|^_*r?(sub|eq|ne)_*$").search


class Meeting(NamedTuple):
    """A comparison of the prediction with a part of the batch that had no say in it."""

    prediction: Tensor
    other: Tensor
    origins: frozenset[str]


class Flow(TorchFunctionMode):
    """Inside `with`, gives each tensor the paths of the batch's tensors that went into it.

    Attributes:
        meetings: Those of any tensor marked as the prediction. A loss is one.
        last_sigmoid: The size of the last sigmoid's result.
    """

    def __init__(self, batch: Any) -> None:
        self.meetings: list[Meeting] = []
        self.last_sigmoid = 0
        self._origins = WeakTensorKeyDictionary()
        for path, tensor in tensors_in(batch).items():
            self.mark(tensor, frozenset([path]))

    def origins(self, value: Any) -> frozenset[str]:
        each = (self._origins.get(tensor, ()) for tensor in tensors_in(value).values())
        return frozenset().union(*each)

    def mark(self, value: Any, origins: frozenset[str]) -> None:
        for tensor in tensors_in(value).values():
            self._origins[tensor] = self.origins(tensor) | origins

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        # These take only a shape or a type from their other arguments.
        given = args[:1] if name == "to" or name.endswith("_as") else [args, kwargs]
        if PREDICTION in (origins := self.origins(given)) and _COMPARES(name):
            self._note_meetings(list(tensors_in(given).values()))
        result = function(*args, **(kwargs or {}))
        if name in ("sigmoid", "sigmoid_"):
            self.last_sigmoid = result.numel()
        if origins and name != "broadcast_tensors":
            self.mark(args[:1] if result is None else result, origins)  # As by `x[index] = value`.
        elif origins:
            for before, after in zip(args, result, strict=False):
                self.mark(after, self.origins(before))
        return result

    def _note_meetings(self, operands: list[Tensor]) -> None:
        prediction = next(each for each in operands if PREDICTION in self.origins(each))
        for other in operands:
            origins = self.origins(other)
            is_new = PREDICTION not in origins and origins - self.origins(prediction)
            if is_new and len(self.meetings) < _MOST_MEETINGS:
                copies = prediction.detach().clone(), other.detach().clone()
                self.meetings.append(Meeting(*copies, origins))


def paths_of(pick: Callable[[Any], Any], batch: Any) -> frozenset[str]:
    """Which of the batch's tensors `pick(batch)` derives from. It may pop them from its copy."""
    with Flow(batch) as flow:
        copy = apply_to_collection(batch, Tensor, lambda tensor: tensor, allow_frozen=True)
        return flow.origins(pick(copy))
