"""Watching one of the user's own steps, to learn how it calls the model. We never run a step."""

import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_ood.model.batches import (
    LABEL_KEYS,
    as_items,
    by_parameter,
    first_tensor,
    last_key,
    tensors_in,
    usual_targets,
)
from lightning_ood.model.call import LEFT_OUT, BatchParts, Call, Part
from lightning_ood.model.flow import PREDICTION, Flow, in_batch, paths_of
from lightning_ood.model.hooks import Recording, Tap, by_first_name, uncompiled
from lightning_ood.model.trace import is_layer

# Hugging Face's other names for targets, and for the inputs that its collators derive from them.
_LABEL_ENDINGS = ("labels", "_positions", "decoder_input_ids", "decoder_attention_mask")

# The open hooks, by model id. All watches of a model end together, or one callback would mistake
# another's forward passes for the step's.
_open: dict[int, ExitStack] = {}


class Way(NamedTuple):
    """A way to run the model without the labels: which module to call, and with what."""

    module: str
    call: Call | None
    is_partial: bool = False
    """Whether the step runs further layers on the result, which is then no prediction."""


class Lesson(NamedTuple):
    """What a watched step showed: how to call the model, and where the targets are."""

    ways: tuple[Way, ...] = ()
    """The step's own call, then the calls inside it as fallbacks if it was given labels."""
    targets: str | None = None
    """The path of the targets in the batch, as in `Layout.targets`."""
    problem: str = ""
    """An error message, if the step's call cannot be reproduced."""


@dataclass
class _Seen:
    """One call of a module during the step."""

    name: str
    parent: "_Seen | None"
    tag: str
    """The `Flow` mark on every tensor that derives from the call's result."""
    names: list[str]
    """The arguments' names, positional ones first."""
    positional: int
    parts: list[Part | None]
    origins: list[frozenset[str]]
    result: tuple[weakref.ref, Tensor] | None = None
    takers: list["_Seen"] = field(default_factory=list)
    """The later calls whose only argument was this call's result."""


