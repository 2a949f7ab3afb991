"""Where a model keeps its features and logits."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

import torch
from torch import Tensor

from lightning_ood.model.call import Call, Part
from lightning_ood.model.hooks import ancestors
from lightning_ood.rows import ABSENT, INPUT

if TYPE_CHECKING:
    from lightning_ood.model.trace import LinearCall

Pool = Literal["mean", "first", "last"] | Callable[[Tensor], Tensor]


@dataclass
class View:
    """A place where the model is read: the first call of a module, and how to pool it."""

    module: str
    form: Literal["flat", "pooled", "image", "series"]
    """How the tensor becomes a vector: flattened, by channel means, or as a signal's summary."""
    ndim: int
    rows: int = 0
    """The axis of the rows, which is 1 where time comes first."""
    channels: int = 0
    """The axis of the channels once the rows are first, or 0 where there is no such axis."""
    width: int = 0
    """The width of a flat input. An input of another width is cut or padded to this."""
    max_width: int | None = None
    leads: bool = False
    """Whether this input says more than the network keeps of it, so its detector weighs more."""
    pad: float | None = None
    """The value that marks padding."""

    def as_sequences(self, values: Tensor) -> Tensor:
        """The values rearranged as `[rows, positions, channels]`."""
        values = values.movedim(self.rows, 0)
        values = values.movedim(self.channels, -1) if self.channels else values[..., None]
        return values.flatten(1, -2)


@dataclass
class Layout:
    """Where to read a model, as `discover` found on one batch. It is saved with the suite."""

    task: str
    outputs: int = 0
    """How many classes, labels or targets."""
    heads: list[tuple[str, int]] = field(default_factory=list)
    """The final linear layer of each ensemble member, and which of its calls counts."""
    calls: dict[str, int] = field(default_factory=dict)
    """How often each head runs in one forward pass."""
    layer: str | None = None
    """The module that returns the features. By default: the heads' input, or else the output."""
    pool: str = "mean"
    channel_axis: int | None = None
    """The features' channel axis. By default -1 in a sequence, and 1 in a feature map."""
    masked: bool | None = None
    """Whether an attention mask comes with the tokens. By default one is used if it is seen."""
    scale: float | None = None
    """The factor `s` in `logits = s * head(features)`, or None if there is no such factor."""
    output: tuple[str, str] | None = None
    """The prediction's path in the output, and its form. If None, the heads' output is used."""
    variance: tuple[str, str] | None = None
    stacked: bool = False
    """Whether the prediction stacks an ensemble's members along its first axis."""
    source: str | None = None
    """A submodule that returns the model's output."""
    entries: list[str] = field(default_factory=list)
    """The modules on the `route` that receive the batch's input unchanged."""
    mc_dropout: int = 0
    views: dict[str, View] = field(default_factory=dict)
    """The views by name. The input view reads its module's input, and the others the output."""
    padding: View | None = None
    """Where to read the input sequences, whose padding is marked by the view's `pad` value."""
    profiled: str | None = None
    """The view that the credibility profile describes, if not the features."""
    called: str = ""
    """The submodule that a forward pass calls, as the user's step does. Often it is the model."""
    call: Call | None = None
    """The arguments for `called`. If None, the batch has one of the usual structures."""
    targets: str | None = None
    """The targets' path in a batch. None means the usual place, and "" that there are none."""
    listed: bool = False
    """Whether the model takes a list with a tensor for each row."""
    last_layer: View | None = None
    """Without a head or a named layer, the layer whose first input is the features."""
    targets_agree: bool = True
    """Whether a batch's targets say if the model's predictions are right."""
    probes: dict[str, list[str]] = field(default_factory=dict)
    """The names of the layers that each probing detector reads, by detector name."""
    layers: dict[str, View] = field(default_factory=dict)
    """The view of each of the probes' layers."""
    pooled_layer: str | None = None
    """The probed layer, if any, whose mean over positions equals the features."""
    inputs: list[View] = field(default_factory=list)
    """Where a probe changes the input: each module that gets it, the outermost first."""
    extra_scores: dict[str, str] = field(default_factory=dict)
    """A digest of each extra score's function, by name."""
    batch: Part | None = None
    """The structure of the reference data's batches, which the extra scores are given."""
    sources: dict[str, list[str]] = field(default_factory=dict)
    """For each part of such a batch, its paths among the model's arguments."""

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        def views(key: str) -> dict[str, View]:
            return {name: View(**view) for name, view in state.get(key, {}).items()}

        inputs = [View(**view) for view in state.get("inputs", ())]
        kinds = {"padding": View, "last_layer": View, "call": Call}
        inner = {key: kind(**state[key]) for key, kind in kinds.items() if state.get(key)}
        return replace(
            cls(**state), views=views("views"), layers=views("layers"), inputs=inputs, **inner
        )

    @property
    def route(self) -> list[str]:
        """The modules from the model down to the features. One of them gets any attention mask."""
        last = self.last_layer.module if self.last_layer else self.source
        return ancestors(self.layer or next(iter(self.calls), last or ""))

    @property
    def is_table(self) -> bool:
        """Whether the view of the input has the input's own columns."""
        view = self.views.get(INPUT)
        return view is not None and 0 < view.width <= (view.max_width or view.width)

    def set_heads(self, calls: Sequence["LinearCall"], counts: Mapping[str, int]) -> None:
        self.heads = [(call.name, call.call) for call in calls]
        self.calls = {call.name: counts[call.name] for call in calls}


class Reading(NamedTuple):
    """What one forward pass gave at the places that a layout names. A task makes rows of it."""

    layout: Layout
    features: Tensor
    heads: list[Tensor]
    """The output of each head."""
    prediction: Tensor = ABSENT
    """The model's prediction, with any probabilities turned back into logits."""
    variance: Tensor | None = None
    real: Tensor = ABSENT
    """For a task with padding, the mask of the prediction's real positions."""

    @property
    def members(self) -> Tensor:
        """The prediction as `[members, rows, outputs]`. Only an ensemble has several members."""
        if self.prediction is None:
            stacked = torch.stack(self.heads)
        else:
            stacked = self.prediction if self.layout.stacked else self.prediction[None]
        return stacked.reshape(*stacked.shape[:2], -1)
