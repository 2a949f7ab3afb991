"""The callback's options, checked."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, Dataset

from lightning_ood.checks import require_count, require_fraction
from lightning_ood.detectors import Detector
from lightning_ood.model.batches import usual_targets
from lightning_ood.model.hints import Hints

Data = str | DataLoader | Dataset | Iterable
ID, UNKNOWN = "id", "unknown"


@dataclass(frozen=True)
class Settings:
    """`OODCallback` documents each of these."""

    detectors: list[Detector] | None
    hints: Hints
    forward: Callable[[Any, Any], Any] | None
    get_labels: Callable[[Any], Any] | None
    reference_data: Data | None
    calibration_data: Data | None
    ood_data: Mapping[str, Data]
    ood_label: float | None
    ignore_index: int
    every_n_epochs: int | None
    alpha: float | None
    feature_importance: Any
    max_stream_rows: int
    dirpath: str | None
    name: str

    def __post_init__(self) -> None:
        if self.alpha is not None:
            require_fraction(self.alpha, "alpha", closed=False)
        if self.every_n_epochs is not None:
            require_count(self.every_n_epochs, "every_n_epochs")
        require_count(self.max_stream_rows, "max_stream_rows")
        if not re.fullmatch(r"\w+", self.name):
            raise ValueError(
                f"`name` goes into file names, so it must be a word, not {self.name!r}."
            )
        if not isinstance(self.ood_data, Mapping):
            raise ValueError(
                f"`ood_data` must map names to data, found {type(self.ood_data).__name__}. "
                "Pass `{'name': loader}`."
            )
        self.require_distinct([ID])

    def require_distinct(self, loader_names: list[str]) -> None:
        reserved = [UNKNOWN] if self.ood_label is not None else []
        names = [*loader_names, *reserved, *map(str, self.ood_data)]
        if len(set(names)) < len(names):
            raise ValueError(
                f"Each dataset needs its own name, found {names}. {ID!r} is the Trainer's first "
                f"loader and {UNKNOWN!r} the rows with `ood_label`; rename the key in `ood_data`."
            )

    def targets(self, batch: Any) -> Any:
        return (self.get_labels or usual_targets)(batch)
