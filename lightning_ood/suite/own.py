"""Support for users' own detectors, which may train in `fit` and hold `nn.Module`s."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from copy import copy, deepcopy
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn

from lightning_ood import distributed
from lightning_ood.detectors import Detector
from lightning_ood.detectors.component import Component
from lightning_ood.randomness import keeping_random_state, seed_accelerator, seed_host
from lightning_ood.rows import Rows
from lightning_ood.statistics.base import moved

_WEIGHTS = "$weights"


def is_own(component: Component) -> bool:
    return not type(component).__module__.startswith("lightning_ood.")


def fitted_copy(detector: Detector, arguments: dict[str, Any], like: Rows) -> Detector:
    """A fitted copy of the detector, frozen and in the dtype of `like`."""

    def cast(value: Tensor) -> Tensor:
        return value.detach().to(like.dtype) if value.is_floating_point() else value

    trains = is_own(detector)
    detector = deepcopy(detector) if trains else copy(detector)
    for module in _modules(vars(detector)).values():
        module.to(like.device, like.dtype)
    with _training(like.device) if trains else nullcontext():
        detector.fit(**arguments)
    for name, value in vars(detector).items():
        if isinstance(value, Tensor | dict):
            setattr(detector, name, apply_to_collection(value, Tensor, cast, allow_frozen=True))
    for module in _modules(vars(detector)).values():
        _frozen(module.to(like.device, like.dtype))
    return detector


def _modules(state: dict[str, Any]) -> dict[str, nn.Module]:
    return {name: each for name, each in state.items() if isinstance(each, nn.Module)}


def _frozen(module: nn.Module) -> nn.Module:
    module.zero_grad()
    return module.eval().requires_grad_(False)


@contextmanager
def _training(device: torch.device) -> Iterator[None]:
    """Enable gradients and fix the seed, and restore the caller's random state afterwards."""
    with torch.enable_grad(), keeping_random_state(device):
        seed_host(0)
        seed_accelerator(device, 0)
        yield


def without_modules(state: dict[str, Any]) -> dict[str, Any]:
    """The state with each module replaced by its weights."""
    return state | {name: {_WEIGHTS: dict(x.state_dict())} for name, x in _modules(state).items()}


def restore_modules(component: Component, given: Component | None = None) -> None:
    """Undo `without_modules`: load the weights into copies of `given`'s modules, or `build`'s."""
    state = dict(vars(component))
    saved = {n: x[_WEIGHTS] for n, x in state.items() if isinstance(x, dict) and _WEIGHTS in x}
    if not saved:
        return
    lent = _modules({name: getattr(given, name, None) for name in saved})
    vars(component).update(deepcopy(lent))
    if len(lent) < len(saved):
        with _training(torch.device("cpu")):
            component.build()
    for name, weights in saved.items():
        if not isinstance(module := getattr(component, name), nn.Module):
            raise ValueError(
                f"`{type(component).__name__}.{name}` is a module, and a file holds only its "
                "weights. Make it in the method `build`, which loading calls; or, if it is an "
                "option, pass an instance that has it in `detectors=[...]`."
            )
        module.load_state_dict(weights, assign=True)
        state[name] = _frozen(module)
    vars(component).update(state)


def as_on_rank_0(components: Sequence[Component], device: torch.device) -> None:
    """Give every rank rank 0's components, except callables, which may not pickle. All call it."""
    states = (without_modules(vars(each)) for each in components)
    own = [{name: x for name, x in each.items() if not callable(x)} for each in states]
    for component, state in zip(components, distributed.from_rank(moved(own, "cpu")), strict=True):
        before = copy(component)
        vars(component).update(moved(state, device))
        restore_modules(component, before)
