"""Where a model keeps its features and logits."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

import torch
from torch import Tensor

from lightning_ood.model.hooks import ancestors
from lightning_ood.rows import ABSENT

if TYPE_CHECKING:
    from lightning_ood.model.trace import LinearCall

Pool = Literal["mean", "first"] | Callable[[Tensor], Tensor]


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

    @property
    def route(self) -> list[str]:
        """The modules around the features, one of which receives any attention mask."""
        return ancestors(self.layer or next(iter(self.calls), self.source or ""))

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

    @property
    def members(self) -> Tensor:
        """`[members, rows, outputs]`. Most models are one member."""
        if self.prediction is None:
            stacked = torch.stack(self.heads)
        else:
            stacked = self.prediction if self.layout.stacked else self.prediction[None]
        return stacked.reshape(*stacked.shape[:2], -1)
