"""Hashes of the reference rows, to keep those rows out of the calibration."""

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
"""For each kind of hash, `[2, distinct]`: the smallest hashes in rising order, and their counts."""

KEPT = 2**15
_FEWEST_ROWS = 19  # The fewest calibration rows with which a row can be flagged at 5%.
_MANY_DISTINCT = 500
_SHARE = "share"


def _hashes(rows: Rows) -> dict[str, Tensor]:
    """Up to three hashes of each row: `rows.hashes`, one of its values, and one of a few, rounded.

    The rounded hash still matches a row whose features were recomputed at another batch size.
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
    """The `KEPT` smallest distinct hashes of the rows, and how often each occurred."""

    def __post_init__(self) -> None:
        self.parts: dict[str, list[Tensor]] = {}
        self.unsorted = 0

    def update(self, rows: Rows) -> None:
        hashes = _hashes(rows)
        self._add({way: torch.stack([h, torch.ones_like(h)]) for way, h in hashes.items()})

    def merge(self, other: Self) -> None:
        self._add(other.tables())
        self.tables()  # Compact the state, which may be sent on to another rank.

    def tables(self) -> Seen:
        """Compact the collected hashes into one table of each kind, and return the tables."""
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
    """Record in `seen` that the reference is a sample: only `share` of the reference data."""
    return seen if share == 1 else seen | {_SHARE: torch.tensor(share)}


def held_out(rows: Rows, seen: Seen) -> Tensor:
    """A mask of the rows that may calibrate: all, unless improbably many are reference rows."""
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
        # If the reference is a sample, each match implies more overlap that cannot be identified.
        unfound = matched.sum() * (1 / float(seen.get(_SHARE, 1)) - 1)
        # A small remainder may be only reference rows whose rounding kept them from matching.
        if usable.sum() < max(_FEWEST_ROWS, checked.sum() / 10, 5 * unfound):
            raise NotHeldOutError(
                f"The calibration rows are not held out: {matched.sum()} of the {checked.sum()} "
                "that were checked are also reference rows, which score lower than fresh rows do. "
                "Calibrate on ID rows that neither the model nor the suite was fitted on."
            )
    return usable


def _beyond_chance(matched_counts: Tensor, counts: Tensor, rows: int) -> bool:
    """Whether more rows match the reference than the natural repeats of discrete data explain.

    By Good-Turing, a fresh row equals one that occurred `r` times with probability
    `(r + 1) * N(r + 1) / n`, where `N(r + 1)` distinct rows occurred `r + 1` times.
    """
    # If there are many rows and none occurred just once, the whole set was repeated, as by epochs.
    rarest = int(counts.min()) if len(counts) >= _MANY_DISTINCT else 1
    found, next_rarest = int((matched_counts == rarest).sum()), int((counts == rarest + 1).sum())
    odds = (rarest + 1) * rows / int(counts.sum())
    return (
        found > 0 and scipy.stats.binom.sf(found - 1, found + next_rarest, odds / (1 + odds)) < 1e-3
    )
