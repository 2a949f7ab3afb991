"""The forward pass that probes see: it keeps whole maps and gradients, and can be repeated."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from copy import copy
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn

from lightning_ood.checks import widened
from lightning_ood.functional.numerics import SharedSetting
from lightning_ood.model import pooling
from lightning_ood.model.batches import by_parameter, first_input, first_tensor
from lightning_ood.model.hooks import changing
from lightning_ood.model.taps import Taps
from lightning_ood.rows import Rows

if TYPE_CHECKING:
    from lightning_ood.model.reader import Reader

# cuDNN's recurrent layers have a backward pass only in training mode.
_without_cudnn = SharedSetting(lambda: torch.backends.cudnn.flags(enabled=False))


class Pass:
    """One forward pass over a batch, which all probes share. Nothing in it may be changed in place.

    Attributes:
        rows: The `features`, the `logits` or a regressor's `means`, and the pooled `views` of the
            detector's layers. For gradients, compute the loss from the logits or means.
    """

    def __init__(
        self, reader: "Reader", forward: Callable[[], Any], batch: Any, needs: Mapping[str, Any]
    ) -> None:
        """`needs` maps each need of the probes to the layers that it applies to."""
        layout = reader.layout
        self._reader, self._forward, self._batch = reader, forward, batch
        self._attached = "gradients" in needs
        self._layers: Collection[str] = ()
        self._outputs: dict[str, Any] = {}
        self._input: Tensor | None = None
        kind = next(reader.model.parameters(), torch.empty(0)).device.type
        self._autocast = partial(torch.autocast, kind, torch.get_autocast_dtype(kind))
        self._is_mixed = torch.is_autocast_enabled(kind)
        wider = reader.reading(replace(layout, views=layout.views | layout.layers))
        taps = _AttachedTaps if self._attached else Taps
        self._taps = taps(wider.layout, reader.modules, reader.pool, batch)
        maps = {name: partial(self._keep_output, name) for name in needs.get("maps", ())}
        with self._hooks(self._keep_input if "input" in needs else None, maps), self._graph(kind):
            self.output = wider.record(forward, self._taps)
            rows = wider.required(wider.rows(self._taps))
            if self._attached and layout.scale is not None:
                self.rows = rows.replace(logits=wider.returned_logits(self._taps))
            else:
                with self._autocast(False):
                    self.rows = rows.with_logits(reader.logit_head)
        with torch.no_grad():
            own = rows.replace(views={name: rows.views[name] for name in layout.views})
            self.plain_rows = own.clone() if self._attached else own
        # The taps refer to themselves, so the graph would otherwise wait for the garbage collector.
        self._taps.kept.clear()

    @contextmanager
    def shown(self, layers: Collection[str], gradients: bool) -> Iterator[Self]:
        """This pass as one probe sees it: with only that probe's layers, and autocast off."""
        shown = copy(self)
        shown._layers = layers
        shown.rows = self.rows.replace(views={name: self.rows.views[name] for name in layers})
        with self._autocast(False), torch.set_grad_enabled(gradients):
            yield shown

    @property
    def input(self) -> Tensor:
        """The first floating-point tensor that the model got, with its rows first."""
        return self._as_input(self._kept_input())

    @property
    def real_input(self) -> Tensor:
        """A boolean mask shaped like `input`, which is false at padding."""
        view, given = self._reader.layout.inputs[0], self._kept_input()
        real = torch.ones_like(given, dtype=torch.bool)
        if view.form == "series":
            view.as_sequences(real).copy_(self._taps.real(view.as_sequences(given))[..., None])
        return real.movedim(view.rows, 0)

    @property
    def maps(self) -> dict[str, Tensor]:
        """Each layer's output as `[rows, channels, positions]`, with zeros for any padding."""
        return {name: self._as_map(name, self._kept_output(name))[0] for name in self._layers}

    def positions(self, layer: str) -> Tensor | int:
        """How many positions of a layer's map are not padding: one number, or `[rows, 1]`."""
        return self._as_map(layer, self._kept_output(layer))[1]

    def is_flat(self, layer: str) -> bool:
        """Whether the layer returns one vector for each row, so that its map has one position."""
        return self._reader.layout.layers[layer].form == "flat"

    def input_gradient(self, loss: Tensor) -> Tensor:
        """The gradient of each row's `loss` with respect to `input`, in the same shape."""
        (slopes,) = self._gradients(loss, [self._kept_input()])
        if slopes is None:
            raise ValueError("No gradient reaches the model's input, as a layer cuts it off.")
        return self._as_input(slopes)

    def map_gradients(self, loss: Tensor) -> dict[str, Tensor]:
        """The gradient of each row's `loss` with respect to each of `maps`, in the same shape.

        Layers that do not affect the loss are left out.
        """
        outputs = {name: self._kept_output(name) for name in self._layers}
        tensors: list[Any] = [first_tensor(each) for each in outputs.values()]
        slopes = zip(outputs, self._gradients(loss, tensors), strict=True)
        found = {name: each for name, each in slopes if each is not None}
        return {n: self._as_map(n, _with_first(outputs[n], x))[0] for n, x in found.items()}

    def again(self, input: Tensor | None = None, maps: Mapping[str, Tensor] | None = None) -> Rows:
        """Run the model again with `input` or some `maps` replaced, and return its rows.

        The new pass has no gradients.
        """
        reader, layout, maps = self._reader, self._reader.layout, maps or {}
        with torch.no_grad():
            if input is None and list(maps) == [name := layout.pooled_layer] and name:
                # Only a mean and the head come after this map.
                rows = Rows(reader.task, features=maps[name].sum(2) / self.positions(name))
                return rows.with_logits(reader.logit_head)

            def give(given: Tensor) -> Tensor:
                assert input is not None
                return input.movedim(0, layout.inputs[0].rows).to(given, copy=True)

            changes = {name: partial(self._from_map, name, each) for name, each in maps.items()}
            with self._hooks(None if input is None else give, changes):
                with self._autocast(self._is_mixed):
                    plain = reader.reading(replace(layout, views={}))
                    rows = plain.required(plain.read(self._forward, self._batch)[1])
                return rows.with_logits(reader.logit_head)

    def _hooks(
        self, on_input: Callable[[Tensor], Tensor] | None, on_outputs: Mapping[str, Callable]
    ) -> Any:
        """Hooks that replace the model's input, and the output of each layer's first call."""
        layout, modules = self._reader.layout, self._reader.modules
        swap: list[Tensor] = []
        done: set[str] = set()

        def before(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
            if not swap and on_input:
                given = first_input(by_parameter(module, args, kwargs))
                swap.extend(() if given is None else (given, on_input(given)))
            return _swapped((args, kwargs), *swap) if swap else None

        def after(name: str, _: nn.Module, __: tuple, output: Any) -> Any:
            is_first = name not in done
            done.add(name)
            return on_outputs[name](output) if is_first else None

        return changing(
            [(modules[view.module], before) for view in layout.inputs if on_input],
            [(modules[layout.layers[name].module], partial(after, name)) for name in on_outputs],
        )

    @contextmanager
    def _graph(self, device: str) -> Iterator[None]:
        if not self._attached:
            yield
            return
        torch.clear_autocast_cache()  # The user's step may have left weights cast for inference.
        parts = self._reader.modules.values() if device == "cuda" else ()
        recurs = any(isinstance(each, nn.RNNBase) for each in parts)
        with torch.enable_grad(), _without_cudnn if recurs else nullcontext():
            yield

    # These hooks keep a tensor and hand the model a copy, since later layers may work in place.

    def _keep_input(self, given: Tensor) -> Tensor:
        self._input = self._watched(given)
        return self._input.clone()

    def _keep_output(self, name: str, output: Any) -> Any:
        if (values := first_tensor(output)) is None:
            return None
        self._outputs[name] = _with_first(output, values := self._watched(values))
        return _with_first(output, values.clone())

    def _watched(self, values: Tensor) -> Tensor:
        is_cut_off = self._attached and not values.requires_grad
        return values.detach().requires_grad_() if is_cut_off else values

    def _kept_input(self) -> Tensor:
        if self._input is None:
            raise ValueError("The pass kept no input. Add 'input' to the detector's `needs`.")
        return self._input

    def _kept_output(self, name: str) -> Any:
        if name not in self._outputs:
            raise ValueError("The pass kept no whole maps. Add 'maps' to the detector's `needs`.")
        return self._outputs[name]

    def _gradients(self, loss: Tensor, tensors: list[Tensor]) -> tuple[Any, ...]:
        """Each row's gradients, taken from the summed loss, as rows do not mix in eval mode."""
        if not loss.requires_grad:
            raise ValueError(
                "The loss has no gradient. The detector's `needs` must have 'gradients', and the "
                "model must not detach its output, run under `no_grad` or be quantised."
            )
        return torch.autograd.grad(loss.sum(), tensors, retain_graph=True, allow_unused=True)

    def _as_input(self, values: Tensor) -> Tensor:
        return widened(values.detach()).movedim(self._reader.layout.inputs[0].rows, 0)

    def _as_map(self, name: str, output: Any) -> tuple[Tensor, Tensor | int]:
        view, (values, real) = self._reader.layout.layers[name], pooling.unpacked(output)
        assert values is not None
        values = widened(
            values.unsqueeze(view.rows) if values.ndim < view.ndim else values
        ).detach()
        if view.form == "flat":
            return values.reshape(values.shape[0], -1, 1), 1
        sequences = view.as_sequences(values) if real is None else values
        if view.ndim > 3:
            return sequences.mT, sequences.shape[1]
        real = self._taps.real(sequences) if real is None else real
        return sequences.where(real[..., None], 0).mT, real.sum(1, keepdim=True).clamp_min(1)

    def _from_map(self, name: str, maps: Tensor, output: Any) -> Any:
        view, (values, real) = self._reader.layout.layers[name], pooling.unpacked(output)
        if values is None or real is not None:
            raise ValueError(f"{name!r} returns packed sequences, which cannot be replaced.")
        changed = torch.empty_like(values)
        target = changed.unsqueeze(view.rows) if values.ndim < view.ndim else changed
        target = target.movedim(view.rows, 0)
        target = target.movedim(view.channels, 1) if view.channels else target
        target.copy_(maps.reshape(target.shape))
        return _with_first(output, changed)


class _AttachedTaps(Taps):
    """Taps whose copies of the model's results stay in the autograd graph."""

    def _copy(self, values: Tensor, rows: int = 0) -> Tensor:
        like = super()._copy(values, rows)
        return values.to(like, copy=True).reshape(like.shape)


def _swapped(value: Any, old: Tensor | None, new: Tensor) -> Any:
    return apply_to_collection(value, Tensor, lambda x: new if x is old else x, allow_frozen=True)


def _with_first(output: Any, new: Tensor) -> Any:
    return _swapped(output, first_tensor(output), new)
