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
    """How its tensor becomes a vector: as it is, by each channel's mean, or as a signal."""
    ndim: int
    rows: int = 0
    """The axis of the rows, which is 1 where time comes first."""
    channels: int = 0
    """The axis of the channels once the rows are first, or 0 where there is no such axis."""
    width: int = 0
    """Of a flat input. One of another width is a series after all, and is cut or padded to this."""
    max_width: int | None = None
    leads: bool = False
    """It is an input of a few measurements, which say more than the network keeps of them."""
    pad: float | None = None

    def as_sequences(self, values: Tensor) -> Tensor:
        """`[rows, positions, channels]`."""
        values = values.movedim(self.rows, 0)
        values = values.movedim(self.channels, -1) if self.channels else values[..., None]
        return values.flatten(1, -2)


@dataclass
class Layout:
    """What one probe of the model found. It is saved with the suite."""

    task: str
    outputs: int = 0
    """How many classes, labels or targets."""
    heads: list[tuple[str, int]] = field(default_factory=list)
    """Each member's final linear layer, and which of its calls counts."""
    calls: dict[str, int] = field(default_factory=dict)
    """How often each of those runs in one forward pass."""
    layer: str | None = None
    """Whose output is the features. Otherwise they are the heads' input, or the model's output."""
    pool: str = "mean"
    channel_axis: int | None = None
    """By default last in a sequence, and first in a feature map."""
    masked: bool | None = None
    """Whether an attention mask comes with the tokens. By default one is used if it is seen."""
    scale: float | None = None
    """Where the logits are a multiple of the heads applied to the features, that multiple."""
    output: tuple[str, str] | None = None
    """The path of the prediction in the output, and its form. Otherwise it is the heads' output."""
    variance: tuple[str, str] | None = None
    stacked: bool = False
    """The prediction holds an ensemble's members, first."""
    source: str | None = None
    """A submodule that returns the model's output."""
    entries: list[str] = field(default_factory=list)
    """The modules around the features that receive the batch's input unchanged."""
    mc_dropout: int = 0
    views: dict[str, View] = field(default_factory=dict)
    """By name. That of the input is what its module gets, and the others what theirs return."""
    padding: View | None = None
    """The sequences that a module gets, in which the value `pad` marks padding."""
    profiled: str | None = None
    """The view that the credibility profile describes, if not the features."""
    called: str = ""
    """The submodule that a forward pass calls, as the user's step does. Often it is the model."""
    call: Call | None = None
    """With what. Otherwise the batch has one of the usual layouts."""
    targets: str | None = None
    """Their path among a batch's items, if not the usual one. It is empty if there are none."""
    listed: bool = False
    """The model takes a list with a tensor for each row."""
    last_layer: View | None = None
    """Without a head or a named layer, the features are what this gets in its first call."""
    targets_agree: bool = True
    """Whether a batch's targets say if the model's predictions are right."""
    probes: dict[str, list[str]] = field(default_factory=dict)
    """Each probing detector's layers, by its name."""
    layers: dict[str, View] = field(default_factory=dict)
    """Where those are."""
    pooled_layer: str | None = None
    """One of them whose mean over positions is the features."""
    inputs: list[View] = field(default_factory=list)
    """Where a probe changes the input: each module that gets it, the outermost first."""
    extra_scores: dict[str, str] = field(default_factory=dict)
    """A digest of each one's function."""
    batch: Part | None = None
    """How the reference data's batches are laid out, for those functions."""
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
        """The modules around the features, one of which receives any attention mask."""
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
    """The result of each."""
    prediction: Tensor = ABSENT
    """As logits, where the model returned probabilities."""
    variance: Tensor | None = None
    real: Tensor = ABSENT
    """Which of the prediction's positions are no padding, if any may be."""

    @property
    def members(self) -> Tensor:
        """`[members, rows, outputs]`. Most models are one member."""
        if self.prediction is None:
            stacked = torch.stack(self.heads)
        else:
            stacked = self.prediction if self.layout.stacked else self.prediction[None]
        return stacked.reshape(*stacked.shape[:2], -1)
