"""Which rows the reference held, so that they cannot calibrate too."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy
import torch
from torch import Tensor

from lightning_ood.checks import NotHeldOutError
from lightning_ood.rows import Rows
from lightning_ood.statistics.base import Statistic
from lightning_ood.statistics.sampling import row_hashes

Seen = dict[str, Tensor]
"""For each way to hash a row, `[2, distinct]`: the smallest hashes, rising, and their counts."""

KEPT = 2**15
_FEWEST_ROWS = 19  # That can flag at 5%.
_MANY_DISTINCT = 500
_SHARE = "share"


def _hashes(rows: Rows) -> dict[str, Tensor]:
    """Those given, those of the values, and those of a few rounded values.

    The last know a row whose features were computed again in a batch of another size.
    """
    found = {"given": rows.hashes} if "hashes" in rows else {}
    name, values = next(iter(rows.columns.items()))
    if values.is_floating_point():
        values = values.flatten(1)
        found[name] = row_hashes(values.float())
        found[f"rounded {name}"] = row_hashes(values[:, :: values.shape[1] // 16 | 1].bfloat16())
    return found


@dataclass(eq=False)
class SeenRows(Statistic):
    """The `KEPT` smallest distinct hashes of the rows, and how often each came."""

    def __post_init__(self) -> None:
        self.parts: dict[str, list[Tensor]] = {}
        self.unsorted = 0

    def update(self, rows: Rows) -> None:
        hashes = _hashes(rows)
        self._add({way: torch.stack([h, torch.ones_like(h)]) for way, h in hashes.items()})

    def merge(self, other: Self) -> None:
        self._add(other.tables())
        self.tables()  # It may be sent on to another rank.

    def tables(self) -> Seen:
        for parts in self.parts.values():
            hashes, counts = torch.cat([part.cpu() for part in parts], 1).numpy()
            distinct, places = np.unique(hashes, return_inverse=True)
            table = np.stack([distinct[:KEPT], np.bincount(places, counts)[:KEPT].astype(np.int64)])
            parts[:] = [torch.from_numpy(table)]
        self.unsorted = 0
        return {way: parts[0] for way, parts in self.parts.items()}

    def _add(self, tables: Seen) -> None:
        for way, table in tables.items():
            self.parts.setdefault(way, []).append(table)
        self.unsorted += max((table.shape[1] for table in tables.values()), default=0)
        if self.unsorted > KEPT:
            self.tables()


def of_sample(seen: Seen, share: float) -> Seen:
    """Noting that the reference is only this share of the rows that the model knows."""
    return seen if share == 1 else seen | {_SHARE: torch.tensor(share)}


def held_out(rows: Rows, seen: Seen) -> Tensor:
    """Which rows may calibrate: all, unless more are reference rows than chance explains."""
    usable = torch.ones(len(rows), dtype=torch.bool)
    for way, hashes in _hashes(rows).items():
        if way not in seen:
            continue
        (known, counts), hashes = seen[way].cpu(), hashes.cpu()
        checked = usable & (hashes <= known[-1]) if len(known) == KEPT else usable
        places = torch.searchsorted(known, hashes.contiguous()).clamp_max(len(known) - 1)
        matched = checked & (known[places] == hashes)
        if not _beyond_chance(counts[places[matched].unique()], counts, int(checked.sum())):
            continue
        usable = checked & ~matched
        # Each row that is found in a sample stands for others, which cannot be picked out.
        unfound = matched.sum() * (1 / float(seen.get(_SHARE, 1)) - 1)
        # A small remainder may be no more than the rows whose rounding fell the other way.
        if usable.sum() < max(_FEWEST_ROWS, checked.sum() / 10, 5 * unfound):
            raise NotHeldOutError(
                f"The calibration rows are not held out: {matched.sum()} of the {checked.sum()} "
                "that were checked are also reference rows, which score lower than fresh rows do. "
                "Calibrate on ID rows that neither the model nor the suite was fitted on."
            )
    return usable


def _beyond_chance(matched_counts: Tensor, counts: Tensor, rows: int) -> bool:
    """Discrete data repeats by itself, at a rate that the reference shows.

    By Good-Turing, a fresh row is one that came `r` times with chance `(r + 1) * N(r + 1) / n`,
    where `N(r + 1)` of the distinct rows came once more than that.
    """
    # Many rows of which none came just once were repeated as a whole, as several epochs are.
    rarest = int(counts.min()) if len(counts) >= _MANY_DISTINCT else 1
    found, next_rarest = int((matched_counts == rarest).sum()), int((counts == rarest + 1).sum())
    odds = (rarest + 1) * rows / int(counts.sum())
    return (
        found > 0 and scipy.stats.binom.sf(found - 1, found + next_rarest, odds / (1 + odds)) < 1e-3
    )
