"""From rows to verdicts, in a form that `torch.compile` can take."""

import uuid
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_ood.detectors.catalogue import COMBINED
from lightning_ood.rows import Rows
from lightning_ood.suite.detect import Scores, per_row
from lightning_ood.suite.fit import Fit
from lightning_ood.suite.threshold import Threshold


class Judge(NamedTuple):
    fit: Fit
    threshold: Threshold

    def __call__(self, rows: Rows) -> tuple[Scores, Tensor, Tensor]:
        """The scores, the p-values and the flags."""
        fit = self.fit
        scores = per_row(fit.score(rows))
        predicted = fit.predicted(rows) if fit.per_class else None
        p_value = fit.p_value(scores[COMBINED], COMBINED, predicted)
        return scores, p_value, self.threshold(p_value, predicted)


class GraphInputs(nn.Module):
    """A judge's tensors as buffers, which a compiled graph takes as inputs of a fixed shape.

    Attributes:
        own: The original tensors, which stay reachable while tracing replaces the buffers.
        mark: A unique id that gives each judge its own graph, as all but tensors is baked in.
    """

    def __init__(self, judge: Judge) -> None:
        super().__init__()
        self.mark = uuid.uuid4().hex
        self.own = list({id(each): each for each in _tensors_within(judge)}.values())
        for place, tensor in enumerate(self.own):
            self.register_buffer(str(place), tensor)


class WithInputs(TorchFunctionMode):
    """While a graph is traced, replaces the judge's tensors with the graph's inputs.

    Any other real tensor, such as a model's plain attribute, becomes a constant through
    `lift_fresh_copy`, the only form that the default backend takes.
    """

    def __init__(self, inputs: GraphInputs) -> None:
        self._inputs = dict(zip(map(id, inputs.own), inputs.buffers(), strict=True))

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = apply_to_collection((args, kwargs or {}), Tensor, self._traced)
        return function(*args, **kwargs)

    def _traced(self, tensor: Tensor) -> Tensor:
        if type(tensor) not in (Tensor, nn.Parameter):
            return tensor
        if id(tensor) in self._inputs:
            return self._inputs[id(tensor)]
        return torch.ops.aten.lift_fresh_copy(tensor)


def _tensors_within(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
        return
    parts = value if isinstance(value, dict | list | tuple) else getattr(value, "__dict__", {})
    for part in parts.values() if isinstance(parts, dict) else parts:
        yield from _tensors_within(part)
