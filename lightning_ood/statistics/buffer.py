"""Collecting small batches into blocks of a fixed size."""

from typing import Generic, TypeVar

from lightning_ood.rows import Table

T = TypeVar("T", bound=Table)


class Buffer(Generic[T]):
    """Joins small batches into blocks, for faster matrix products and fewer device syncs."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.count = 0
        self._parts: list[T] = []

    def push(self, rows: T) -> list[T]:
        """Add rows, and return the blocks that they complete. Leftover rows are kept as a copy."""
        if self.count + len(rows) < self.size:
            self._parts.append(rows.clone())
            self.count += len(rows)
            return []
        first = self.size - self.count
        blocks = [rows.cat([*self._parts, rows[:first]])]
        self._parts, self.count = [], 0
        whole = len(rows) - (len(rows) - first) % self.size
        blocks += [rows[start : start + self.size] for start in range(first, whole, self.size)]
        return blocks + self.push(rows[whole:])

    def drain(self) -> list[T]:
        """Empty the buffer, and return the last, partial block if there is one."""
        blocks = [self._parts[0].cat(self._parts)] if self.count else []
        self._parts, self.count = [], 0
        return blocks
