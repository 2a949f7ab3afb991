"""Batches into blocks."""

from typing import Generic, TypeVar

from lightning_ood.rows import Table

T = TypeVar("T", bound=Table)


class Buffer(Generic[T]):
    """Joins small batches into blocks, on which products are fast and a device stalls rarely."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.count = 0
        self._parts: list[T] = []

    def push(self, rows: T) -> list[T]:
        """The blocks that `rows` completes. What is held back is a copy."""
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
        """The last, partial block, if there is one."""
        blocks = [self._parts[0].cat(self._parts)] if self.count else []
        self._parts, self.count = [], 0
        return blocks
