"""The exchanges between ranks. Every rank must make the same calls in the same order.

Only `gathered` and `poll` cost a rank more as ranks are added, so they are for small values.

Under tensor parallelism, ranks that have the same rows count as one. `from_rank` and `together`
still reach them all.
"""

import io
import pickle
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_ood.statistics.base import Statistic, moved

if TYPE_CHECKING:
    from lightning_ood.engine.lockstep import Lockstep

T = TypeVar("T")
S = TypeVar("S", bound=Statistic)


_alone = ContextVar("alone", default=False)
_group: ContextVar[Any] = ContextVar("group", default=None)
lockstep: ContextVar["Lockstep | None"] = ContextVar("lockstep", default=None)
"""The lockstep that is in force, while a sharded model is being worked on."""


class AbandonedError(RuntimeError):
    def __init__(self) -> None:
        super().__init__("Another rank has failed, or has left this work.")


@contextmanager
def setting(variable: ContextVar, value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def alone(holds: bool = True) -> AbstractContextManager[None]:
    """Act as the only rank, whatever process group an earlier job has left open."""
    return setting(_alone, holds or _alone.get())


def among(group: Any) -> AbstractContextManager[None]:
    """Act as if the ranks of this process group were all, numbered from 0. None changes nothing."""
    return setting(_group, _group.get() if group is None else group)


def meet(failed: bool = False) -> None:
    """Call before any exchange. In lockstep it serves other ranks' passes until all arrive."""
    if (held := lockstep.get()) is not None:
        held.wait(failed)


@contextmanager
def everyone() -> Iterator[None]:
    """Include the tensor-parallel ranks in exchanges. All ranks must already have met."""
    if lockstep.get() is None:
        yield
        return
    with setting(lockstep, None), setting(_group, None), setting(_alone, False):
        yield


def is_first() -> bool:
    """Whether this is the one rank that reads and writes files."""
    with everyone():
        return rank() == 0


def world_size() -> int:
    distributed = dist.is_available() and dist.is_initialized() and not _alone.get()
    return dist.get_world_size(_group.get()) if distributed else 1


def rank() -> int:
    return dist.get_rank(_group.get()) if world_size() > 1 else 0


def _wire() -> str:
    """The device for exchanged tensors: the CPU if the backend has it, else the current GPU."""
    devices = [each.split(":")[0] for each in dist.get_backend_config(_group.get()).split(",")]
    return "cpu" if "cpu" in devices else devices[0]


def least(number: int) -> int:
    """The smallest of all ranks' numbers."""
    if world_size() == 1:
        return number
    meet()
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
    meet()
    values: list[Any] = [None] * world_size()
    own = moved(value, "cpu")
    with torch.inference_mode(False):
        dist.all_gather_object(values, own, _group.get())
    return moved(values, device)


def from_rank(value: T, source: int = 0) -> T:
    """The `value` of rank `source`, which should hold no tensor on a GPU."""
    box = [value]
    meet()
    with everyone(), torch.inference_mode(False):
        if world_size() > 1:
            dist.broadcast_object_list(box, group=_group.get(), group_src=source)
    return box[0]


def tensor_from_first(tensor: Tensor | None) -> Tensor:
    """Rank 0's tensor on every rank's CPU, without the copies that pickling would make."""
    is_plain = tensor is not None and tensor.layout == torch.strided and not tensor.is_quantized
    told: Any = from_rank(
        (tensor.shape, tensor.dtype) if tensor is not None and is_plain else tensor
    )
    if isinstance(told, Tensor):
        return told
    shape, dtype = told
    with everyone(), torch.inference_mode(False):
        if world_size() == 1 and tensor is not None:
            return tensor
        box = torch.empty(shape, dtype=dtype) if tensor is None else tensor.detach()
        box = box.to(_wire()).contiguous()
        if box.numel():  # Send bytes, as backends support few dtypes.
            dist.broadcast(box.view(-1).view(torch.uint8), group=_group.get(), group_src=0)
    return box.cpu()


def poll(*numbers: float) -> list[list[float]]:
    """Every rank's numbers. This is the exchange by which ranks in lockstep meet."""
    with everyone(), torch.inference_mode(False):
        own = torch.tensor(numbers, dtype=torch.float64, device=_wire())
        table = own.new_empty(world_size(), len(numbers))
        dist.all_gather(list(table), own)
    return table.tolist()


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
                del part  # Free it before the next one arrives.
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
    """Pickle to bytes. `send_object_list` makes more copies, and hangs the peer if it fails."""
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
    """All ranks' statistics as one. A rank without rows passes None. Its argument is changed."""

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
    meet(failure is not None)
    if (raised := shared_error(failure) or failure) is not None:
        raise raised


def shared_error(failure: Exception | None) -> Exception | None:
    """This rank's error, or else that of the first rank to fail. All ranks must have met."""
    failure = None if isinstance(failure, AbandonedError) else failure
    with everyone():
        if (source := least(world_size() if failure is None else rank())) == world_size():
            return None
        theirs = from_rank(_portable(failure), source)
    assert theirs is not None
    theirs.add_note(f"This was raised on rank {source}.")
    return theirs if failure is None else failure


def _portable(error: Exception | None) -> Exception | None:
    """A stand-in that any rank can unpickle, which is not so for every exception."""
    if error is None:
        return None
    kind = ValueError if isinstance(error, ValueError) else RuntimeError
    return kind(str(error) if type(error) is kind else f"{type(error).__name__}: {error}")
