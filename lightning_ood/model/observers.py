"""The observers of quantisation-aware training, which move in every forward pass, even in eval."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

_switching = threading.RLock()


def is_observer(module: nn.Module) -> bool:
    """Or a fake quantiser. By its method, as torch and torchao each have their own classes."""
    return hasattr(type(module), "calculate_qparams")


def fake_quantisers(model: nn.Module) -> list[nn.Module]:
    return [part for part in model.modules() if hasattr(part, "observer_enabled")]


@contextmanager
def not_observing(quantisers: list[nn.Module]) -> Iterator[None]:
    """So that no row's result depends on earlier rows. Threads take turns."""
    with _switching:
        buffers = [buffer for each in quantisers for buffer in each.buffers()]
        before = [buffer.clone() for buffer in buffers]
        for each in filter(_has_range, quantisers):  # The others cannot quantise without looking.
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
    """An observer's first look also sets the shapes."""
    with torch.inference_mode(buffer.is_inference()):
        if buffer.shape != values.shape:
            buffer.resize_(values.shape)
        buffer.data.copy_(values)
