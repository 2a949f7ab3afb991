"""The options that `OODCallback` and `GuardedModel.fit` share, and their validation."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields
from typing import Any, cast

from torch.utils.data import DataLoader, Dataset

from lightning_ood.checks import require_count, require_fraction
from lightning_ood.detectors import Detector, ProbingDetector
from lightning_ood.detectors.catalogue import COMBINED, NOVELTY, SHIFT, resolve
from lightning_ood.detectors.component import Component
from lightning_ood.model.hints import Hints
from lightning_ood.suite.combine import Combiner, as_combiner

Data = str | DataLoader | Dataset | Iterable


@dataclass(frozen=True)
class Options:
    """`OODCallback` documents each of these. None leaves the choice to a saved fit."""

    detectors: list[Detector] | None = None
    combiner: Combiner | None = None
    hints: Hints = field(default_factory=Hints)
    forward: Callable[[Any, Any], Any] | None = None
    get_labels: Callable[[Any], Any] | None = None
    reference_data: Data | None = None
    calibration_data: Data | None = None
    tuning_data: Data | None = None
    ood_label: float | None = None
    ignore_index: int = -100
    alpha: float | None = None
    per_class: bool | None = None
    confidence: float | None = None
    feature_importance: Any = None
    max_reference_rows: int | str | None = None
    max_stream_rows: int = 100_000

    def __post_init__(self) -> None:
        for name in ("alpha", "confidence"):
            if getattr(self, name) is not None:
                require_fraction(getattr(self, name), name, closed=False)
        taken = [NOVELTY, SHIFT, COMBINED, *(each.name for each in self.detectors or ())]
        if clashing := [name for name in self.hints.extra_scores or () if name in taken]:
            raise ValueError(f"`extra_scores` needs names other than {taken}, found {clashing}.")
        require_count(self.max_stream_rows, "max_stream_rows")
        if self.max_reference_rows not in (None, "all"):
            require_count(cast(int, self.max_reference_rows), "max_reference_rows")

    @classmethod
    def of(cls, detectors: Any = None, combiner: Any = None, **given: Any) -> "Options":
        """Build the options from keyword arguments as users write them."""
        hints = {each.name: given.pop(each.name) for each in fields(Hints) if each.name in given}
        if detectors is not None:
            if hints.get("views") is not None:
                raise ValueError("`views` is for the default. Give your `detectors` a `view=`.")
            detectors = resolve(detectors)
            hints["probing"] = [each for each in detectors if isinstance(each, ProbingDetector)]
            views = (each.view for each in detectors if each not in hints["probing"])
            hints["views"] = [*dict.fromkeys(view for view in views if view is not None)]
        if (importance := given.get("feature_importance")) is not None:
            widths = {"head": 0, "uniform": None}
            hints["profile_width"] = (
                widths.get(importance) if isinstance(importance, str) else len(importance)
            )
        return cls(
            detectors,
            None if combiner is None else as_combiner(combiner),
            Hints(**hints),
            **given,
        )

    @property
    def own_classes(self) -> list[Component]:
        """The given detectors and combiner, whose classes may be needed to load a saved suite."""
        return [*(self.detectors or ()), *([self.combiner] if self.combiner else ())]
