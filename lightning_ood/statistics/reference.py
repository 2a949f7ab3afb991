"""One pass over the reference data, feeding any number of statistics."""

from collections.abc import Hashable
from typing import Self

import torch

from lightning_ood.rows import Head, Rows
from lightning_ood.statistics.base import Statistic
from lightning_ood.statistics.buffer import Buffer
from lightning_ood.statistics.sampling import BANK_SIZE, keyed, split_smallest
from lightning_ood.statistics.seen import SeenRows

BLOCK = 2560
HOLDOUT = 1024

Place = tuple[str | None, Hashable]
"""A statistic's key in a `Reference`: the view that it summarises, and its identity."""


class Reference(Statistic):
    """The statistics that a suite's detectors asked for, and a few rows held out of them.

    Detectors fitted without the held-out rows show what fresh ID rows will score. Those rows go
    into the statistics afterwards, so none is lost.
    """

    def __init__(self, statistics: dict[Place, Statistic], first: Rows, hold_out: bool) -> None:
        self.statistics = statistics
        self.example = first[:64].clone()
        self.hold_out = hold_out
        self.head: Head | None = None
        self.count = 0
        self.seen = SeenRows()
        self.names: dict[str, list[str]] = {}  # Column names of any DataFrame arguments.
        self.buffer = Buffer[Rows](BLOCK)
        self.held: list[Rows] = []
        self.waiting: list[Rows] = []  # Rows that need a head, which may come only with `fit`.
        for (view, _), statistic in self.statistics.items():
            statistic.check_size(first.view(view))

    @property
    def needs_logits(self) -> bool:
        return any(statistic.needs_logits for statistic in self.statistics.values())

    def update(self, rows: Rows, head: Head | None = None) -> None:
        self._require_like_example(rows)
        self.head = head or self.head
        if self._lacks_logits() and self.count + len(rows) > BANK_SIZE:
            raise ValueError(
                f"A detector needs the logits of all reference rows, and only {BANK_SIZE:,} rows "
                "can wait for the head. Pass `head=` to `update`."
            )
        self.count += len(rows)
        if not self.statistics and not self.hold_out:
            self.seen.update(rows)
            return
        for block in self.buffer.push(rows.to(self.example.device, self.example.dtype)):
            self.seen.update(block)
            self._add(block)

    def merge(self, other: Self) -> None:
        self._require_like_example(other.example)
        if other.statistics.keys() != self.statistics.keys():
            raise ValueError("Only suites with the same detectors can merge.")
        if self.names | other.names != other.names | self.names:
            raise ValueError(
                f"Only suites whose columns are in the same order can merge, found {self.names} "
                f"and {other.names}."
            )
        other._flush()
        self.names |= other.names
        self.head = self.head or other.head
        self.count += other.count
        self.seen.merge(other.seen)
        for key, statistic in self.statistics.items():
            statistic.merge(other.statistics[key])
        for rows in other.held + other.waiting:
            self._add(rows)

    def finish(self, head: Head | None) -> Rows | None:
        """Process the remaining rows, and return the held-out ones: at most a quarter of all."""
        self.head = head
        waiting, self.waiting = self.waiting, []
        for rows in waiting:
            self._add(rows)
        self._flush()
        if not self.held:
            return None
        self._hold(self.held[0], self.count // 4)
        return self.held[0]

    def release(self) -> None:
        """Put the held-out rows into the statistics."""
        while self.held:
            self._feed(self.held.pop())

    def to(self, device: torch.device | str) -> Self:
        self._flush()
        return super().to(device)

    def _flush(self) -> None:
        for block in self.buffer.drain():
            self.seen.update(block)
            self._add(block)

    def _lacks_logits(self) -> bool:
        return self.needs_logits and self.head is None and "logits" not in self.example

    def _add(self, rows: Rows) -> None:
        if self._lacks_logits():
            self.waiting.append(rows.clone())
        elif self.hold_out:
            self._hold(Rows.cat([*self.held, keyed(rows)]), HOLDOUT)
        else:
            self._feed(rows)

    def _hold(self, rows: Rows, count: int) -> None:
        """Hold out the `count` rows with the smallest keys, and feed the rest to the statistics."""
        held, rest = split_smallest(rows, count)
        self.held = [held]
        self._feed(rest)

    def _feed(self, rows: Rows) -> None:
        if len(rows):
            rows = rows.with_logits(self.head) if self.needs_logits else rows
            own = rows.pixels() if rows.task.dense else rows
            for (view, _), statistic in self.statistics.items():
                statistic.update(own if view is None else rows.view(view))

    def _require_like_example(self, rows: Rows) -> None:
        found, first = (
            {name: list(column.shape[1:]) for name, column in part.columns.items()}
            for part in (rows, self.example)
        )
        if found != first:
            raise ValueError(
                f"Every batch must have the same arguments and widths. The first had rows of "
                f"{first}, and this one has {found}."
            )
