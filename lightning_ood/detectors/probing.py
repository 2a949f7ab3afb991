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
    """A detector whose `probe` runs with each batch and yields the view that it is fitted on.

    Its `needs` may also name the model's `input`, the pooled `views` or the whole `maps` of its
    layers, passes with `other_maps`, and `gradients`. The pass keeps only what some probe needs.

    Attributes:
        layers: Submodules' names. By default a few stages over the model's depth.
    """

    layers: list[str] | None = None

    def choose_layers(self, stages: list[str], maps: list[str]) -> list[str]:
        """Its default `layers`, of the usual `stages` or of all `maps` in the order they ran."""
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
        """`[N]` or `[N, width]`, which statistics and `score` then get as `rows.features`.

        The tensors of a dict come as `rows.views` instead, beside the model's own features. It also
        runs before the fit, so it may read only the options. It must run the model equally often
        for every batch.
        """

    def score(self, rows: Rows) -> Tensor:
        """By default the probe's own result."""
        return rows.features[:, 0]


class ExtraScore(Detector):
    """Stands for one of the user's `extra_scores`, whose function no suite holds."""

    def score(self, rows: Rows) -> Tensor:
        return rows.features[:, 0]
