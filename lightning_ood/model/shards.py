"""A model whose weights are spread over ranks, by either FSDP or by tensor parallelism."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_ood import private
from lightning_ood.checks import is_a
from lightning_ood.model.call import Chain
from lightning_ood.model.splits import reassembled, reassembling
from lightning_ood.private import is_dtensor


def shards_of(outer: nn.Module, mesh: Any = None) -> "Shards | None":
    """The model's shards, or None if every rank has all the weights and its own rows.

    Args:
        outer: The model with all its wrappers.
        mesh: That of Lightning's `ModelParallelStrategy`.
    """
    if any(hasattr(each, "ds_id") for each in outer.parameters()):
        raise ValueError("DeepSpeed's stage 3 is not supported. Use stage 1 or 2, or FSDP.")
    kinds = "FullyShardedDataParallel", "FSDPModule"
    is_sharded = any(is_a(each, *kinds) for each in outer.modules())
    if is_sharded or mesh is not None or any(map(is_dtensor, outer.parameters())):
        return Shards(outer, mesh)
    return None


class Shards:
    """Access to a sharded model. All ranks must make the same calls, which `Lockstep` ensures.

    Attributes:
        group: The ranks that have other rows than this one, with this one. None is all ranks.
        share: This rank's place among those.
        exchanging: The modules whose forward passes wait for other ranks.
    """

    def __init__(self, outer: nn.Module, mesh: Any) -> None:
        self._modules = modules = list(outer.modules())
        self._wrappers: list[Any] = [
            each for each in modules if is_a(each, "FullyShardedDataParallel")
        ]
        self._units: list[Any] = [each for each in modules if is_a(each, "FSDPModule")]
        spread: list[Any] = [each for each in outer.parameters() if is_dtensor(each)]
        if (spread or self._units) and not private.KNOWS_DTENSORS:
            raise ValueError("FSDP2 and tensor parallelism need torch 2.7 or later. Or use FSDP1.")
        self._slices = {k: v for each in self._wrappers for k, v in private.slices(each).items()}
        self.reshard()
        self._places = [(module, name) for module in modules for name in _own_names(module)]
        self._numbers = {place: number for number, place in enumerate(self._places)}
        meshes = [each.device_mesh for each in spread]
        rows = self._data_parallel(meshes) if mesh is None else mesh["data_parallel"]
        replicas = rows if isinstance(rows, int) else rows.size()
        self.is_tensor_parallel = replicas < dist.get_world_size()
        self.is_one_replica, self.group, self.share = replicas == 1, None, dist.get_rank()
        if self.is_tensor_parallel:
            self.group = None if replicas == 1 else rows.get_group()
            self.share = 0 if replicas == 1 else rows.get_local_rank()
        self._split = [
            each for each in modules if self.is_tensor_parallel and private.is_styled(each)
        ]
        self.exchanging = list(dict.fromkeys([*self._wrappers, *self._units, *self._split]))
        self.device = self._device(outer, meshes)

    def _device(self, outer: nn.Module, meshes: list[Any]) -> torch.device:
        """Where the model computes, even if its weights are offloaded."""
        if self._wrappers:
            return self._wrappers[0].compute_device
        if meshes and (kind := meshes[0].device_type) != "cpu":
            return torch.device(kind, torch.accelerator.current_device_index())
        return next((each.device for each in outer.parameters()), torch.device("cpu"))

    def _data_parallel(self, meshes: list[Any]) -> Any:
        """The data-parallel mesh, or only its size if it is all ranks or just this one."""
        world = dist.get_world_size()
        if self._wrappers:
            return world
        rows = max(private.meshes_of(self._units), key=lambda each: each.size(), default=None)
        if max((each.size() for each in meshes), default=world) < world or (
            rows is not None and rows.size() < world and rows.ndim > 1
        ):
            raise ValueError(
                "The model's device mesh must span all ranks, and under tensor parallelism have "
                "one data-parallel dimension. Pipeline parallelism is not supported."
            )
        return 1 if rows is None else rows

    # Weights

    def place_of(self, module: nn.Module, name: str) -> int | None:
        """A sharded weight's number, which is the same on every rank. None for a whole weight."""
        return self._numbers.get((module, name))

    @torch.inference_mode(False)
    @torch.no_grad()
    def gathered(self, place: int) -> Tensor:
        self.reshard()
        module, name = self._places[place]
        if (part := self._slices.get((module, name))) is None:
            tensor = getattr(module, name).detach()
            return tensor.to(self.device).full_tensor() if is_dtensor(tensor) else tensor
        own = part.local()
        flat = torch.zeros(part.shape.numel(), dtype=own.dtype, device=self.device)
        flat[part.start : part.start + len(own)] = own
        if part.group is not None:  # As bytes, since 0 + -0 would lose its sign.
            dist.all_reduce(flat.view(torch.uint8), group=part.group)
        return flat.as_strided(part.shape, part.strides)

    def local(self, module: nn.Module, name: str) -> Tensor:
        """This rank's part of a weight, to read or to write once the model is resharded."""
        if (part := self._slices.get((module, name))) is not None:
            return part.local()
        tensor = getattr(module, name)
        return private.innermost(tensor) if is_dtensor(tensor) else tensor

    def shape_of(self, module: nn.Module, name: str) -> torch.Size:
        return (self._slices.get((module, name)) or getattr(module, name)).shape

    def part_of(self, module: nn.Module, name: str, whole: Tensor) -> Tensor:
        """The part of `whole` that this rank would hold as that weight."""
        from torch.distributed.tensor import distribute_tensor

        if (part := self._slices.get((module, name))) is not None:
            flat = whole.new_empty(whole.numel())
            flat.as_strided(part.shape, part.strides).copy_(whole)
            return flat[part.start : part.start + len(part.local())]
        if not is_dtensor(like := getattr(module, name)):
            return whole
        spread = distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)
        return spread.to_local()

    def reshard(self) -> None:
        """Free the gathered weights that FSDP keeps after a forward pass for the backward pass."""
        for unit in self._units:
            unit.reshard()
        for wrapper in self._wrappers:
            if private.is_idle(wrapper):
                private.reshard(wrapper)

    # Forward passes

    @contextmanager
    def resharding(self) -> Iterator[None]:
        """Reshard around a forward pass, and reset FSDP's state if the pass raises."""
        idle = [each for each in (*self._wrappers, *self._units) if private.is_idle(each)]
        self.reshard()
        try:
            yield
        except BaseException:
            for each in idle:
                private.make_idle(each)
            raise
        finally:
            self.reshard()

    def prepare(self, module: nn.Module) -> None:
        """Call just before a module of `exchanging` runs, to gather its weights if FSDP cannot."""
        if module in self._units and private.gathers_in_inference_mode(module):
            _unshard(module)

    def reassembling(self) -> AbstractContextManager[None]:
        return reassembling(self._split)

    def through(self, network: nn.Module, run: Callable[[nn.Module, Any], Any], inputs: Any) -> Any:
        """`run(network, inputs)`, with the weights at hand that modules around `network` hold."""
        parts = [network]
        if isinstance(network, Chain):
            wrapped = {each.module: each for each in self._wrappers}
            network = Chain(parts := [wrapped.get(each, each) for each in network.parts])

        def is_around(outer: nn.Module) -> bool:
            return any(inner in parts and inner is not outer for inner in outer.modules())

        for unit in filter(is_around, self._units):
            private.start_as_root(unit)
            _unshard(unit)
        call = partial(run, network)
        for wrapper in reversed(self._wrappers):  # In a step, the outermost is under way already.
            if private.is_idle(wrapper) and is_around(wrapper):
                call = partial(private.call_inside, wrapper, call)
        with self.reassembling():
            return reassembled(call(inputs))

    def named(self, network: nn.Module) -> list[int]:
        """Describe `network` by numbers, from which `found` rebuilds it on another rank."""
        parts = network.parts if isinstance(network, Chain) else [network]
        return [self._modules.index(each) for each in parts]

    def found(self, numbers: list[int]) -> nn.Module:
        parts = [self._modules[number] for number in numbers]
        return parts[0] if len(parts) == 1 else Chain(parts)


def _unshard(unit: Any) -> None:
    with torch.inference_mode(private.gathers_in_inference_mode(unit)), torch.no_grad():
        unit.unshard()


def _own_names(module: nn.Module) -> list[str]:
    """The module's own weights' names, sorted since FSDP registers them anew in each pass."""
    buffers = (each for each in module.named_buffers("", False, False) if is_dtensor(each[1]))
    return sorted(name for name, _ in (*module.named_parameters("", False, False), *buffers))
