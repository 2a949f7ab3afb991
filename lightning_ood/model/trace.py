"""One forward pass with every submodule watched, and what can be told from it."""

import weakref
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_ood.checks import are_probabilities
from lightning_ood.model.batches import first_tensor, takes_input, tensors_in
from lightning_ood.model.hooks import Recording, submodules
from lightning_ood.model.layout import Layout
from lightning_ood.private import changes_to

_LINKS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda logits: logits,
    "softmax": lambda logits: logits.softmax(-1),
    "log_softmax": lambda logits: logits.log_softmax(-1),
    "sigmoid": torch.sigmoid,
}
_WIDTHS = ("out_channels", "num_features", "num_channels")
_LAST_AXIS_WIDTHS = ("out_features", "embedding_dim", "embed_dim", "hidden_size")


class LinearCall(NamedTuple):
    name: str
    call: int
    features: Tensor
    result: Tensor

    def link_to(self, returned: Tensor) -> str | None:
        """The function that turns this result into `returned`, if a usual one does."""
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
        ours, theirs = (v.reshape(len(values), -1).double() for v in (self.result, values))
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
    """Of the first member, if `stacked`."""
    calls: list[LinearCall]
    """Those that made it."""
    link: str | None = None
    """What lies between their results and it, if that is a usual function."""
    stacked: bool = False

    @property
    def is_adjusted(self) -> bool:
        """Whether it is the one head's logits after some other change, and so the real logits."""
        width = self.values.shape[1:].numel()
        alike = [call.result.shape[-1] for call in self.calls] == [width]
        return self.link is None and alike and self.values.is_floating_point()


class _Step(NamedTuple):
    name: str
    shape: torch.Size
    paths: list[str]
    tensor: weakref.ref
    version: int


class _Sigmoids(TorchFunctionMode):
    last_size = 0

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if getattr(function, "__name__", "") in ("sigmoid", "sigmoid_"):
            self.last_size = result.numel()
        return result


class Trace:
    """Keeps shapes, and values only for the linear layers that could be a head."""

    def __init__(
        self, model: nn.Module, forward: Callable[[], Any], batch: Any, heads: list[str]
    ) -> None:
        self.modules = submodules(model)
        self.calls: Counter[str] = Counter()
        self.linear: list[LinearCall] = []
        self._steps: list[_Step] = []
        self.entries: set[str] = set()
        self._batch, self.named_heads = batch, heads
        # A layer that is registered twice goes by its first name.
        linear = {id(m): n for n, m in reversed(self.modules.items()) if isinstance(m, nn.Linear)}
        self._linear = set(linear.values())
        taps = {name: (part, partial(self._note, name)) for name, part in self.modules.items()}
        with Recording(taps), _Sigmoids() as sigmoids:
            output = forward()
        self.outputs = {path: t for path, t in tensors_in(output).items() if t.ndim}
        self._last_sigmoid = sigmoids.last_size
        self._paths = list(tensors_in(output))

    def _note(self, name: str, args: tuple, kwargs: dict[str, Any], output: Any) -> None:
        if (result := first_tensor(output)) is not None:
            paths = list(tensors_in(output))
            self._steps.append(
                _Step(name, result.shape, paths, weakref.ref(result), changes_to(result))
            )
            features = first_tensor([args, kwargs])
            pooled = features is not None and features.squeeze().ndim <= 2
            if features is not None and (
                name in self.named_heads or (name in self._linear and pooled)
            ):
                self.linear.append(
                    LinearCall(name, self.calls[name], features.clone(), result.clone())
                )
        if takes_input(self._batch, args, kwargs):
            self.entries.add(name)
        self.calls[name] += 1

    def candidates(self) -> str:
        """The last linear layers that ran, for an error message."""
        ran = dict.fromkeys(s.name for s in self._steps if s.name in self._linear)
        return f"The last linear layers that ran: {list(ran)[-8:]}" if ran else "No nn.Linear ran"

    def no_head(self, layout: Layout) -> list[LinearCall]:
        """A model may lack a head only if its features were named."""
        if layout.layer is None:
            raise ValueError(
                f"The model's output is not the result of one nn.Linear. {self.candidates()}. Name "
                "the final one with `head=` (one for each member of an ensemble, as "
                "'members.*.fc'), or the features with `layer=`; for an encoder set "
                "`task='embedding'`."
            )
        return []

    def maker_of(self, returned: Tensor) -> tuple[LinearCall, str] | None:
        """The last linear call whose result this is, and the link between them."""
        links = ((call, call.link_to(returned)) for call in reversed(self.linear))
        return next(((call, link) for call, link in links if link), None)

    def members_of(self, returned: Tensor) -> list[tuple[LinearCall, str]]:
        """If `returned` stacks the results of several linear calls, those calls."""
        if not 2 <= len(returned) <= len(self.linear) or returned.ndim < 2:
            return []
        members = [maker for part in returned if (maker := self.maker_of(part))]
        return members if len(members) == len(returned) else []

    def form_of(self, prediction: Tensor, softmax: bool) -> str:
        """What turned logits into a prediction that no linear layer's result explains."""
        if softmax and prediction.shape[1:2] not in ((), (1,)):
            return "softmax" if are_probabilities(prediction).all() else "identity"
        # Small logits can lie between 0 and 1 too, so a sigmoid must also have run.
        within = ((prediction >= 0) & (prediction <= 1)).all()
        return "sigmoid" if within and self._last_sigmoid == prediction.numel() else "identity"

    def source(self) -> str | None:
        """The outermost submodule whose output the model returns untouched, or else the model."""
        returned = next(iter(self.outputs.values()))
        names = [
            step.name
            for step in self._steps
            if step.tensor() is returned
            and (step.version, step.paths, self.calls[step.name])
            == (changes_to(returned), self._paths, 1)
        ]
        return next((name for name in reversed(names) if name), names[0] if names else None)

    def shape_of(self, layer: str) -> torch.Size | None:
        return next((step.shape for step in self._steps if step.name == layer), None)

    def channel_axis(self, layer: str | None, shape: torch.Size) -> int | None:
        """Where the channels are, by the width of the nearest earlier layer that declares one."""
        names = [step.name for step in self._steps]
        for step in reversed(self._steps[: names.index(layer) + 1 if layer in names else None]):
            module = self.modules[step.name]
            for attributes, axes in ((_WIDTHS, (1, -1)), (_LAST_AXIS_WIDTHS, (-1, 1))):
                widths = [getattr(module, attribute, None) for attribute in attributes]
                if fitting := [axis for axis in axes if shape[axis] in widths]:
                    return fitting[0]
        return None


def _close(ours: Tensor, returned: Tensor) -> bool:
    if not returned.is_floating_point():
        return False
    tolerance = 4 * max(torch.finfo(returned.dtype).eps, torch.finfo(torch.float32).eps)
    return torch.allclose(ours, returned.float(), tolerance, tolerance / 100 + 1e-6, equal_nan=True)
