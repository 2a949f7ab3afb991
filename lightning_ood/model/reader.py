"""Reading features and logits from a forward pass."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_ood.checks import as_float, require_choice
from lightning_ood.functional.numerics import exact
from lightning_ood.model.batches import attention_mask, first_tensor, tensors_in
from lightning_ood.model.hooks import Recording, Tap, dropping, submodules
from lightning_ood.model.layout import Layout, Pool, Reading
from lightning_ood.rows import ABSENT, Head, Rows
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
        for name in (*layout.calls, layout.layer, layout.source):
            if name is not None:
                require_choice(name, "the suite's layer", self.modules)

    def recording(self, batch: Any = None) -> Recording:
        """Watch one forward pass."""
        layout, masks = self.layout, [attention_mask(batch)]
        taps: dict[Any, tuple[nn.Module, Tap]] = {}

        def note_mask(module: nn.Module, args: tuple, kwargs: dict, _: None) -> None:
            named = dict(zip(_parameter_names(type(module).forward), args, strict=False)) | kwargs
            masks.append(attention_mask(named))

        def from_head(args: tuple, kwargs: dict, output: Tensor) -> tuple[Tensor | None, Tensor]:
            features = first_tensor([args, kwargs])
            wanted = layout.layer is None and features is not None
            return self._pooled(features, -1, masks) if wanted else None, _copy(output)

        def from_layer(_: tuple, __: dict, output: Any) -> Tensor | None:
            return self._pooled(first_tensor(output), layout.channel_axis, masks)

        if layout.masked is not False:
            taps |= {
                ("mask", n): (self.modules[n], partial(note_mask, self.modules[n]))
                for n in layout.route
            }
        before = list(taps)
        taps |= {("head", name): (self.modules[name], from_head) for name in layout.calls}
        if layout.layer is not None:
            taps["layer"] = self.modules[layout.layer], from_layer
        if layout.output is not None and layout.source is not None:
            taps["output"] = self.modules[layout.source], lambda _, __, out: self._wanted(out)
        recording = Recording(taps, before)
        recording.kept["masks"] = masks
        return recording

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
        output, rows = self.read(forward, batch)
        if rows is None:
            raise ValueError(
                f"The forward pass did not run {[*self.layout.calls, self.layout.layer]} as it did "
                "when the suite was fitted, or lacked its attention mask or its outputs. Check "
                "`forward=`, `head=` and `layer=`."
            )
        if self.layout.mc_dropout:
            single = Reader(self.model, replace(self.layout, mc_dropout=0), self.pool, self.adapt)
            with dropping(self.model):
                draws = [single.run(forward, batch)[1] for _ in range(self.layout.mc_dropout)]
            with exact():
                draws = [draw.with_logits(self.logit_head) for draw in draws]
            members = [draw.means if "means" in draw else draw.logits for draw in draws]
            rows = rows.replace(members=torch.stack(members, 1))
        return output, rows

    def rows(self, recording: Recording) -> Rows | None:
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
            features = [self._pooled(output["prediction"], layout.channel_axis, kept["masks"])]
        if any(part is None for part in features):
            return None
        joined = torch.cat(features, 1) if features else ABSENT
        return self.task.read(Reading(layout, joined, [result for _, result in heads], **output))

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

    def _pooled(
        self, values: Tensor | None, axis: int | None, masks: list[Tensor | None]
    ) -> Tensor | None:
        """`[rows, width]`, or None if the attention mask was not seen."""
        if values is None or values.ndim <= 2:
            return None if values is None else _copy(values).reshape(values.shape[0], -1)
        if callable(self.pool):
            return _copy(self.pool(values)).reshape(values.shape[0], -1)
        axis = axis or (-1 if values.ndim == 3 else 1)
        tokens = as_float(values, "features").movedim(axis, -1).flatten(1, -2)
        fitting = [m for m in masks if m is not None and m.shape == tokens.shape[:2]]
        if self.layout.masked and not fitting:
            return None
        if self.layout.masked is False or not fitting:
            return tokens.mean(1) if self.layout.pool == "mean" else tokens[:, 0].clone()
        real = fitting[0].to(tokens.device)[..., None]
        if self.layout.pool == "first":
            real = real & (real.cumsum(1) == 1)
        return tokens.where(real, 0).sum(1) / real.sum(1).clamp_min(1)


def _copy(values: Tensor) -> Tensor:
    return as_float(values, "the model's output").clone()


@cache
def _parameter_names(forward: Callable) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]
