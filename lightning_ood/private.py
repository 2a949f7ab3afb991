"""Every private name of torch and Lightning that the package reads. Check it when they upgrade."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


def changes_to(tensor: Tensor) -> int:
    """How often it has been changed in place."""
    return tensor._version


def is_saved_in(module: nn.Module, name: str) -> bool:
    """Whether checkpoints hold the module's own parameter or buffer of this name."""
    return name not in module._non_persistent_buffers_set


def plain_name(name: str) -> str:
    """Without the level that `torch.compile` inserts."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def is_compiled(model: nn.Module) -> bool:
    marks = ("_orig_mod", "_compiled_call_impl", "_compiler_ctx")
    return any(getattr(part, mark, None) is not None for part in model.modules() for mark in marks)


def traced_as_in_export(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compile` runs it to find its graph, and does not read its code. Public from 2.14."""
    return torch._dynamo.nonstrict_trace(function)


def own_batch_sampler(batch_sampler: Any) -> Any:
    """The user's, from under the wrapper of `trainer.predict`."""
    return getattr(batch_sampler, "_batch_sampler", batch_sampler)


def own_sampler(sampler: Any) -> Any:
    """The user's, from under Lightning's wrapper for several ranks."""
    return getattr(getattr(sampler, "dataset", None), "_sampler", sampler)


def own_loader(loader: Any) -> Any:
    """The user's, from under Fabric's wrapper."""
    return loader._dataloader if type(loader).__name__ == "_FabricDataLoader" else loader


def fabric_precision(model: nn.Module) -> Any:
    """The precision plugin of a module that Fabric has set up, and otherwise None."""
    wrapper: Any = model
    return wrapper._strategy.precision if type(model).__name__ == "_FabricModule" else None


RESULTS_PRINTER = "_print_results"
"""The method of an evaluation loop that takes its results and prints them as a table."""


def checkpoint_of(trainer: Any) -> dict[str, Any]:
    """What `save_checkpoint` saves. That would leave the other ranks waiting if rank 0 failed."""
    return trainer._checkpoint_connector.dump_checkpoint(weights_only=False)


@contextmanager
def signal_handlers_of(trainer: Any) -> Iterator[None]:
    """The handlers of training, which Lightning removes before `on_fit_end`."""
    trainer._signal_connector.register_signal_handlers()
    try:
        yield
    finally:
        trainer._signal_connector.teardown()
