"""The hooks that read one forward pass, each pooling what it sees before the pass goes on."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from lightning_ood.checks import as_float
from lightning_ood.model import pooling
from lightning_ood.model.batches import (
    by_parameter,
    first_input,
    first_tensor,
    padding_marks,
    tensors_in,
)
from lightning_ood.model.hooks import Recording, Tap
from lightning_ood.model.layout import Layout, Pool, View
from lightning_ood.rows import INPUT, PERPLEXITY

_INVERSES: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda values: values,
    "softmax": lambda values: values.clamp_min(1e-30).log(),
    "sigmoid": lambda values: values.logit(1e-7),
    "variance": lambda values: values,
    "std": torch.square,
    "log_variance": torch.exp,
}


class Taps(Recording):
    """The hooks that record one forward pass at the places that a layout names.

    The keys of `kept` include `("head", name)`, `("view", name)`, `"output"` and `"layer"`, which
    holds the features when they are not a head's input.
    """

    def __init__(
        self, layout: Layout, modules: Mapping[str, nn.Module], pool: Pool | None, batch: Any
    ) -> None:
        self._layout, self._modules, self._pool = layout, modules, pool
        self._padding = pooling.Padding()
        self._padding.named += padding_marks(batch)
        inputs = first_tensor(batch)
        # In a list of grey images, the first tensor's leading 1 is a channel and not a batch size.
        self._is_single = inputs is not None and inputs.shape[0] == 1 and not layout.listed
        self._ids: Tensor | None = None
        places: dict[Any, tuple[str, Tap]] = {}
        if layout.masked is not False or layout.views or layout.padding:
            places |= {("marks", n): (n, partial(self._note_marks, n)) for n in layout.route}
        if (padded := layout.padding) is not None:
            places["padding"] = padded.module, partial(self._note_padding, padded)
        if (last := layout.last_layer) is not None:
            places["layer"] = last.module, partial(self._from_last_layer, last)
        before = [*places, ("view", INPUT)]
        own = {INPUT: self._from_input, PERPLEXITY: self._from_logits}
        for name, view in layout.views.items():
            places["view", name] = view.module, own.get(name, partial(self._from_stage, name))
        places |= {("head", name): (name, self._from_head) for name in layout.calls}
        if layout.layer is not None:
            places["layer"] = layout.layer, lambda _, __, output: self.features(output)
        if layout.output is not None and layout.source is not None:
            places["output"] = layout.source, lambda _, __, output: self.outputs(output)
        super().__init__({key: (modules[name], tap) for key, (name, tap) in places.items()}, before)

    def _note_marks(self, name: str, args: tuple, kwargs: dict, _: None) -> None:
        self._padding.named += padding_marks(by_parameter(self._modules[name], args, kwargs))

    def _note_padding(self, view: View, args: tuple, kwargs: dict, _: None) -> None:
        given = self._given("padding", view, args, kwargs)
        if given is not None and view.pad is not None:
            self._padding.implied = pooling.between_padding(view.as_sequences(given), view.pad)
            self._ids = given

    def real(self, sequences: Tensor) -> Tensor:
        """The mask of the positions in `[rows, positions, ...]` that are not padding."""
        real = self._padding.real(sequences)
        return torch.ones_like(sequences[:, :, 0], dtype=torch.bool) if real is None else real

    def _from_logits(self, _: tuple, __: dict, output: Any) -> Tensor | None:
        if self._ids is None:
            return None
        tensors = tensors_in(output).values()
        logits = next((x for x in tensors if x.ndim == 3 and x.shape[:2] == self._ids.shape), None)
        return None if logits is None else pooling.perplexity(logits, self._ids, self.real(logits))

    def _from_last_layer(self, view: View, args: tuple, kwargs: dict, _: None) -> Tensor | None:
        given = first_tensor([args, kwargs])
        if given is not None and self._is_single and given.ndim == view.ndim - 1:
            given = given.unsqueeze(view.rows)
        if self.kept["layer"] or given is None or given.ndim != view.ndim:
            return None
        features = self.features(given.movedim(view.rows, 0), view.channels)
        return features if features is None else pooling.folded(features, view.max_width)

    def _from_input(self, args: tuple, kwargs: dict, _: None) -> Tensor | None:
        view = self._layout.views[INPUT]
        return self._summary(view, self._given(("view", INPUT), view, args, kwargs), None)

    def _given(self, key: Any, view: View, args: tuple, kwargs: dict) -> Tensor | None:
        """The input of a submodule's first call, or of any call of the model itself.

        For the model the last call is the one that counts, as under DDP its first is the step.
        """
        if view.module and self.kept[key]:
            return None
        given = first_input(by_parameter(self._modules[view.module], args, kwargs))
        return given if given is not None and given.ndim == view.ndim else None

    def _from_stage(self, name: str, _: tuple, __: dict, output: Any) -> Tensor | None:
        if self.kept["view", name]:  # Only the first call counts.
            return None
        return self._summary(self._layout.views[name], *pooling.unpacked(output))

    def _from_head(self, args: tuple, kwargs: dict, output: Tensor) -> tuple[Tensor | None, Tensor]:
        features = self.features([args, kwargs], -1) if self._layout.layer is None else None
        return features, self._copy(output)

    def outputs(self, output: Any) -> dict[str, Tensor | None]:
        """The prediction and any variance, or None for one that the output lacks."""
        layout, tensors, wanted = self._layout, tensors_in(output), dict[str, Tensor | None]()
        for name, place in (("prediction", layout.output), ("variance", layout.variance)):
            if place is not None and (found := tensors.get(place[0])) is not None:
                wanted[name] = _INVERSES[place[1]](self._copy(found, int(layout.stacked)))
            elif place is not None:
                wanted[name] = None
        return wanted

    def _copy(self, values: Tensor, rows: int = 0) -> Tensor:
        """A float copy, with the batch axis restored if the model squeezed a single row's away."""
        values = as_float(values, "the model's output").clone()
        is_squeezed = self._is_single and values.shape[rows : rows + 1] != (1,)
        return values.unsqueeze(rows) if is_squeezed else values

    def features(self, output: Any, axis: int | None = None) -> Tensor | None:
        """The output pooled to `[rows, width]`, or None if a required mask was not seen."""
        layout, (values, real) = self._layout, pooling.unpacked(output)
        if values is None:
            return None
        if values.ndim > 2 and callable(self._pool):
            values = self._pool(values)
        if values.ndim <= 2 or callable(self._pool):
            pooled = self._copy(values)
            return pooled.reshape(pooled.shape[0], -1)
        axis = axis or layout.channel_axis or pooling.usual_channel_axis(values.ndim)
        tokens = values.movedim(axis, -1).flatten(1, -2)
        if real is None and layout.masked is not False:
            real = self._padding.real(tokens)
        if real is None and layout.masked:
            return None
        if layout.pool != "mean" and real is None:
            tokens = tokens[:, :1] if layout.pool == "first" else tokens[:, -1:]
        elif layout.pool != "mean" and real is not None:
            place = 1 if layout.pool == "first" else real.sum(1, keepdim=True)
            real = real & (real.cumsum(1) == place)
        return as_float(pooling.mean_over(tokens.detach(), real), "features")

    def _summary(self, view: View, values: Tensor | None, real: Tensor | None) -> Tensor | None:
        """A view as `[rows, width]`, made finite, as a model may accept inputs with NaNs."""
        if values is not None and self._is_single and values.ndim == view.ndim - 1:
            values = values.unsqueeze(view.rows)
        if values is None or values.ndim != view.ndim:
            return None
        values = values.detach() if view.form == "pooled" else as_float(values, "the input")
        if view.form == "flat":
            vectors = values.reshape(values.shape[0], -1)
            vectors = pad(vectors, (0, view.width - vectors.shape[1])) if view.width else vectors
        elif view.form == "image":
            images = values.movedim(view.channels, 1) if view.channels else values[:, None]
            vectors = pooling.describe_image(images)
        elif view.form == "pooled" and values.ndim > 3 and view.channels:
            vectors = pooling.channel_means(values, view.channels)
        else:
            # Packed and nested sequences come back with their rows first.
            sequences = values if real is not None else view.as_sequences(values)
            real = self._padding.real(sequences) if real is None and values.ndim <= 3 else real
            pool = pooling.mean_over if view.form == "pooled" else pooling.describe_series
            vectors = pool(sequences, real)
        vectors = as_float(vectors, "a view")
        return pooling.folded(
            vectors.masked_fill(vectors.isnan(), 0).clamp(-1e15, 1e15), view.max_width
        )
