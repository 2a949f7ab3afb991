"""What is kept of an evaluated dataset."""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from torch import Tensor

from lightning_ood.engine.previews import MOST_PREVIEWS
from lightning_ood.functional.binned import ScoreHistogram
from lightning_ood.report.report import Preview
from lightning_ood.rows import ABSENT, Rows, Table
from lightning_ood.statistics import Statistic
from lightning_ood.statistics.marginals import Marginals
from lightning_ood.tasks.targets import Targets


@dataclass(frozen=True, eq=False)
class RowResults(Table):
    """A few numbers for each row.

    Attributes:
        finite: Whether the model gave only finite values.
        loss: The row's loss, or NaN where it has no target.
        measures: Further per-row values of the task's, whose means are reported.
        details: Further columns of the table, such as the prediction and the nearest reference row.
        outputs: What calibration needs: the inputs' hashes and, for a temperature, the logits and
            labels.
    """

    ids: Tensor
    scores: dict[str, Tensor]
    finite: Tensor
    targets: Targets | None = None
    loss: Tensor | None = None
    measures: dict[str, Tensor] = field(default_factory=dict)
    details: dict[str, Tensor] = field(default_factory=dict)
    outputs: Rows = ABSENT


class DatasetResults(Statistic):
    """Each row's results, moments for credibility, the most OOD inputs, and counts of pixels."""

    def __init__(self) -> None:
        self.parts: list[RowResults] = []
        self.by_prediction, self.by_label = Marginals(), Marginals()
        self.previews: list[Preview] = []
        self.pixels: dict[str, ScoreHistogram] = {}

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    @property
    def table(self) -> RowResults:
        """The results of all rows, in dataset order."""
        table = RowResults.cat(self.parts)
        return table[table.ids.argsort(stable=True)]

    def update(self, rows: Rows) -> None:
        """Add to the moments by predicted class. A task without classes counts as one class."""
        if len(rows):
            self.by_prediction.add(rows.features, rows.predicted if rows.task.softmax else None)

    def add_previews(self, previews: list[Preview]) -> None:
        ranked = sorted([*self.previews, *previews], key=lambda each: (-each.score, each.row))
        self.previews = ranked[:MOST_PREVIEWS]

    def merge(self, other: Self) -> None:
        self.parts += other.parts
        self.by_prediction.merge(other.by_prediction)
        self.by_label.merge(other.by_label)
        self.add_previews(other.previews)
        for name, theirs in other.pixels.items():
            self.pixels[name] = theirs.merged(self.pixels[name]) if name in self.pixels else theirs

    def append(self, other: Self, place: int) -> None:
        """Merge the rows of the loader at `place`, to come after those of earlier loaders."""
        shifted = copy(other)
        shifted.parts = [part.replace(ids=part.ids + (place << 48)) for part in other.parts]
        shifted.previews = [each._replace(row=each.row + (place << 48)) for each in other.previews]
        self.merge(shifted)


class Scored(NamedTuple):
    """A source's results: `unknown` for the rows that have `ood_label`, `known` for the rest."""

    known: DatasetResults
    unknown: DatasetResults


def same_rows(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> bool:
    """Whether two sets of scores come from the same rows, in any order and up to rounding.

    It is enough that one detector agrees, as another may be random. Independent samples differ by
    far more than the tolerance, which is a share of the scores' range.
    """
    pairs = [(first[name].sort().values, second[name].sort().values) for name in first]
    if len(pairs[0][0]) != len(pairs[0][1]):
        return False
    close = ((a - b).abs().max() < 2e-4 * (a[-1] - a[0]).nan_to_num(0, 0) for a, b in pairs)
    return all(a.equal(b) for a, b in pairs) or any(close)
