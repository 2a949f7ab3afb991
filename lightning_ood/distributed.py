"""The exchanges between ranks. Every rank must make the same calls in the same order.

Only `gathered` costs a rank more as ranks are added, so it is for small values.
"""

import io
import pickle
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_ood.statistics.base import Statistic, moved

T = TypeVar("T")
S = TypeVar("S", bound=Statistic)


_alone = ContextVar("alone", default=False)
_group: ContextVar[Any] = ContextVar("group", default=None)


@contextmanager
def alone(holds: bool = True) -> Iterator[None]:
    """Act as the only rank, whatever process group an earlier job has left open."""
    token = _alone.set(holds or _alone.get())
    try:
        yield
    finally:
        _alone.reset(token)


@contextmanager
def among(group: Any) -> Iterator[None]:
    """Act as if the ranks of this process group were all, numbered from 0. None changes nothing."""
    token = _group.set(_group.get() if group is None else group)
    try:
        yield
    finally:
        _group.reset(token)


def world_size() -> int:
    distributed = dist.is_available() and dist.is_initialized() and not _alone.get()
    return dist.get_world_size(_group.get()) if distributed else 1


def rank() -> int:
    return dist.get_rank(_group.get()) if world_size() > 1 else 0


def _wire() -> str:
    """Where exchanged tensors lie, as torch chooses for objects. NCCL takes the current GPU."""
    devices = [each.split(":")[0] for each in dist.get_backend_config(_group.get()).split(",")]
    return "cpu" if "cpu" in devices else devices[0]


def least(number: int) -> int:
    """The smallest of all ranks' numbers."""
    if world_size() == 1:
        return number
    with torch.inference_mode(False):  # gloo's own threads write the result.
        box = torch.tensor([number], device=_wire())
        dist.all_reduce(box, dist.ReduceOp.MIN, _group.get())
    return int(box)


def on_all(holds: bool) -> bool:
    return bool(least(int(holds)))


def gathered(value: T, device: torch.device | str = "cpu") -> list[T]:
    """Every rank's `value`, in rank order, on `device`. Any type or shape will do, None too."""
    if world_size() == 1:
        return [moved(value, device)]
    values: list[Any] = [None] * world_size()
    own = moved(value, "cpu")
    with torch.inference_mode(False):
        dist.all_gather_object(values, own, _group.get())
    return moved(values, device)


def from_rank(value: T, source: int = 0) -> T:
    """The `value` of rank `source`, which should hold no tensor on a GPU."""
    box = [value]
    if world_size() > 1:
        with torch.inference_mode(False):
            dist.broadcast_object_list(box, group=_group.get(), group_src=source)
    return box[0]


def reduced(value: T, join: Callable[[Any, Any], Any], device: torch.device | str = "cpu") -> T:
    """All ranks' values joined on `device`, in no set order, with the same bits on every rank.

    A rank with nothing to add passes None. An error in `join` is raised on all.

    Each rank joins its own value with those of two others, and passes the result up a tree. The
    total comes down a second tree, which branches at the first one's leaves. So a rank sends and
    receives four values in all, however many ranks there are.
    """
    if (ranks := world_size()) == 1:
        return value
    on_all(True)  # NCCL needs every rank in a group's first exchange.
    parent, children = _neighbours([*range(ranks)], rank())
    parts, message = (_receive(child) for child in children), _packed(None)
    with together():
        try:
            value = moved(value, device)
            for part in map(_unpacked, parts):
                if part is not None:
                    value = (
                        moved(part, device) if value is None else join(value, moved(part, device))
                    )
                del part  # Before the next one arrives.
            message = _packed(value)
        finally:  # Even after an error, the children wait to send and the parent to receive.
            deque(parts, maxlen=0)
            if parent is not None:
                _send(message, parent)
    del value
    parent, children = _neighbours([0, *range(ranks - 1, 0, -1)], rank())
    if parent is not None:
        del message
        message = _receive(parent)
    for child in children:
        _send(message, child)
    with together():
        return moved(_unpacked(message), device)


def _neighbours(order: list[int], own: int) -> tuple[int | None, list[int]]:
    """A rank's parent and children in the binary tree that holds `order` level by level."""
    place = order.index(own)
    return order[(place - 1) // 2] if place else None, order[2 * place + 1 : 2 * place + 3]


def _packed(value: Any) -> Tensor:
    """`send_object_list` would hold further copies, and leave the peer waiting if it failed."""
    pickle.dump(moved(value, "cpu"), buffer := io.BytesIO())
    return torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)


def _unpacked(message: Tensor) -> Any:
    return pickle.loads(message.cpu().numpy().data)


@torch.inference_mode(False)
def _send(message: Tensor, target: int) -> None:
    for tensor in (torch.tensor([len(message)]), message):
        _exchange(dist.isend, tensor.to(_wire()), target)


@torch.inference_mode(False)
def _receive(source: int) -> Tensor:
    size = _exchange(dist.irecv, torch.empty(1, dtype=torch.long, device=_wire()), source)
    return _exchange(dist.irecv, torch.empty(int(size), dtype=torch.uint8, device=_wire()), source)


def _exchange(way: Callable[..., Any], tensor: Tensor, peer: int) -> Tensor:
    # Unless it is batched, NCCL may build a communicator for each pair of ranks.
    operation = dist.P2POp(way, tensor, group=_group.get(), group_peer=peer)
    for request in dist.batch_isend_irecv([operation]):
        request.wait()
    return tensor


def merged(statistic: S | None, device: torch.device) -> S | None:
    """All ranks' statistics as one. A rank without rows passes None. The given one is used up."""

    def merge(total: S, part: S) -> S:
        total.merge(part)
        return total

    return reduced(statistic, merge, device)


@contextmanager
def together() -> Iterator[None]:
    """If the block raises on any rank, raise that error on all. It must hold no exchange."""
    failure = None
    try:
        yield
    except Exception as error:
        failure = error
    if (source := least(world_size() if failure is None else rank())) < world_size():
        theirs = from_rank(_portable(failure), source)
        assert theirs is not None
        theirs.add_note(f"This was raised on rank {source}.")
        raise theirs if failure is None else failure


def _portable(error: Exception | None) -> Exception | None:
    """A stand-in that any rank can unpickle, which is not so for every exception."""
    if error is None:
        return None
    kind = ValueError if isinstance(error, ValueError) else RuntimeError
    return kind(str(error) if type(error) is kind else f"{type(error).__name__}: {error}")
