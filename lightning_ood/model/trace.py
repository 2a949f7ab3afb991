"""One forward pass with every submodule watched, and what can be told from it."""

import weakref
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_ood.checks import are_probabilities, as_tensor
from lightning_ood.model.batches import (
    by_parameter,
    first_input,
    first_tensor,
    is_listed,
    is_numeric,
    padding_marks,
    takes_input,
    tensors_in,
)
from lightning_ood.model.flow import Flow
from lightning_ood.model.hooks import Recording, Tap, by_first_name, submodules
from lightning_ood.model.pooling import unpacked
from lightning_ood.private import changes_to

_LINKS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda logits: logits,
    "softmax": lambda logits: logits.softmax(-1),
    "log_softmax": lambda logits: logits.log_softmax(-1),
    "sigmoid": torch.sigmoid,
}
_WIDTHS = ("out_channels", "num_features", "num_channels")
_LAST_AXIS_WIDTHS = ("out_features", "embedding_dim", "embed_dim", "hidden_size")


class UnknownOutputError(ValueError):
    """The output fits no task. Discovery falls back on `generic` unless a task was named."""


class LinearCall(NamedTuple):
    """One call of a linear layer that could be the head, with its input and its result."""

    name: str
    call: int
    features: Tensor
    result: Tensor

    def link_to(self, returned: Tensor) -> str | None:
        """The name of the link function that turns this result into `returned`, or None."""
        if returned.squeeze().shape != self.result.squeeze().shape:
            return None
        for name, link in _LINKS.items():
            if _close(link(self.result.float()).reshape(returned.shape), returned):
                return name
        return None

    def holds(self, values: Tensor, rescaled: bool = False) -> bool:
        """Whether each column of `values` is one of this result's, perhaps `rescaled`."""
        if len(values) != len(self.result):
            return False
        both = (as_tensor(each, "an output") for each in (self.result, values))
        ours, theirs = (each.reshape(len(values), -1).double() for each in both)
        finite = theirs.isfinite().all(1)
        ours, theirs = ours[finite], theirs[finite]
        if all((ours == column[:, None]).all(0).any() for column in theirs.T):
            return True
        ours, theirs = ((v - v.mean(0)) / (v - v.mean(0)).norm(dim=0) for v in (ours, theirs))
        return (
            rescaled and len(values) > 3 and bool(((theirs.T @ ours).abs() > 0.9999).any(1).all())
        )


class Prediction(NamedTuple):
    """The part of the model's output that predicts."""

    path: str
    values: Tensor
    """The predicted values, or only the first member's if `stacked`."""
    calls: list[LinearCall]
    """The linear calls that made the prediction."""
    link: str | None = None
    """The function, such as softmax, from their results to the prediction, if it is known."""
    stacked: bool = False

    @property
    def is_adjusted(self) -> bool:
        """Whether the model changes its one head's result in an unknown way to get the logits."""
        width = self.values.shape[1:].numel()
        alike = [call.result.shape[-1] for call in self.calls] == [width]
        return self.link is None and alike and self.values.is_floating_point()


class Step(NamedTuple):
    """A call of a module that returned a tensor."""

    name: str
    call: int
    shape: torch.Size
    depth: int
    """How many layers with weights have run by the end of this call."""
    is_floating: bool
    packed: bool
    from_input: bool
    paths: list[str]
    tensor: weakref.ref
    version: int
    origins: frozenset[str]
    given: "Step | None" = None
    """For a layer with weights, the same record with the shape and type of its input."""


class Arrival(NamedTuple):
    """The input of a module that starts no later than the first layer with weights."""

    name: str
    source: Tensor
    tensor: Tensor
    """A copy of `source`, made before the module could change it in place."""

    @property
    def is_numeric(self) -> bool:
        return is_numeric(self.tensor)


