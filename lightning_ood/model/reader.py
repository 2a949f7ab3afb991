"""Reading features and logits from a forward pass."""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from lightning_ood.checks import require_choice
from lightning_ood.functional.numerics import exact
from lightning_ood.model.call import labels_by, network_of
from lightning_ood.model.hooks import dropping, submodules
from lightning_ood.model.layout import Layout, Pool, Reading
from lightning_ood.model.probes import Probes
from lightning_ood.model.taps import Taps
from lightning_ood.model.weights import linear_map
from lightning_ood.rows import ABSENT, Head, Rows
from lightning_ood.tasks import task_named


class Reader:
    """Makes rows from a model's forward pass, be it our own or the user's."""

    def __init__(
        self,
        model: nn.Module,
        layout: Layout,
        pool: Pool | None = None,
        adapt: Callable[[Any], Any] | None = None,
        probes: Probes | None = None,
    ) -> None:
        if layout.pool == "custom" and not callable(pool):
            raise ValueError("The suite was fitted with a function as `pool=`. Pass it again.")
        self.model, self.layout, self.pool = model, layout, pool
        self.task, self.adapt, self.probes = task_named(layout.task), adapt, probes
        self.modules = submodules(model)
        views = *layout.views.values(), *layout.layers.values(), layout.last_layer
        viewed = (view.module for view in views if view)
        called = layout.called, *(layout.call.then if layout.call else ())
        for name in (*layout.calls, layout.layer, layout.source, *viewed, *called):
            if name is not None:
                require_choice(name, "the suite's layer", self.modules)
        self.network = network_of(self.modules | {"": model}, layout.called, layout.call)
        """The module that a forward pass calls."""

    def reading(self, layout: Layout) -> "Reader":
        """A copy of this reader that follows a variant of its layout, and runs no probes."""
        other = copy(self)
        other.layout, other.probes = layout, None
        return other

    def find_targets(self, batch: Any, get_labels: Callable[[Any], Any] | None) -> Any:
        """What the batch holds as targets, or None."""
        return self.task.find_targets(batch, labels_by(get_labels, self.layout.targets))

    def recording(self, batch: Any = None) -> Taps:
        """A context manager whose hooks record one forward pass."""
        return Taps(self.layout, self.modules, self.pool, batch)

    def read(self, forward: Callable[[], Any], batch: Any = None) -> tuple[Any, Rows | None]:
        """The output and rows of one forward pass."""
        output = self.record(forward, recording := self.recording(batch))
        return output, self.rows(recording)

    def record(self, forward: Callable[[], Any], recording: Taps) -> Any:
        with recording:
            output = forward()
        if self.layout.output and self.layout.source is None:
            returned = self.adapt(output) if self.adapt else output
            recording.kept["output"] = [recording.outputs(returned)]
        return output

    def run(
        self, forward: Callable[[], Any], batch: Any = None, once: bool = False
    ) -> tuple[Any, Rows]:
        """Like `read`, but raises if there are no rows. `once` skips probes and MC dropout."""
        if self.probes and not once:
            output, rows = self.probes.run(self, forward, batch)
        else:
            output, found = self.read(forward, batch)
            rows = self.required(found)
        if (layout := self.layout).mc_dropout and not once:
            single = self.reading(replace(layout, views={}))
            with dropping(self.model):
                draws = [single.run(forward, batch, once=True)[1] for _ in range(layout.mc_dropout)]
            with exact():
                draws = [draw.with_logits(self.logit_head) for draw in draws]
            members = [draw.means if "means" in draw else draw.logits for draw in draws]
            rows = rows.replace(members=torch.stack(members, 1))
        return output, rows

    def required(self, rows: Rows | None) -> Rows:
        if rows is None:
            layout = self.layout
            raise ValueError(
                f"The forward pass did not run {[*layout.views, *layout.calls, layout.layer]} as "
                "it did when the suite was fitted, or lacked its attention mask or its outputs. "
                "Check `forward=`, `head=`, `layer=` and `views=`."
            )
        return rows

    def returned_logits(self, recording: Taps) -> Tensor:
        """The logits as the model computed them, even where `rows` leaves them to the head."""
        layout = self.layout
        logits = self.required(self.reading(replace(layout, scale=None)).rows(recording)).logits
        return logits if layout.output else logits * (layout.scale or 1)

    def rows(self, recording: Taps) -> Rows | None:
        """The recorded rows, or None unless exactly one whole forward pass was recorded."""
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
        if layout.last_layer is not None:
            features = kept["layer"][:1] or [None]
        if any(part is None for part in output.values()):
            return None
        if not features and not self.task.dense:  # An encoder's output is its features.
            features = [recording.features(output["prediction"])]
        viewed = {
            name: next((each for each in reversed(kept["view", name]) if each is not None), ABSENT)
            for name in layout.views
        }
        if any(part is None for part in (*features, *viewed.values())):
            return None
        joined = torch.cat(features, 1) if features else ABSENT
        reading = Reading(layout, joined, [result for _, result in heads], **output)
        if self.task.padded:
            reading = reading._replace(real=recording.real(reading.prediction))
        return self.task.read(reading).replace(views=viewed)

    def passes(self, recording: Taps) -> list[Tensor]:
        """The features, or else the prediction, of each forward pass in the recording."""
        layout, kept = self.layout, recording.kept
        if layout.layer is not None or layout.last_layer is not None:
            found = kept["layer"]
        elif layout.heads:
            found = [features for features, _ in kept["head", layout.heads[-1][0]]]
        else:
            found = [output["prediction"] for output in kept["output"]]
        return [each for each in found if each is not None]

    def head(self) -> Head | None:
        """The linear head. An ensemble's heads are joined into one that gives their mean."""
        layout = self.layout
        if not layout.heads or not layout.outputs:
            return None
        maps = (linear_map(self.modules[name]) for name, _ in layout.heads)
        heads = [Head.of(each, self.task.softmax) for each in maps]
        bias = torch.stack([head.bias for head in heads]).sum(0)
        return Head(torch.cat([head.weight for head in heads], 1), bias).scaled(1 / len(heads))

    def feature_head(self) -> Head | None:
        """The linear head, or None if the features are not its input."""
        return self.head() if self.layout.layer is None or self.layout.scale is not None else None

    @cached_property
    def logit_head(self) -> Head | None:
        """The map from the features to the model's real logits, if that is linear."""
        head = self.head()
        return None if head is None or self.layout.scale is None else head.scaled(self.layout.scale)
