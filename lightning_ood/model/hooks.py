"""Watching a model's submodules, and leaving no trace."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from copy import copy
from functools import cache, partial
from typing import Any, Self

import torch
from torch import nn

from lightning_ood.functional.numerics import SharedSetting
from lightning_ood.model.splits import reassembled
from lightning_ood.model.weights import shapes_in
from lightning_ood.private import plain_name

Tap = Callable[[tuple, dict[str, Any], Any], Any]
"""`(args, kwargs, output) -> what to keep`. It must copy, as a later layer may work in place."""

_registering = threading.Lock()

# Hooks that are added after a module was compiled never fire in its compiled code.
uncompiled = SharedSetting(lambda: torch.compiler.set_stance("force_eager"))


def submodules(model: nn.Module) -> dict[str, nn.Module]:
    """By name. The model itself is `""`."""
    return {plain_name(name): part for name, part in model.named_modules(remove_duplicate=False)}


def ancestors(name: str) -> list[str]:
    """The names of the modules from the model down to `name` itself."""
    parts = name.split(".") if name else []
    return [".".join(parts[:depth]) for depth in range(len(parts) + 1)]


def copies_of(name: str, modules: Mapping[str, nn.Module]) -> list[str]:
    """The other modules that are built as this network is, such as its moving average."""

    def kind(module: nn.Module) -> type:
        """FSDP2 gives each module that it shards a new subclass."""
        bases = type(module).__bases__
        return bases[-1] if bases[0].__name__ == "FSDPModule" else type(module)

    network = modules[name]
    alike = {n: m for n, m in modules.items() if kind(m) is kind(network) and m is not network}
    own = shapes_in(network) if alike and any(network.children()) else set()
    return [other for other, module in alike.items() if set() < shapes_in(module) <= own]


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """In eval mode. Each submodule gets its own mode back, so a frozen BatchNorm stays frozen."""
    modes = [(part, part.training) for part in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for part, training in modes:
            part.training = training


def dropout_layers(model: nn.Module) -> list[nn.Module]:
    kinds = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)
    return [part for part in model.modules() if isinstance(part, kinds) and part.p]


@contextmanager
def changing(
    inputs: Iterable[tuple[nn.Module, Callable]] = (),
    outputs: Iterable[tuple[nn.Module, Callable]] = (),
) -> Iterator[None]:
    """With hooks that may replace what modules get or return, on this thread alone.

    Those for inputs take `(module, args, kwargs)`, and the others `(module, args, output)`.
    """
    thread = threading.get_ident()

    def here(hook: Callable) -> Callable:
        return lambda *call: hook(*call) if threading.get_ident() == thread else None

    with ExitStack() as hooks:
        with _registering:
            for module, hook in inputs:
                hooks.enter_context(module.register_forward_pre_hook(here(hook), with_kwargs=True))
            for module, hook in outputs:
                hooks.enter_context(module.register_forward_hook(here(hook)))
        yield


def dropping(model: nn.Module) -> AbstractContextManager[None]:
    """With dropout active on this thread alone, which switching the model's mode would not be."""

    def drop(layer: nn.Module, _: tuple, output: Any) -> Any:
        twin = copy(layer)
        twin.training = True
        return twin.forward(output)

    return changing(outputs=[(layer, drop) for layer in dropout_layers(model)])


class Recording:
    """Inside `with`, keeps what each tap makes of its module's calls on this thread.

    Args:
        taps: By any key, a module and its tap.
        before: The keys whose taps run before their module, with None as its output.
    """

    def __init__(self, taps: Mapping[Any, tuple[nn.Module, Tap]], before: Any = ()) -> None:
        self.kept: dict[Any, list[Any]] = defaultdict(list)
        self._taps, self._before = taps, before
        self._thread: int | None = None

    def __enter__(self) -> Self:
        self._thread = threading.get_ident()
        # Outside the compiler's sight, so that a hook cannot be traced into the user's graph.
        keep = Recording._keep if torch.compiler.is_compiling() else _keep_eagerly()
        with _registering:  # torch numbers its hooks with an unguarded counter.
            self._handles = [
                (
                    module.register_forward_pre_hook
                    if key in self._before
                    else module.register_forward_hook
                )(partial(keep, self, key), with_kwargs=True)
                for key, (module, _) in self._taps.items()
            ]
        return self

    def __exit__(self, *_: object) -> None:
        self._thread = None
        for handle in self._handles:
            handle.remove()

    def _keep(
        self, key: Any, _: nn.Module, args: tuple, kwargs: Any = None, output: Any = None
    ) -> None:
        if threading.get_ident() == self._thread:
            output, args, kwargs = reassembled((output, args, kwargs))
            args, output = tuple(map(_dequantised, args)), _dequantised(output)
            self.kept[key].append(self._taps[key][1](args, kwargs, output))


@cache
def _keep_eagerly() -> Callable[..., None]:
    """Made on first use, as it imports the compiler."""
    return torch.compiler.disable(Recording._keep)


def _dequantised(value: Any) -> Any:
    return value.dequantize() if isinstance(value, torch.Tensor) and value.is_quantized else value
