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
    these, or modules that `build` makes. Your own detector's `fit` runs with gradients enabled.

    Attributes:
        name: The key of this detector in results.
        influence: The detector's weight in the combined score. At 0 it is only reported.
        tail_only: Count in the combined score only where a score exceeds those of 99% of ID rows.
        view: What the detector gets as its features: `"input"`, or a submodule's name. By default
            it gets the input of the head.
        evidence: Whether its score counts towards `"novelty"` or `"shift"`. By default it is shift
            for a detector with a view.
    """

    name: str = ""
    influence: float = 1.0
    tail_only: bool = False
    view: str | None = None
    evidence: Literal["novelty", "shift"] | None = None

    needs: ClassVar[tuple[str, ...]] = ("features",)
    """What the detector requires, among `features`, `labels`, `logits`, `softmax` (logits of
    mutually exclusive classes), `head`, `variances` and `members`. Alternatives are written
    `"logits or variances"`."""

    bulk: ClassVar[tuple[str, ...]] = ()
    """The names of large tensor attributes whose rounding errors average out in half precision."""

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
        """Derive attributes from the filled statistics, and from `head` if it is among the `needs`.

        The arguments come by name. Other detectors share them, so do not change them.
        """

    @property
    def least_spread(self) -> float:
        """A floor on the spread of fresh ID rows' scores, even if reference scores do not vary."""
        return 0.0

    @abstractmethod
    def score(self, rows: Rows) -> Tensor:
        """`[N]` finite scores, higher for rows that are more OOD."""

    def suits(self, rows: Rows) -> bool:
        """Whether these ID rows meet the detector's assumptions. If not, it is only reported."""
        return True
