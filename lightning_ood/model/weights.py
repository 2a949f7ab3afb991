"""Telling whether a model still has the weights that a suite was fitted on."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from lightning_ood.model.observers import is_observer
from lightning_ood.private import is_saved_in, plain_name

Fingerprint = dict[str, str]
"""For each parameter and buffer, the digests of the forms in which it counts as the same."""


def weights(model: nn.Module, *, observed: bool = False) -> Iterator[tuple[str, Tensor]]:
    """The parameters and buffers that a checkpoint holds.

    Quantisation's observers change theirs in any forward pass, so those need `observed`.
    """
    for prefix, module in model.named_modules():
        own = list(module.named_parameters(prefix, recurse=False))
        if observed or not is_observer(module):
            own += module.named_buffers(prefix, False)
        for name, tensor in own:
            if is_saved_in(module, name.rpartition(".")[2]):
                yield plain_name(name), tensor


def dtype_of(model: nn.Module) -> torch.dtype | None:
    """That of its first floating-point parameter, if it has one."""
    return next((each.dtype for each in model.parameters() if each.is_floating_point()), None)


def fingerprint(model: nn.Module, *, castable: bool = False) -> Fingerprint:
    """With `castable`, it also stands for the same weights cast to float16 or bfloat16."""
    found = {}
    for name, tensor in weights(model):
        forms = [tensor := tensor.detach().cpu()]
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
    """That of the submodule of this name."""
    start = f"{prefix}." if prefix else ""
    return {name.removeprefix(start): d for name, d in whole.items() if name.startswith(start)}


def are_among(saved: Mapping[str, str], values: Mapping[str, Tensor]) -> bool:
    """Whether a checkpoint's values, which may leave out frozen ones, are these weights."""
    shared = [name for name in reversed(list(saved)) if name in values]  # The head differs first.
    return bool(shared) and all(_digest(values[name].detach()) in saved[name] for name in shared)


def short_name(saved: Mapping[str, str]) -> str:
    return hashlib.sha256("".join(saved.values()).encode()).hexdigest()[:10]


def nudged(model: nn.Module) -> dict[str, Tensor]:
    """Other values for the trainable parameters that start at a constant.

    An adapter that starts at zero, or a temperature at one, hides its part until it has trained.
    """
    generator, values = torch.Generator().manual_seed(0), {}
    for name, tensor in weights(model):
        trains = tensor.requires_grad and tensor.layout == torch.strided
        if trains and tensor.numel() and (tensor == tensor.flatten()[0]).all():
            signs = torch.randint(2, tensor.shape, generator=generator) * 2 - 1
            size = tensor[0].numel() ** -0.5 if tensor.ndim > 1 else 0.1
            values[name] = tensor.detach().cpu() + size * (signs if tensor.numel() > 1 else 1)
    return values


@contextmanager
def holding(model: nn.Module, values: Mapping[str, Tensor]) -> Iterator[None]:
    """With other weights, such as a checkpoint's, for a while."""
    changed = ((name, each) for name, each in weights(model, observed=True) if name in values)
    own = {name: tensor.detach().to("cpu", copy=True) for name, tensor in changed}
    try:
        _assign(model, values)
        yield
    finally:
        _assign(model, own)


def _assign(model: nn.Module, values: Mapping[str, Tensor]) -> None:
    """Unseen by autograd, as a rehearsal may come between a forward and a backward pass."""
    for name, tensor in weights(model, observed=True):
        if name in values and values[name].shape == tensor.shape:
            tensor.data.copy_(values[name].detach())
