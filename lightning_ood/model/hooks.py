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
    """Every module by each of its names. The model itself is `""`."""
    return {plain_name(name): part for name, part in model.named_modules(remove_duplicate=False)}


def by_first_name(model: nn.Module) -> dict[str, nn.Module]:
    """As `submodules`, but a module that is registered twice goes by its first name alone."""
    modules = submodules(model)
    first = {id(part): name for name, part in reversed(modules.items())}
    return {name: part for name, part in modules.items() if first[id(part)] == name}


def ancestors(name: str) -> list[str]:
    """The names of the modules from the model down to `name` itself."""
    parts = name.split(".") if name else []
    return [".".join(parts[:depth]) for depth in range(len(parts) + 1)]


def copies_of(name: str, modules: Mapping[str, nn.Module]) -> list[str]:
    """The names of modules with this network's architecture, such as its moving average."""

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
    """Switch to eval mode, then restore each submodule's own, so frozen layers stay frozen."""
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
    """Install hooks that may replace what modules get or return, for this thread alone.

    Input hooks take `(module, args, kwargs)`, and output hooks `(module, args, output)`.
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
    """Turn dropout on for this thread alone. Switching the model's mode would affect all."""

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
        # Hide the hook from the compiler, which would trace it into the user's graph.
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
    """The hook with compiling disabled. It is made lazily, as that imports the compiler."""
    return torch.compiler.disable(Recording._keep)


def _dequantised(value: Any) -> Any:
    return value.dequantize() if isinstance(value, torch.Tensor) and value.is_quantized else value
