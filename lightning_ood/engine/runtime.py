"""How batches reach a model: its device and its precision."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn

from lightning_ood import distributed
from lightning_ood.checks import is_a, working_device
from lightning_ood.model.hooks import evaluating, uncompiled
from lightning_ood.model.observers import fake_quantisers, not_observing
from lightning_ood.model.shards import Shards, shards_of
from lightning_ood.model.weights import dtype_of, weights
from lightning_ood.private import fabric_strategy, is_dtensor
from lightning_ood.randomness import keeping_random_state

_WRAPPERS = "_FabricModule", "DistributedDataParallel", "DataParallel", "FullyShardedDataParallel"


class Runtime:
    """All that the engine knows of where it runs. This base class serves plain torch and Fabric.

    Attributes:
        model: The model without the wrappers of DDP, FSDP1 and Fabric.
        plugin: Fabric's or the Trainer's precision plugin, if there is one.
        shards: How the weights are sharded, or None if every rank has them all.
    """

    shards: Shards | None
    signals: set[int] | None = None
    """The signals that have arrived, and will be handled once the running pass has stopped."""

    def __init__(self, model: Any) -> None:
        strategy = fabric_strategy(model)
        self.plugin = strategy and strategy.precision
        self.shards = shards_of(model, mesh_of(strategy))
        while is_a(model, *_WRAPPERS):
            model = model.module
        self.model: nn.Module = model

    @property
    def model_device(self) -> torch.device:
        if self.shards:
            return self.shards.device
        return next((tensor.device for _, tensor in weights(self.model)), torch.device("cpu"))

    @property
    def device(self) -> torch.device:
        """Where statistics and scores are computed."""
        return working_device(self.model_device)

    @property
    def shows_progress(self) -> bool:
        return distributed.is_first() and sys.stderr.isatty()

    @property
    def owners(self) -> list[Any]:
        """The user's objects, on which to look for a tokenizer."""
        return [self.model]

    def transfer(self, batch: Any, index: int = 0) -> Any:
        """The batch as the model takes it. `index` is its loader's place in the evaluation."""
        device, dtype = self.model_device, dtype_of(self.model)

        def move(tensor: Tensor) -> Tensor:
            return tensor.to(device, dtype if tensor.is_floating_point() else None)

        return self.convert(apply_to_collection(batch, Tensor, move, allow_frozen=True))

    def convert(self, inputs: Any) -> Any:
        return inputs if self.plugin is None else self.plugin.convert_input(inputs)

    def call(self, network: nn.Module, run: Callable[[nn.Module, Any], Any], inputs: Any) -> Any:
        """Call `run(network, inputs)` on the model or a part. If sharded, every rank must call."""
        return self.shards.through(network, run, inputs) if self.shards else run(network, inputs)

    def reassembling(self) -> AbstractContextManager[None]:
        """A context for recording the user's own pass, whose activations may be sharded."""
        return self.shards.reassembling() if self.shards else nullcontext()

    @contextmanager
    def precision(self) -> Iterator[None]:
        """A forward pass's context: the plugin's precision, with quantisers' ranges frozen."""
        with (
            nullcontext() if self.plugin is None else self.plugin.forward_context(),
            not_observing(self._quantisers) if self._quantisers else nullcontext(),
        ):
            yield

    @cached_property
    def _quantisers(self) -> list[nn.Module]:
        return fake_quantisers(self.model)

    @contextmanager
    def undisturbed(self) -> Iterator[None]:
        """Run in eval mode without gradients, then restore the random state, modes and buffers."""
        with (
            keeping_random_state(self.model_device),
            torch.inference_mode(False),
            torch.no_grad(),
            uncompiled,
            _keeping_adapters_apart(self.model),
            evaluating(self.model),
            self.keeping_buffers(),
        ):
            yield

    @contextmanager
    def keeping_buffers(self) -> Iterator[None]:
        before = {name: buffer.clone() for name, buffer in self._buffers()}
        try:
            yield
        finally:
            self._set_buffers(before)

    def share_buffers(self) -> None:
        """Copy rank 0's buffers, which checkpoints hold, as BatchNorm's differ between ranks."""
        if distributed.world_size() > 1 or self.shards:
            own = {name: buffer.cpu() for name, buffer in self._buffers()}
            self._set_buffers(distributed.from_rank(own))

    def _buffers(self) -> list[tuple[str, Tensor]]:
        return [(name, each) for name, each in self.model.named_buffers() if not is_dtensor(each)]

    def _set_buffers(self, values: dict[str, Tensor]) -> None:
        """Copy without comparing first, which would stall a GPU, and unnoticed by autograd."""
        for name, buffer in self._buffers():
            writable = buffer.layout == torch.strided and 0 not in buffer.stride()
            if writable and name in values and values[name].shape == buffer.shape:
                with torch.inference_mode(buffer.is_inference()):
                    buffer.data.copy_(values[name])


def mesh_of(strategy: Any) -> Any:
    return strategy.device_mesh if is_a(strategy, "ModelParallelStrategy") else None


@contextmanager
def _keeping_adapters_apart(model: nn.Module) -> Iterator[None]:
    """Undo loralib's merging of adapters into weights on `eval()`, which would stop training."""
    apart = [m for m in model.modules() if m.training and vars(m).get("merged") is False]
    before = [
        (each, each.detach().to("cpu", copy=True)) for part in apart for each in part.parameters()
    ]
    try:
        yield
    finally:
        for part in apart:
            vars(part)["merged"] = False
        for parameter, values in before:
            parameter.data.copy_(values)
