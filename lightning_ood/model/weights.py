"""Telling whether a model still has the weights that a suite was fitted on."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from lightning_ood import distributed
from lightning_ood.model.observers import is_observer
from lightning_ood.private import is_saved_in, plain_name

if TYPE_CHECKING:
    from lightning_ood.model.shards import Shards

Fingerprint = dict[str, str]
"""For each parameter and buffer, the digests of the forms in which it counts as the same."""


class Weight(NamedTuple):
    """One parameter or buffer of a module. If it is sharded, only `whole` needs other ranks."""

    module: nn.Module
    key: str

    @property
    def held(self) -> Tensor:
        return getattr(self.module, self.key)

    @property
    def shape(self) -> torch.Size:
        shards = _shards()
        return shards.shape_of(*self) if shards else self.held.shape

    def whole(self) -> Tensor:
        lockstep = distributed.lockstep.get()
        return lockstep.whole(*self) if lockstep else self.held

    def local(self) -> Tensor:
        """This rank's shard, or the whole tensor if unsharded. Autograd does not see changes."""
        shards = _shards()
        return (shards.local(*self) if shards else self.held).data

    def assign(self, whole: Tensor) -> None:
        if whole.shape == self.shape:
            shards, whole = _shards(), whole.detach()
            self.local().copy_(shards.part_of(*self, whole) if shards else whole)


def _shards() -> "Shards | None":
    lockstep = distributed.lockstep.get()
    return lockstep.shards if lockstep else None


def _places(model: nn.Module, observed: bool = False) -> Iterator[tuple[str, Weight]]:
    """Each saved parameter and buffer by name.

    Quantisation observers change their buffers in every pass, so these count only if `observed`.
    """
    for prefix, module in model.named_modules():
        own = list(module.named_parameters(prefix, recurse=False))
        if observed or not is_observer(module):
            own += module.named_buffers(prefix, False)
        for name, _ in own:
            if is_saved_in(module, key := name.rpartition(".")[2]):
                yield plain_name(name), Weight(module, key)


def weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The parameters and buffers that a checkpoint holds, or this rank's shards of them."""
    return ((name, weight.held) for name, weight in _places(model))


def shapes_in(model: nn.Module) -> set[tuple[str, torch.Size]]:
    """The name and the unsharded shape of each of the model's parameters."""
    names = {plain_name(name) for name, _ in model.named_parameters()}
    return {(name, each.shape) for name, each in _places(model) if name in names}


def linear_map(layer: nn.Module) -> Any:
    """What `Head.of` takes: the layer itself or, in a sharded model, its whole weight and bias."""
    if _shards() is None or not isinstance(layer, nn.Linear):
        return layer
    if is_parametrized(layer):
        raise ValueError("The head of a sharded model cannot be parametrised. Use `layer=`.")
    return Weight(layer, "weight").whole(), Weight(layer, "bias").whole()


def dtype_of(model: nn.Module) -> torch.dtype | None:
    """The dtype of the model's first floating-point parameter, if it has one."""
    return next((each.dtype for each in model.parameters() if each.is_floating_point()), None)


def fingerprint(model: nn.Module, *, castable: bool = False) -> Fingerprint:
    """A digest of each weight. With `castable`, float16 and bfloat16 casts match it too."""
    found = {}
    for name, weight in _places(model):
        forms = [tensor := weight.whole().detach().cpu()]
        if castable and tensor.is_floating_point():
            forms += [tensor.half(), tensor.bfloat16()]
        found[name] = " ".join(map(_digest, forms))
    return found


def _digest(tensor: Tensor) -> str:
    tensor = tensor.to_dense()
    tensor = tensor.float() if tensor.is_floating_point() else tensor
    return hashlib.sha256(
        tensor.reshape(-1).contiguous().view(torch.uint8).numpy().data
    ).hexdigest()[:16]


def differences(saved: Mapping[str, str], current: Fingerprint) -> list[str]:
    """The names of the tensors that differ, or that only one side has."""
    changed = [name for name, digest in current.items() if digest not in saved.get(name, "")]
    return changed + [name for name in saved if name not in current]


def under(prefix: str, whole: Fingerprint) -> Fingerprint:
    """The part of a fingerprint that belongs to the submodule named `prefix`."""
    start = f"{prefix}." if prefix else ""
    return {name.removeprefix(start): d for name, d in whole.items() if name.startswith(start)}


def are_among(saved: Mapping[str, str], values: Mapping[str, Tensor]) -> bool:
    """Whether a checkpoint's `values` match the fingerprint. They may omit frozen weights."""
    shared = [name for name in reversed(list(saved)) if name in values]  # The head differs first.
    return bool(shared) and all(_digest(values[name].detach()) in saved[name] for name in shared)


def short_name(saved: Mapping[str, str]) -> str:
    return hashlib.sha256("".join(saved.values()).encode()).hexdigest()[:10]


def nudged(model: nn.Module) -> dict[str, Tensor]:
    """Perturbed values for the trainable parameters that are filled with one constant.

    An adapter that starts at zero, or a temperature at one, has no visible effect until trained.
    """
    generator, values = torch.Generator().manual_seed(0), {}
    for name, weight in _places(model):
        if not weight.held.requires_grad or weight.held.layout != torch.strided:
            continue
        if (tensor := weight.whole()).numel() and (tensor == tensor.flatten()[0]).all():
            signs = torch.randint(2, tensor.shape, generator=generator) * 2 - 1
            size = tensor[0].numel() ** -0.5 if tensor.ndim > 1 else 0.1
            values[name] = tensor.detach().cpu() + size * (signs if tensor.numel() > 1 else 1)
    return values


@contextmanager
def holding(model: nn.Module, values: Mapping[str, Tensor]) -> Iterator[None]:
    """Temporarily give the model other weights, such as a checkpoint's. Each is read once."""
    changed = {name: each for name, each in _places(model, observed=True) if name in values}
    _come_to_rest()
    own = {each: each.local().to("cpu", copy=True) for each in changed.values()}
    try:
        for name, weight in changed.items():
            weight.assign(values[name])
        yield
        _come_to_rest()
    finally:
        for weight, part in own.items():
            if part.shape == weight.local().shape:
                weight.local().copy_(part)


def _come_to_rest() -> None:
    """Wait for all ranks and free any gathered weights, so that the shards can be changed."""
    distributed.meet()
    if shards := _shards():
        shards.reshard()