class Trace:
    """A record of one forward pass: all shapes, and the values of inputs and possible heads."""

    def __init__(
        self, model: nn.Module, forward: Callable[[], Any], batch: Any, heads: list[str]
    ) -> None:
        self.modules = submodules(model)
        self.calls: Counter[str] = Counter()
        self.linear: list[LinearCall] = []
        self.steps: list[Step] = []
        self.arrivals: list[Arrival] = []
        self.marks = padding_marks(batch)
        self.entries: set[str] = set()
        self.depth = 0
        self.first_layer: nn.Module | None = None
        self.listed = 0
        """How many images the model got in a list, if it got one."""
        self._batch, self.named_heads, self._forward = batch, heads, forward
        self._first_names = set(by_first_name(model))
        self._linear = {n for n in self._first_names if isinstance(self.modules[n], nn.Linear)}
        taps: dict[Any, tuple[nn.Module, Tap]] = {}
        for name, part in self.modules.items():
            taps[name] = part, partial(self._note, name)
            taps[name, "before"] = part, partial(self._note_arrival, name)
        before = {(name, "before") for name in self.modules}
        with Recording(taps, before), Flow(batch) as self.flow:
            output = forward()
        self.outputs = {path: t for path, t in tensors_in(output).items() if t.ndim}
        self._paths = list(tensors_in(output))
        # Raw text, or a detour through NumPy, cannot be followed.
        if not self.flow.origins(self.outputs):
            self.steps = [step._replace(from_input=True) for step in self.steps]

    def _note_arrival(self, name: str, args: tuple, kwargs: dict[str, Any], _: None) -> None:
        if self.first_layer is None and name in self._first_names:
            module = self.modules[name]
            named = by_parameter(module, args, kwargs)
            self.marks += padding_marks(named)
            self.listed = self.listed or next(map(len, filter(is_listed, named.values())), 0)
            if (given := first_input(named)) is not None and not self.calls[name]:
                self.arrivals.append(Arrival(name, given, given.clone()))
            if is_layer(module):
                self.first_layer = module

    def _note(self, name: str, args: tuple, kwargs: dict[str, Any], output: Any) -> None:
        self.depth += name in self._first_names and _has_weights(self.modules[name])
        if (result := first_tensor(output)) is not None:
            whole, real = unpacked(output)
            step = Step(
                name,
                self.calls[name],
                result.shape if whole is None else whole.shape,
                self.depth,
                result.is_floating_point(),
                packed=real is not None,
                from_input=bool(self.flow.origins(result)),
                paths=list(tensors_in(output)),
                tensor=weakref.ref(result),
                version=changes_to(result),
                origins=self.flow.origins(result),
            )
            features = first_tensor([args, kwargs])
            if features is not None and not step.packed and is_layer(self.modules[name]):
                got = step._replace(shape=features.shape, is_floating=features.is_floating_point())
                step = step._replace(given=got)
            self.steps.append(step)
            pooled = features is not None and features.squeeze().ndim <= 2
            may_be_head = name in self.named_heads or (name in self._linear and pooled)
            if features is not None and may_be_head:
                self.linear.append(
                    LinearCall(name, self.calls[name], features.clone(), result.clone())
                )
        if takes_input(self._batch, args, kwargs):
            self.entries.add(name)
        self.calls[name] += 1

    def candidates(self) -> str:
        """The last linear layers that ran, for an error message."""
        ran = dict.fromkeys(s.name for s in self.steps if s.name in self._linear)
        return f"The last linear layers that ran: {list(ran)[-8:]}" if ran else "No nn.Linear ran"

    def forget(self, labels: frozenset[str]) -> None:
        """Drop every record that derives from these labels, so that no view can read them."""
        self.steps = [step for step in self.steps if not step.origins & labels]
        self.arrivals = [a for a in self.arrivals if not self.flow.origins(a.source) & labels]

    @property
    def token_ids(self) -> Tensor | None:
        """The token ids, `[rows, tokens]`, if the model's first layer is an embedding."""
        embeds = isinstance(self.first_layer, nn.Embedding) and self.arrivals
        return self.arrivals[-1].tensor if embeds and self.arrivals[-1].tensor.ndim == 2 else None

    def is_causal(self, path: str) -> bool:
        """Whether changing the last token leaves the output at `path` the same for the rest."""
        ids, layer = self.token_ids, self.first_layer
        assert ids is not None
        assert isinstance(layer, nn.Embedding)
        masks = (mark for mark in self.marks if mark.shape == ids.shape)
        real = next(masks, torch.ones_like(ids, dtype=torch.bool))
        earlier = real & (real.cumsum(1) < real.sum(1, keepdim=True))

        def change(_: nn.Module, args: tuple) -> tuple | None:
            fits = args and args[0].shape == ids.shape
            return ((args[0] + (real & ~earlier)) % layer.num_embeddings,) if fits else None

        with layer.register_forward_pre_hook(change, prepend=True):  # Before ids become a DTensor.
            changed = tensors_in(self._forward())[path]
        before, after = (each[..., :64][earlier].float() for each in (self.outputs[path], changed))
        return not (before - after).norm() > 1e-5 * before.norm()

    def maker_of(self, returned: Tensor) -> tuple[LinearCall, str] | None:
        """The last linear call that produced `returned`, and the link function between them."""
        links = ((call, call.link_to(returned)) for call in reversed(self.linear))
        return next(((call, link) for call, link in links if link), None)

    def members_of(self, returned: Tensor) -> list[tuple[LinearCall, str]]:
        """If `returned` stacks the results of several linear calls, those calls."""
        if not 2 <= len(returned) <= len(self.linear) or returned.ndim < 2:
            return []
        members = [maker for part in returned if (maker := self.maker_of(part))]
        return members if len(members) == len(returned) else []

    def form_of(self, prediction: Tensor, softmax: bool) -> str:
        """Guess from its values whether a prediction is a softmax, a sigmoid or raw logits."""
        if softmax and prediction.shape[1:2] not in ((), (1,)):
            return "softmax" if are_probabilities(prediction).all() else "identity"
        # Small logits can lie between 0 and 1 too, so a sigmoid must also have run.
        within = ((prediction >= 0) & (prediction <= 1)).all()
        return "sigmoid" if within and self.flow.last_sigmoid == prediction.numel() else "identity"

    def source(self) -> str | None:
        """The outermost submodule whose output the model returns untouched, or else the model."""
        if (returned := next(iter(self.outputs.values()), None)) is None:
            return None
        version = changes_to(returned)
        names = [
            step.name
            for step in self.steps
            if step.tensor() is returned
            and (step.version, step.paths, self.calls[step.name]) == (version, self._paths, 1)
        ]
        return next((name for name in reversed(names) if name), names[0] if names else None)

    def shape_of(self, layer: str) -> torch.Size | None:
        return next((step.shape for step in self.steps if step.name == layer), None)

    def channel_axis(self, layer: str | None, shape: torch.Size) -> int | None:
        """The channel axis, found from the width that the nearest earlier layer declares."""
        names = [step.name for step in self.steps]
        for step in reversed(self.steps[: names.index(layer) + 1 if layer in names else None]):
            if isinstance(module := self.modules[step.name], nn.RNNBase) and len(shape) == 3:
                return -1 if shape[-1] % module.hidden_size == 0 else 1
            for attributes, axes in ((_WIDTHS, (1, -1)), (_LAST_AXIS_WIDTHS, (-1, 1))):
                widths = [getattr(module, attribute, None) for attribute in attributes]
                if fitting := [axis for axis in axes if shape[axis] in widths]:
                    return fitting[0]
        return None


def is_layer(module: nn.Module) -> bool:
    """Whether the module has weights and no submodules."""
    inner = [each for key, each in module.named_children() if key != "parametrizations"]
    return _has_weights(module) and not inner


def _has_weights(module: nn.Module) -> bool:
    """Whether the module itself holds a matrix or a kernel. A norm's vectors do not count."""
    if isinstance(module, nn.utils.parametrize.ParametrizationList):  # Counted with its layer.
        return False
    own = getattr(module, "parametrizations", None) or list(module.parameters(recurse=False))
    return isinstance(own, nn.ModuleDict) or any(each.ndim > 1 for each in own)


def _close(ours: Tensor, returned: Tensor) -> bool:
    if not returned.is_floating_point():
        return False
    tolerance = 4 * max(torch.finfo(returned.dtype).eps, torch.finfo(torch.float32).eps)
    return torch.allclose(ours, returned.float(), tolerance, tolerance / 100 + 1e-6, equal_nan=True)
