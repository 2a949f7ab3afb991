"""Putting together the activations that tensor parallelism splits between ranks."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist
from lightning_utilities import apply_to_collection
from torch import Tensor, nn

from lightning_ood.private import is_dtensor


class _Splits:
    """Tracks which plain tensors are only one rank's slice of an activation.

    A parallel layer may return its slice as a plain tensor. Until the next such layer, any tensor
    of that shape which differs between ranks is a slice too, as after an activation function.
    `Lockstep.require_whole` refuses any that this misses.
    """

    def __init__(self) -> None:
        self._result: Any = None
        self._latest: tuple[torch.Size, int, Any] | None = None

    def note_result(self, _: nn.Module, __: tuple, result: Any) -> None:
        self._result, self._latest = result if is_dtensor(result) else None, None

    def note_returned(self, _: Any, __: Any, returned: Any) -> None:
        whole, self._result = self._result, None
        if whole is not None and isinstance(returned, Tensor) and whole.device_mesh.ndim == 1:
            mesh, sizes = whole.device_mesh, zip(whole.shape, returned.shape, strict=False)
            for axis, (size, own) in enumerate(sizes):
                if own < size and not size % mesh.size():
                    self._latest = returned.shape, axis, mesh.get_group()

    @torch.no_grad()
    def whole(self, tensor: Any) -> Tensor:
        self.note_returned(None, None, tensor)  # A recording's hook may run before this hook.
        if is_dtensor(tensor):
            return tensor.full_tensor()
        if self._latest is None or tensor.shape != self._latest[0]:
            return tensor
        _, axis, group = self._latest
        with torch.inference_mode(False), torch.no_grad():  # gloo's own threads write the result.
            own = tensor.clone(memory_format=torch.contiguous_format)
            parts = [torch.empty_like(own) for _ in range(dist.get_world_size(group))]
            dist.all_gather(parts, own, group)
        is_copy = all(part.allclose(parts[0], 0, 0, equal_nan=True) for part in parts)
        parts[dist.get_rank(group)] = own  # Lets `Flow` see that the result derives from the batch.
        return tensor if is_copy else torch.cat(parts, axis)


_splits: ContextVar[_Splits | None] = ContextVar("splits", default=None)


@contextmanager
def reassembling(layers: list[nn.Module]) -> Iterator[None]:
    """Hook these tensor-parallel layers, so that `reassembled` can gather their outputs."""
    if not layers or _splits.get() is not None:
        yield
        return
    splits = _Splits()
    with ExitStack() as hooks:
        for layer in layers:  # Before and after torch's hook that turns a DTensor into a tensor.
            hooks.enter_context(layer.register_forward_hook(splits.note_result, prepend=True))
            hooks.enter_context(layer.register_forward_hook(splits.note_returned))
        hooks.callback(_splits.set, None)
        _splits.set(splits)
        yield


def reassembled(value: Any) -> Any:
    """Gather any split tensors in `value`. All tensor-parallel ranks must call this together."""
    if (splits := _splits.get()) is None:
        return value
    return apply_to_collection(value, Tensor, splits.whole, allow_frozen=True)
