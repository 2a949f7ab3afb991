"""Reading features and logits from a forward pass."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from lightning_ood.checks import as_float, require_choice
from lightning_ood.functional.numerics import exact
from lightning_ood.model import pooling
from lightning_ood.model.batches import by_parameter, first_input, padding_marks, tensors_in
from lightning_ood.model.hooks import Recording, Tap, dropping, submodules
from lightning_ood.model.layout import Layout, Pool, Reading, View
from lightning_ood.model.pooling import Padding
from lightning_ood.rows import ABSENT, INPUT, Head, Rows
from lightning_ood.tasks import task_named

_INVERSES: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda values: values,
    "softmax": lambda values: values.clamp_min(1e-30).log(),
    "sigmoid": lambda values: values.logit(1e-7),
    "variance": lambda values: values,
    "std": torch.square,
    "log_variance": torch.exp,
}


class Reader:
    """Makes rows from a model's forward pass, be it our own or the user's."""

    def __init__(
        self,
        model: nn.Module,
        layout: Layout,
        pool: Pool | None = None,
        adapt: Callable[[Any], Any] | None = None,
    ) -> None:
        if layout.pool == "custom" and not callable(pool):
            raise ValueError("The suite was fitted with a function as `pool=`. Pass it again.")
        self.model, self.layout, self.pool = model, layout, pool
        self.task, self.adapt = task_named(layout.task), adapt
        self.modules = submodules(model)
        viewed = (view.module for view in layout.views.values())
        for name in (*layout.calls, layout.layer, layout.source, *viewed):
            if name is not None:
                require_choice(name, "the suite's layer", self.modules)

    def recording(self, batch: Any = None) -> Recording:
        """Watch one forward pass."""
        layout, modules, padding = self.layout, self.modules, Padding()
        padding.named += padding_marks(batch)

        def note_marks(name: str, args: tuple, kwargs: dict, _: None) -> None:
            padding.named += padding_marks(by_parameter(modules[name], args, kwargs))

        def note_padding(view: View, args: tuple, kwargs: dict, _: None) -> None:
            if (
                view.pad is not None
                and (given := self._given("padding", view, args, kwargs, recording)) is not None
            ):
                padding.implied = pooling.between_padding(view.as_sequences(given), view.pad)

        def from_input(view: View, args: tuple, kwargs: dict, _: None) -> Tensor | None:
            given = self._given(("view", INPUT), view, args, kwargs, recording)
            return None if given is None else _summary(view, given, None, padding)

        def from_stage(name: str, _: tuple, __: dict, output: Any) -> Tensor | None:
            if recording.kept["view", name]:  # Only the first call counts.
                return None
            return _summary(layout.views[name], *pooling.unpacked(output), padding)

        def from_head(args: tuple, kwargs: dict, output: Tensor) -> tuple[Tensor | None, Tensor]:
            features = self._pooled([args, kwargs], -1, padding) if layout.layer is None else None
            return features, _copy(output)

        def from_layer(_: tuple, __: dict, output: Any) -> Tensor | None:
            return self._pooled(output, layout.channel_axis, padding)

        taps: dict[Any, tuple[nn.Module, Tap]] = {}
        if layout.masked is not False or layout.views:
            taps |= {("marks", n): (modules[n], partial(note_marks, n)) for n in layout.route}
        if layout.padding is not None:
            taps["padding"] = modules[layout.padding.module], partial(note_padding, layout.padding)
        before = [*taps, ("view", INPUT)]
        for name, view in layout.views.items():
            tap = partial(from_input, view) if name == INPUT else partial(from_stage, name)
            taps["view", name] = modules[view.module], tap
        taps |= {("head", name): (modules[name], from_head) for name in layout.calls}
        if layout.layer is not None:
            taps["layer"] = modules[layout.layer], from_layer
        if layout.output is not None and layout.source is not None:
            taps["output"] = modules[layout.source], lambda _, __, output: self._wanted(output)
        recording = Recording(taps, before)
        recording.kept["real"] = [padding]
        return recording

    def _given(
        self, key: Any, view: View, args: tuple, kwargs: dict, recording: Recording
    ) -> Tensor | None:
        """What a module gets first. The model's last call counts, as DDP's first is the step."""
        if view.module and recording.kept[key]:
            return None
        given = first_input(by_parameter(self.modules[view.module], args, kwargs))
        return given if given is not None and given.ndim == view.ndim else None

    def read(self, forward: Callable[[], Any], batch: Any = None) -> tuple[Any, Rows | None]:
        """The output and rows of one forward pass."""
        with self.recording(batch) as recording:
            output = forward()
        if self.layout.source is None:
            returned = self.adapt(output) if self.adapt else output
            recording.kept["output"] = [self._wanted(returned)]
        return output, self.rows(recording)

    def run(self, forward: Callable[[], Any], batch: Any = None) -> tuple[Any, Rows]:
        """As `read`, but it must succeed, and adds any draws of MC dropout as members."""
        layout, (output, rows) = self.layout, self.read(forward, batch)
        if rows is None:
            raise ValueError(
                f"The forward pass did not run {[*layout.views, *layout.calls, layout.layer]} as "
                "it did when the suite was fitted, or lacked its attention mask or its outputs. "
                "Check `forward=`, `head=`, `layer=` and `views=`."
            )
        if layout.mc_dropout:
            once = replace(layout, mc_dropout=0, views={})
            single = Reader(self.model, once, self.pool, self.adapt)
            with dropping(self.model):
                draws = [single.run(forward, batch)[1] for _ in range(layout.mc_dropout)]
            with exact():
                draws = [draw.with_logits(self.logit_head) for draw in draws]
            members = [draw.means if "means" in draw else draw.logits for draw in draws]
            rows = rows.replace(members=torch.stack(members, 1))
        return output, rows

    def rows(self, recording: Recording, views: bool = True) -> Rows | None:
        """None unless the recording is of exactly one whole forward pass."""
        layout, kept = self.layout, recording.kept
        expected: dict[Any, int] = {("head", name): count for name, count in layout.calls.items()}
        expected |= {
            key: 1
            for key, used in (("layer", layout.layer), ("output", layout.output))
            if used is not None
        }
        if any(len(kept[key]) != count for key, count in expected.items()):
            return None
        heads = [kept["head", name][call] for name, call in layout.heads]
        output = kept["output"][0] if layout.output else {}
        features = kept["layer"] if layout.layer is not None else [each for each, _ in heads]
        if any(part is None for part in output.values()):
            return None
        if not features and not self.task.dense:  # An encoder's output is its features.
            features = [self._pooled(output["prediction"], layout.channel_axis, kept["real"][0])]
        viewed = {
            name: next((each for each in reversed(kept["view", name]) if each is not None), ABSENT)
            for name in (layout.views if views else ())
        }
        if any(part is None for part in (*features, *viewed.values())):
            return None
        joined = torch.cat(features, 1) if features else ABSENT
        reading = Reading(layout, joined, [result for _, result in heads], **output)
        return self.task.read(reading).replace(views=viewed)

    def head(self) -> Head | None:
        """The members' heads as one."""
        layout = self.layout
        if not layout.heads or not layout.outputs:
            return None
        heads = [Head.of(self.modules[name], self.task.softmax) for name, _ in layout.heads]
        bias = torch.stack([head.bias for head in heads]).sum(0)
        return Head(torch.cat([head.weight for head in heads], 1), bias).scaled(1 / len(heads))

    def feature_head(self) -> Head | None:
        """That head, if the features are what enters it."""
        return self.head() if self.layout.layer is None or self.layout.scale is not None else None

    @cached_property
    def logit_head(self) -> Head | None:
        """The map from the features to the model's real logits, if that is linear."""
        head = self.head()
        return None if head is None or self.layout.scale is None else head.scaled(self.layout.scale)

    def _wanted(self, output: Any) -> dict[str, Tensor | None]:
        layout, tensors, wanted = self.layout, tensors_in(output), {}
        for name, place in (("prediction", layout.output), ("variance", layout.variance)):
            if place is not None:
                path, form = place
                wanted[name] = _INVERSES[form](_copy(tensors[path])) if path in tensors else None
        return wanted

    def _pooled(self, output: Any, axis: int | None, padding: Padding) -> Tensor | None:
        """The features as `[rows, width]`, or None if the attention mask was not seen."""
        values, real = pooling.unpacked(output)
        if values is None or values.ndim <= 2:
            return None if values is None else _copy(values).reshape(values.shape[0], -1)
        if callable(self.pool):
            return _copy(self.pool(values)).reshape(values.shape[0], -1)
        tokens = values.movedim(axis or (-1 if values.ndim == 3 else 1), -1).flatten(1, -2)
        if real is None and self.layout.masked is not False:
            real = padding.real(tokens)
        if real is None and self.layout.masked:
            return None
        if self.layout.pool == "first" and real is None:
            tokens = tokens[:, :1]
        elif self.layout.pool == "first" and real is not None:
            real = real & (real.cumsum(1) == 1)
        return as_float(pooling.mean_over(tokens.detach(), real), "features")


def _summary(
    view: View, values: Tensor | None, real: Tensor | None, padding: Padding
) -> Tensor | None:
    """`[rows, width]`, and finite: the model may itself fill in an input's missing values."""
    if values is None or values.ndim != view.ndim:
        return None
    values = values.detach()
    if view.form != "pooled":
        values = as_float(values, "the input")
    if view.form == "flat":
        vectors = values.reshape(values.shape[0], -1)
        vectors = pad(vectors, (0, view.width - vectors.shape[1])) if view.width else vectors
    elif view.form == "image":
        images = values.movedim(view.channels, 1) if view.channels else values[:, None]
        vectors = pooling.describe_image(images)
    else:
        # Packed and nested sequences come back with their rows first.
        sequences = values if real is not None else view.as_sequences(values)
        real = padding.real(sequences) if real is None and values.ndim <= 3 else real
        pool = pooling.mean_over if view.form == "pooled" else pooling.describe_series
        vectors = pool(sequences, real)
    return pooling.folded(as_float(vectors, "a view").nan_to_num(0, 1e15, -1e15), view.max_width)


def _copy(values: Tensor) -> Tensor:
    return as_float(values, "the model's output").clone()
