"""Detectors that need more of the model than one pooled vector for each row."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from lightning_ood.detectors.base import Detector
from lightning_ood.rows import Rows

if TYPE_CHECKING:
    from lightning_ood.model.probe_pass import Pass

OF_THE_MODEL = frozenset({"input", "views", "maps", "other_maps", "gradients"})
"""The needs that only a probe can meet."""


@dataclass(eq=False, kw_only=True)
class ProbingDetector(Detector):
    """A detector whose `probe` runs on each batch, and yields the view that it fits and scores.

    Its `needs` may also name the model's `input`, its layers' pooled `views` or whole `maps`,
    `other_maps` (further passes with maps replaced), and `gradients`. The shared forward pass keeps
    only what some probe needs.

    Attributes:
        layers: The names of the submodules to read. By default a few stages spread over the model.
    """

    layers: list[str] | None = None

    def choose_layers(self, stages: list[str], maps: list[str]) -> list[str]:
        """Choose the default `layers`, from the usual `stages` or from all `maps` in run order."""
        if not {"views", "maps"} & set(self.needs):
            return []
        if not stages:
            raise ValueError(
                f"{self.name!r} reads the model's hidden layers, and none was found. Name them "
                "with `layers=`."
            )
        return stages

    @abstractmethod
    def probe(self, run: "Pass") -> Tensor | Mapping[str, Tensor]:
        """Return `[N]` or `[N, width]`, which statistics and `score` then get as `rows.features`.

        The tensors of a returned dict become `rows.views` instead, beside the model's own features.
        A probe also runs before the fit, so it may read only the detector's options. It must run
        the model equally often for every batch.
        """

    def score(self, rows: Rows) -> Tensor:
        """By default, the score is the first column of the probe's result."""
        return rows.features[:, 0]


class ExtraScore(Detector):
    """The suite's stand-in for one of the user's `extra_scores`. It does not hold the function."""

    def score(self, rows: Rows) -> Tensor:
        return rows.features[:, 0]
