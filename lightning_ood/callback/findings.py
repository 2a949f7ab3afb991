"""What is kept of an evaluated dataset."""

from collections.abc import Mapping
from copy import copy
from typing import Self

from torch import Tensor

from lightning_ood.functional.binned import ScoreHistogram
from lightning_ood.rows import Rows
from lightning_ood.statistics import Statistic
from lightning_ood.statistics.marginals import Marginals

_PICTURES = 16


class Findings(Statistic):
    """A few numbers for each row, moments for credibility, and the most OOD pictures."""

    def __init__(self, detectors: list[str]) -> None:
        self.detectors = detectors
        self.parts: list[Rows] = []
        self.by_prediction, self.by_label = Marginals(), Marginals()
        self.pictures: list[Rows] = []
        self.pixels: dict[str, ScoreHistogram] = {}

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    @property
    def table(self) -> Rows:
        """In dataset order, with the columns that every row has."""
        common = set.intersection(*(set(part.columns) for part in self.parts))
        table = Rows.cat([part.only(*sorted(common)) for part in self.parts])
        return table[table.ids.argsort(stable=True)]

    def scores_in(self, table: Rows) -> dict[str, Tensor]:
        """By detector, for some or all of the table's rows."""
        return dict(zip(self.detectors, table.columns["scores"].T.contiguous(), strict=True))

    def update(self, rows: Rows) -> None:
        if not len(rows):
            return
        self.parts.append(rows.replace(features=None, classes=None, pictures=None, maps=None))
        if "pictures" in rows:
            self._keep_worst(rows.only("scores", "ids", "pictures", "maps"))
        if "features" in rows and len(rows := rows[rows.columns["usable"]]):
            self.by_prediction.add(rows.features, rows.columns.get("classes"))
            if "labels" in rows and len(rows := rows[rows.columns["judged"]]):
                self.by_label.add(rows.features, rows.labels)

    def merge(self, other: Self) -> None:
        self.parts += other.parts
        self.by_prediction.merge(other.by_prediction)
        self.by_label.merge(other.by_label)
        for pictures in other.pictures:
            self._keep_worst(pictures)
        for name, theirs in other.pixels.items():
            self.pixels[name] = theirs.merged(self.pixels[name]) if name in self.pixels else theirs

    def append(self, other: Self, place: int) -> None:
        """Merge the rows of the loader at `place`, to come after those of earlier loaders."""
        shifted = copy(other)
        shifted.parts = [part.replace(ids=part.ids + (place << 48)) for part in other.parts]
        self.merge(shifted)

    def _keep_worst(self, rows: Rows) -> None:
        rows = Rows.cat([*self.pictures, rows])
        self.pictures = [
            rows[rows.columns["scores"][:, -1].topk(min(_PICTURES, len(rows))).indices]
        ]


def same_rows(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> bool:
    """Whether two sets of scores come from the same rows, in any order and up to rounding.

    One detector's agreeing is enough, as another may be random. Independent samples differ by far
    more than this share of their range.
    """
    pairs = [(first[name].sort().values, second[name].sort().values) for name in first]
    if len(pairs[0][0]) != len(pairs[0][1]):
        return False
    close = ((a - b).abs().max() < 2e-4 * (a[-1] - a[0]).nan_to_num(0, 0) for a, b in pairs)
    return all(a.equal(b) for a, b in pairs) or any(close)
