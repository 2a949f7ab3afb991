"""Full-precision arithmetic in bounded memory, whatever the caller has switched on."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import numpy as np
import torch
from torch import Tensor

from lightning_ood.private import precision_backends

TILE = 2**22
"""Elements in one tile of intermediate results."""


class SharedSetting:
    """A process-wide setting that the first thread to enter applies and the last one undoes."""

    def __init__(self, setting: Callable[[], AbstractContextManager[object]]) -> None:
        self._setting = setting
        self._lock = threading.Lock()
        self._applied = ExitStack()
        self._users = 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._applied.enter_context(self._setting())
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._applied.close()


@SharedSetting
@contextmanager
def _ieee_products() -> Iterator[None]:
    backends = precision_backends()
    precisions = [backend.fp32_precision for backend in backends]
    if backends and set(precisions) <= {"none", "ieee"}:
        yield
        return
    for backend in backends:
        backend.fp32_precision = "ieee"
    # Set torch's older interface too, since reading it raises an error while the two disagree.
    older = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(older)
        for backend, precision in zip(backends, precisions, strict=True):
            backend.fp32_precision = "none"  # An inherited value must stay inherited.
            if backend.fp32_precision != precision:
                backend.fp32_precision = precision


@contextmanager
def exact() -> Iterator[None]:
    """Switch off autocast and TF32, which lose digits, and inference mode, which freezes state."""
    if torch.compiler.is_compiling():  # A graph can record autocast, but no other setting.
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            yield
        return
    with ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        for device in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        with _ieee_products:
            yield


def inner(rows: Tensor, others: Tensor, offset: Tensor | None = None) -> Tensor:
    """`rows @ others.T + offset`, which may come back as a transposed view.

    On a CPU a large product runs as a 1x1 convolution. That reaches oneDNN, which uses AVX-512
    wherever there is any, while the MKL behind `@` does so on Intel alone: twice as fast on AMD.
    """
    if (
        torch.compiler.is_compiling()
        or not (rows.is_cpu and rows.dtype == torch.float32)
        or not len(rows)
        or max(rows.shape[0], 8) * others.numel() < 2**23
    ):
        return torch.nn.functional.linear(rows, others, offset)
    if len(rows) == 1 and torch.backends.mkldnn.is_available():  # Bound by memory, not arithmetic.
        return torch.nn.functional.linear(rows.to_mkldnn(), others, offset).to_dense()
    if len(rows) >= len(others):
        return _convolve(rows, others, offset)
    products = _convolve(others, rows).T
    return products if offset is None else products.add_(offset)


def _convolve(pixels: Tensor, filters: Tensor, bias: Tensor | None = None) -> Tensor:
    """`inner` as a convolution. Pass the smaller operand as `filters`, which are repacked."""
    image = pixels.contiguous()[None, :, None].permute(0, 3, 1, 2)
    return torch.nn.functional.conv2d(image, filters[:, :, None, None], bias)[0, :, :, 0].T


def allocate(like: Tensor, rows: int) -> Tensor:
    """Like `new_empty`, but through NumPy, whose huge pages are far faster on first use."""
    shape = rows, *like.shape[1:]
    if like.is_cpu:
        return torch.from_numpy(np.empty(shape, like.numpy().dtype))
    return like.new_empty(shape)


def tiles(rows: int, cost: int, budget: int = TILE) -> list[slice]:
    """Slices over `rows` that each fit the budget, when one row takes `cost` elements."""
    if torch.compiler.is_compiling():  # A loop would fix the batch size in the graph.
        return [slice(None)]
    step = max(1, budget // max(1, cost))
    return [slice(start, start + step) for start in range(0, max(rows, 1), step)]


def sort(values: Tensor) -> Tensor:
    """Sort along the last dimension.

    On a CPU, NumPy's vectorised sort is much faster than torch's. It beats NumPy's own partition
    too, which the ties that a ReLU leaves can slow twentyfold.
    """
    return torch.from_numpy(np.sort(values.numpy())) if values.is_cpu else values.sort().values


def count_below(ordered: Tensor, values: Tensor) -> Tensor:
    """How many of `ordered` are less than each value: a vector, or one for each row of `values`."""
    if not torch.compiler.is_compiling():
        return torch.searchsorted(ordered, values.contiguous())
    # ONNX has no `searchsorted`. Searching by block takes 2 * sqrt(n) comparisons, and not n.
    count = ordered.shape[-1]
    if ordered.ndim > 1 or count <= 256:
        return (ordered[..., None, :] < values[..., None]).sum(-1)
    size = math.isqrt(count)
    starts = ((ordered[size - 1 :: size] < values[..., None]).sum(-1) * size).clamp_max(
        count - size
    )
    block = ordered[starts[..., None] + torch.arange(size, device=ordered.device)]
    return starts + (block < values[..., None]).sum(-1)


def argsort(values: Tensor) -> Tensor:
    """The positions that sort a vector, with ties in any order."""
    return torch.from_numpy(np.argsort(values.numpy())) if values.is_cpu else values.argsort()


def typical(rows: Tensor) -> Tensor:
    """The median of the first few rows: a point to measure from that no outlier can drag away."""
    first = rows[:15]
    # `median` over a dimension is refused on a GPU in deterministic mode.
    return first.sort(0).values[len(first) // 2].clone()


def length(rows: Tensor) -> Tensor:
    """Each row's Euclidean length, kept just above zero so that it can divide."""
    return torch.linalg.vector_norm(rows, dim=-1).clamp_min(1e-30)


def squared_length(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=-1).square()


def logsumexp(rows: Tensor) -> Tensor:
    """Reduce dimension 1. `torch.logsumexp` is up to six times slower where terms underflow."""
    return rows.amax(1) - rows.log_softmax(1).amax(1)


def largest(rows: Tensor, count: int) -> Tensor:
    """Each row's `count` largest values, in no particular order."""
    if not rows.is_cpu or torch.compiler.is_compiling():
        return rows.topk(count, sorted=False).values
    return sort(rows)[:, -count:]


def quantile_(values: Tensor, levels: float | list[float]) -> Tensor:
    """Quantiles of the last dimension, which it may sort. `torch.quantile` has a size limit."""
    ordered = values.cpu().numpy()
    ordered.sort()
    position = np.asarray(levels) * (ordered.shape[-1] - 1)
    low, high = (ordered[..., side(position).astype(int)] for side in (np.floor, np.ceil))
    return torch.as_tensor((low + (high - low) * (position % 1)).T).to(values)
