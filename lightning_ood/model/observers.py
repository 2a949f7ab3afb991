"""Freezing the observers of quantisation-aware training, which update even in eval mode."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

_switching = threading.RLock()


def is_observer(module: nn.Module) -> bool:
    """Whether it is an observer or a fake quantiser. Duck-typed, to cover torch and torchao."""
    return hasattr(type(module), "calculate_qparams")


def fake_quantisers(model: nn.Module) -> list[nn.Module]:
    return [part for part in model.modules() if hasattr(part, "observer_enabled")]


@contextmanager
def not_observing(quantisers: list[nn.Module]) -> Iterator[None]:
    """Freeze the observers, so that no result depends on earlier rows. Threads take turns."""
    with _switching:
        buffers = [buffer for each in quantisers for buffer in each.buffers()]
        before = [buffer.clone() for buffer in buffers]
        for each in filter(_has_range, quantisers):  # One without a range must observe first.
            each.get_buffer("observer_enabled").data.zero_()
        try:
            yield
        finally:
            for buffer, values in zip(buffers, before, strict=True):
                _restore(buffer, values)


def _has_range(quantiser: Any) -> bool:
    lowest = getattr(quantiser.activation_post_process, "min_val", None)
    return lowest is None or bool(lowest.numel() and lowest.isfinite().all())


def _restore(buffer: Tensor, values: Tensor) -> None:
    """Restore a buffer's values and its shape, which an observer's first batch may change."""
    with torch.inference_mode(buffer.is_inference()):
        if buffer.shape != values.shape:
            buffer.resize_(values.shape)
        buffer.data.copy_(values)