class StepWatch:
    """A context manager that records each module call of a step, and what its loss compares.

    Attributes:
        batch: A copy of the batch that the step cannot change.
        inputs: Samples of each layer's inputs, by layer name. The layer that ran last comes last.
    """

    def __init__(self, model: nn.Module, batch: Any) -> None:
        self._parts, self.flow = BatchParts(batch), Flow(batch)
        self.batch, self.is_training = self._parts.batch, model.training
        self.inputs: dict[str, list[Tensor]] = defaultdict(list)
        self._modules = by_first_name(model)
        self._weighted = {
            n for n, part in self._modules.items() if any(True for _ in part.parameters())
        }
        self._seen: list[_Seen] = []
        self._running: list[_Seen] = []
        self._feeding: set[str] = set()

    def __enter__(self) -> "StepWatch":
        taps: dict[Any, tuple[nn.Module, Tap]] = {}
        for name, part in list(self._modules.items())[1:]:
            taps[name, "before"] = part, partial(self._before, name)
            taps[name] = part, self._after
        recording = Recording(taps, {(name, "before") for name in self._modules})
        self._hooks = _open.setdefault(id(self._modules[""]), ExitStack())
        for context in (uncompiled, self._watching_forward(), recording, self.flow):
            self._hooks.enter_context(context)
        return self

    def __exit__(self, *_: object) -> None:
        if _open.get(key := id(self._modules[""])) is self._hooks:
            _open.pop(key).close()

    @contextmanager
    def _watching_forward(self) -> Iterator[None]:
        """Watch the model by wrapping its `forward`.

        A hook would miss `self.forward(x)`, and under DDP would mistake the step itself for a call.
        """
        model = self._modules[""]
        forward, own = model.forward, vars(model).get("forward")

        @wraps(forward)
        @torch.compiler.disable
        def watched(*args: Any, **kwargs: Any) -> Any:
            self._before("", args, kwargs, None)
            self._after(args, kwargs, output := forward(*args, **kwargs))
            return output

        vars(model)["forward"] = watched
        try:
            yield
        finally:
            del vars(model)["forward"]
            vars(model).update({} if own is None else {"forward": own})

    def _before(self, name: str, args: tuple, kwargs: dict[str, Any], _: None) -> None:
        module, values = self._modules[name], [*args, *kwargs.values()]
        seen = _Seen(
            name,
            self._running[-1] if self._running else None,
            f"<{len(self._seen)}>",
            [*by_parameter(module, args, {}), *kwargs],
            len(args),
            [self._parts.part(each) for each in values],
            [self.flow.origins(each) for each in values],
        )
        if is_layer(module) and (given := first_tensor(values)) is not None:
            self.inputs[name] = [*self.inputs.pop(name, []), _glimpse(given)]
            self._feeding |= self.flow.origins(values)
        if seen.parent is None and len(args) == len(values) == 1:
            for earlier in self._seen:
                is_its = earlier.result is not None and earlier.result[0]() is values[0]
                if is_its and earlier.result and earlier.result[1].equal(_glimpse(values[0])):
                    earlier.takers.append(seen)
        self._seen.append(seen)
        self._running.append(seen)
        self.flow.is_in_model = any(each.name in self._weighted for each in self._running)

    def _after(self, _: tuple, __: dict[str, Any], output: Any) -> None:
        seen = self._running.pop()
        self.flow.is_in_model = any(each.name in self._weighted for each in self._running)
        made = [each for each in tensors_in(output).values() if not self._parts.holds(each)]
        if seen.parent is None or any(part and "value" not in part for part in seen.parts):
            self.flow.mark(made, frozenset([seen.tag]))
        if any(True for _ in self._modules[seen.name].parameters(recurse=False)):
            self.flow.mark(made, frozenset([PREDICTION]))
        if seen.parent is None and isinstance(output, Tensor) and output.ndim:
            for earlier in self._seen:  # An in-place or identity layer returns the same tensor.
                if earlier.result and earlier.result[0]() is output:
                    earlier.result = None
            seen.result = weakref.ref(output), _glimpse(output)

    def lesson(self) -> Lesson:
        """What the step showed about calling the model.

        The lesson has no ways if the step ran no weights, or ran them only on preprocessed inputs.
        """
        outermost = [s for s in self._seen if s.parent is None and s.name in self._weighted]
        if not outermost:
            return Lesson()
        labels = self._labels(outermost[0])
        calls = [(each, call) for each in outermost if (call := _call(each, labels))]
        if not calls:
            return Lesson(targets=self._targets(in_batch(*outermost[0].origins), labels))
        # A teacher or a frozen copy may run too, but the loss does not compare it with the labels.
        judged = frozenset().union(*(each.sources for each in self.flow.meetings))
        chosen, call = max(calls, key=lambda each: (each[0].tag in judged, self._trains(each[0])))
        had_labels = call != _call(chosen, frozenset(), by_name=False) or any(
            _is_label(last_key(path)) or path in labels for path in in_batch(*chosen.origins)
        )
        chain = self._chain_from(chosen)
        call.then = [each.name for each in chain[1:]]
        ways = [Way(chosen.name, call, chain[-1].tag in self._feeding)]
        for inner in self._seen if had_labels else ():
            is_inside = (
                inner.parent and inner.name in self._weighted and _outermost(inner) is chosen
            )
            if is_inside and (inner_call := _call(inner, labels)):
                ways.append(Way(inner.name, inner_call, inner.tag in self._feeding))
        return Lesson(tuple(ways), self._targets(frozenset(call.paths), labels))

    @property
    def ran(self) -> set[str]:
        return {each.name for each in self._seen}

    def has_made(self, way: Way) -> bool:
        """Whether this way's call was among those watched, at any depth."""
        assert way.call is not None
        alone = Call(way.call.args, way.call.kwargs)
        same = (s.name == way.module and _call(s, frozenset()) == alone for s in self._seen)
        return any(same) and set(way.call.then) <= self.ran

    def _trains(self, seen: _Seen) -> bool:
        return any(each.requires_grad for each in self._modules[seen.name].parameters())

    def _chain_from(self, first: _Seen) -> list[_Seen]:
        """The calls that each take the previous one's result, up to the last with weights."""
        chain = [first]
        while len(chain[-1].takers) == 1:
            chain += chain[-1].takers
        while chain[-1].name not in self._weighted:
            chain.pop()
        return chain

    def _labels(self, first: _Seen) -> frozenset[str]:
        """The batch paths that the loss compares with. Empty if the input is its own target."""
        named = zip(first.names, first.origins, strict=True)
        inputs = (in_batch(each) for name, each in named if not _is_label(name))
        leading = next(filter(None, inputs), frozenset())
        compared = frozenset(path for path in self.flow.compared if "mask" not in last_key(path))
        return frozenset() if len(leading) == 1 and leading <= compared else compared

    def _targets(self, inputs: frozenset[str], labels: frozenset[str]) -> str | None:
        """The value for `Layout.targets`: a path, "" for no targets, or None for the usual."""
        usual: frozenset[str] = frozenset()
        with suppress(ValueError):
            usual = paths_of(usual_targets, self.batch)
        if labels:
            return None if usual & labels else min(labels) if len(labels) == 1 else ""
        if self.flow.compared and self.flow.compared <= inputs:
            return ""
        items = {int(item) for path in inputs if (item := path.partition(".")[0]).isdigit()}
        if items - {0}:  # The first item that the model does not get.
            return str(min(set(range(len(as_items(self.batch)) + 1)) - items))
        return None


def _outermost(seen: _Seen) -> _Seen:
    return seen if seen.parent is None else _outermost(seen.parent)


def _is_label(name: str) -> bool:
    return name in LABEL_KEYS or name.endswith(_LABEL_ENDINGS)


def _call(seen: _Seen, labels: frozenset[str], by_name: bool = True) -> Call | None:
    """The call, with None for its labels.

    Returns None if the step computed any other argument, or if no argument is a part of the batch.
    """
    parts: list[Part] = []
    for name, part, origins in zip(seen.names, seen.parts, seen.origins, strict=True):
        paths = in_batch(origins)
        # The second of a pair of inputs is often called `y` too.
        is_named = by_name and _is_label(name) and (name != "y" or not labels)
        if is_named or (paths and paths <= labels):
            parts.append(LEFT_OUT)
        elif part is None:
            return None
        else:
            parts.append(part)
    keys = seen.names[seen.positional :]
    call = Call(parts[: seen.positional], dict(zip(keys, parts[seen.positional :], strict=True)))
    return call if call.paths else None


def _glimpse(values: Tensor) -> Tensor:
    """A copy of at most 64 evenly spaced values of each row, for cheap comparisons."""
    if values.is_nested or values.layout != torch.strided or not values.numel():
        return torch.zeros(1, 0)
    rows = values.detach().reshape(values.shape[0], -1)
    return rows[:, :: rows.shape[1] // 64 + 1].to(torch.float32, copy=True).nan_to_num()
