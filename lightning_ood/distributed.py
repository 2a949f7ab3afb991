"""The exchanges between ranks. Every rank must make the same calls in the same order."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from lightning_ood.statistics.base import Statistic, moved

T = TypeVar("T")
S = TypeVar("S", bound=Statistic)


_alone = ContextVar("alone", default=False)


@contextmanager
def alone(holds: bool = True) -> Iterator[None]:
    """Act as the only rank, whatever process group an earlier job has left open."""
    token = _alone.set(holds or _alone.get())
    try:
        yield
    finally:
        _alone.reset(token)


def world_size(group: Any = None) -> int:
    distributed = dist.is_available() and dist.is_initialized() and not _alone.get()
    return dist.get_world_size(group) if distributed else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def gathered(value: T, device: torch.device | str = "cpu", group: Any = None) -> list[T]:
    """Every rank's `value`, in rank order, on `device`. Any type or shape will do, None too."""
    if world_size(group) == 1:
        return [moved(value, device)]
    values: list[Any] = [None] * world_size(group)
    dist.all_gather_object(values, moved(value, "cpu"), group)
    return moved(values, device)


def from_rank(value: T, source: int = 0) -> T:
    """The `value` of rank `source`, which should hold no tensor on a GPU."""
    box = [value]
    if world_size() > 1:
        dist.broadcast_object_list(box, source)
    return box[0]


def merged(statistic: S | None, device: torch.device) -> S | None:
    """All ranks' statistics as one, the same on every rank. A rank without rows passes None.

    The ranks send in turn, so that none holds more than three statistics at once.
    """
    if world_size() == 1:
        return statistic
    total = None
    own = moved(statistic, "cpu")
    for source in range(world_size()):
        part = moved(from_rank(own if source == rank() else None, source), device)
        with together():
            if total is None:
                total = part
            elif part is not None:
                total.merge(part)
    return total


@contextmanager
def together() -> Iterator[None]:
    """If the block raises on any rank, raise that error on all. It must hold no exchange."""
    failure = None
    try:
        yield
    except Exception as error:
        failure = error
    failures = gathered(_portable(failure))
    if failure is not None:
        raise failure
    for source, theirs in enumerate(failures):
        if theirs is not None:
            theirs.add_note(f"This was raised on rank {source}.")
            raise theirs


def _portable(error: Exception | None) -> Exception | None:
    """A stand-in that any rank can unpickle, which is not so for every exception."""
    if error is None:
        return None
    kind = ValueError if isinstance(error, ValueError) else RuntimeError
    return kind(str(error) if type(error) is kind else f"{type(error).__name__}: {error}")
