"""Telling whether a model still has the weights that a suite was fitted on."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from lightning_ood.private import is_saved_in, plain_name

Fingerprint = dict[str, str]
"""For each parameter and buffer, the digests of the forms in which it counts as the same."""


def weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The parameters and buffers that a checkpoint holds."""
    for prefix, module in model.named_modules():
        own = [
            *module.named_parameters(prefix, recurse=False),
            *module.named_buffers(prefix, False),
        ]
        for name, tensor in own:
            if is_saved_in(module, name.rpartition(".")[2]):
                yield plain_name(name), tensor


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


def short_name(saved: Mapping[str, str]) -> str:
    return hashlib.sha256("".join(saved.values()).encode()).hexdigest()[:10]


@contextmanager
def holding(model: nn.Module, values: Mapping[str, Tensor]) -> Iterator[None]:
    """With other weights, such as a checkpoint's, for a while."""
    own = {name: tensor.detach().to("cpu", copy=True) for name, tensor in weights(model)}
    try:
        _assign(model, values)
        yield
    finally:
        _assign(model, own)


@torch.no_grad()
def _assign(model: nn.Module, values: Mapping[str, Tensor]) -> None:
    for name, tensor in weights(model):
        if name in values and values[name].shape == tensor.shape:
            tensor.copy_(values[name])
