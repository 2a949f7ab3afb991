"""The detector interface."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from torch import Tensor

from lightning_ood.detectors.component import Component
from lightning_ood.rows import Rows
from lightning_ood.statistics import Statistic


@dataclass(eq=False, kw_only=True)
class Detector(Component, ABC):
    """Turns statistics into a few tensors, and scores rows with them. Higher is more OOD.

    A subclass declares `needs` and `statistics`, keeps what `fit` derives as attributes, and
    implements `score`. The suite casts those attributes to the features' precision, moves them
    between devices and saves them, so they must be tensors, numbers, text, lists and dicts of
    these, or modules that `build` makes. Gradients are on in the `fit` of your own.

    Attributes:
        name: The key of this detector in results.
        influence: Its weight in the combined score. At 0 it is only reported.
        tail_only: Count in the combined score only beyond the range of 99% of ID rows.
        view: What it gets as the features: `"input"`, or a submodule's name. By default they are
            what enters the head.
        evidence: Whether its score counts towards `"novelty"` or `"shift"`. By default it is shift
            for a detector with a view.
    """

    name: str = ""
    influence: float = 1.0
    tail_only: bool = False
    view: str | None = None
    evidence: Literal["novelty", "shift"] | None = None

    needs: ClassVar[tuple[str, ...]] = ("features",)
    """Of `features`, `labels`, `logits`, `softmax` (logits of classes that exclude each other),
    `head`, `variances` and `members`. Alternatives are written `"logits or variances"`."""

    bulk: ClassVar[tuple[str, ...]] = ()
    """Its large tensors whose rounding errors average out, so that half precision is enough."""

    def lacks(self, available: Collection[str]) -> list[str]:
        return [
            need
            for need in self.needs
            if not any(option in available for option in need.split(" or "))
        ]

    def statistics(self) -> dict[str, Statistic]:
        """New, empty statistics, by the name under which `fit` receives each one filled."""
        return {}

    def fit(self, *args: Any, **kwargs: Any) -> None:
        """Receives the statistics by name, and `head` if it is among the needs.

        Other detectors share them, so they must not be changed.
        """

    @property
    def least_spread(self) -> float:
        """How much fresh ID rows' scores vary at the least, even if the reference's do not."""
        return 0.0

    @abstractmethod
    def score(self, rows: Rows) -> Tensor:
        """`[N]` finite scores."""

    def suits(self, rows: Rows) -> bool:
        """Whether its assumptions hold for these ID rows. If not, it is only reported."""
        return True
