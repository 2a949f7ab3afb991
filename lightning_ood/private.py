"""Every private name of torch and Lightning that the package reads, and every way in which their
supported versions differ. Check it when they upgrade.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_WRAPPED = "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"


def changes_to(tensor: Tensor) -> int:
    """How often the tensor has been changed in place."""
    return tensor._version


def is_saved_in(module: nn.Module, name: str) -> bool:
    """Whether checkpoints hold the module's own parameter or buffer of this name."""
    return name not in module._non_persistent_buffers_set


def plain_name(name: str) -> str:
    """A dotted name without the levels that compiling, FSDP1 and checkpointing insert."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPED)


def is_compiled(model: nn.Module) -> bool:
    marks = ("_orig_mod", "_compiled_call_impl", "_compiler_ctx")
    return any(getattr(part, mark, None) is not None for part in model.modules() for mark in marks)


TRACES_MODULES = torch.__version__ >= "2.11"
"""Whether `nonstrict_trace` takes a module as an argument."""


def traced_as_in_export(function: Callable[..., Any]) -> Callable[..., Any]:
    """Have `torch.compile` trace the function by running it, and not by reading its code."""
    if TRACES_MODULES:
        return torch._dynamo.nonstrict_trace(function)
    # Under `fullgraph=True`, torch's error quotes this line with its comment.
    return torch.compiler.disable(function)  # Export needs torch 2.10, and one graph 2.11.


is_exporting = getattr(torch.compiler, "is_exporting", torch.compiler.is_compiling)
"""torch 2.6 cannot tell exporting from compiling."""


EXPORTS = torch.__version__ >= "2.10"
"""Earlier exporters fail on most guards, or fall back on a trace that fixes the batch size."""


def require_exportable() -> None:
    if not EXPORTS and (is_exporting() or torch.jit.is_tracing()):
        raise RuntimeError("Exporting a guard needs torch 2.10 or later.")


def precision_backends() -> tuple[Any, ...]:
    """The backends that have an `fp32_precision`. Before torch 2.9 there are none."""
    onednn: Any = torch.backends.mkldnn
    has_own = hasattr(onednn, "matmul")
    return (torch.backends.cuda.matmul, onednn.matmul, onednn.conv) if has_own else ()


LOADS_SAFELY = torch.__version__ >= "2.10"
"""Before torch 2.10, a crafted file can corrupt memory despite `weights_only` (CVE-2026-24747)."""


def takes(function: Callable[..., Any], keyword: str) -> bool:
    return keyword in inspect.signature(function).parameters


def own_batch_sampler(batch_sampler: Any) -> Any:
    """The user's batch sampler, which `trainer.predict` wraps."""
    return getattr(batch_sampler, "_batch_sampler", batch_sampler)


def own_sampler(sampler: Any) -> Any:
    """The user's sampler, which Lightning wraps when there are several ranks."""
    return getattr(getattr(sampler, "dataset", None), "_sampler", sampler)


def own_loader(loader: Any) -> Any:
    """The user's loader, which Fabric wraps."""
    return loader._dataloader if type(loader).__name__ == "_FabricDataLoader" else loader


def fabric_strategy(model: nn.Module) -> Any:
    """The strategy of a module that Fabric has set up, or None for any other module."""
    wrapper: Any = model
    return wrapper._strategy if type(model).__name__ == "_FabricModule" else None


RESULTS_PRINTER = "_print_results"
"""The method of an evaluation loop that takes its results and prints them as a table."""


def stores_checkpoints(logger: Any) -> bool:
    """Whether an MLflow or W&B logger was given `log_model`."""
    return bool(getattr(logger, "_log_model", False))


def checkpoint_of(trainer: Any) -> dict[str, Any]:
    """The content of a checkpoint. `save_checkpoint` itself would hang if rank 0 failed."""
    return trainer._checkpoint_connector.dump_checkpoint(weights_only=False)


@contextmanager
def signal_handlers_of(trainer: Any) -> Iterator[None]:
    """Reinstall the Trainer's signal handlers, which it removes before `on_fit_end`."""
    trainer._signal_connector.register_signal_handlers()
    try:
        yield
    finally:
        trainer._signal_connector.teardown()


# Sharded models. A wrapper is FSDP1's, and a unit is a module that FSDP2 has sharded.


def is_dtensor(value: Any) -> bool:
    """It checks the class's name, as the class is slow to import."""
    return type(value).__name__ == "DTensor"


def innermost(tensor: Any) -> Tensor:
    """The plain tensor inside a DTensor, or inside the result of an exchange that is under way."""
    tensor = tensor._local_tensor if is_dtensor(tensor) else tensor
    return tensor.elem if type(tensor).__name__ == "AsyncCollectiveTensor" else tensor


KNOWS_DTENSORS = torch.__version__ >= "2.7"
"""Before torch 2.7 nothing marks a tensor-parallel layer, so a part could pass for the whole."""


def is_styled(module: nn.Module) -> bool:
    """Whether `parallelize_module` has distributed the module."""
    return "_distribute_module_applied" in vars(module)


class Slice(NamedTuple):
    """This rank's part of a parameter that FSDP1 has flattened."""

    shape: torch.Size
    strides: tuple[int, ...]
    start: int
    flat: Any
    within: slice
    group: Any
    """The process group that shares the parameter, or None if every rank has all of it."""

    def local(self) -> Tensor:
        return getattr(self.flat, "_local_shard", self.flat).data[self.within]


def slices(wrapper: Any) -> dict[tuple[nn.Module, str], Slice]:
    """This rank's slice of each parameter. `summon_full_params` cannot be used inside a step."""
    if (handle := wrapper._handle) is None:
        return {}
    if not handle._use_orig_params or wrapper._fsdp_extension is not None:
        raise ValueError(
            "FSDP1 is supported with `use_orig_params=True`, which is Lightning's default, and "
            "without a tensor-parallel mesh. Otherwise use FSDP2's `fully_shard`."
        )
    flat, found = handle.flat_param, {}
    group = handle.process_group if handle.uses_sharded_strategy else None
    for info, shape, strides, own in zip(
        flat._param_infos, flat._shapes, flat._strides, flat._shard_param_infos, strict=True
    ):
        offset, start = own.offset_in_shard or 0, own.intra_param_start_idx or 0
        within = slice(offset, offset + (own.numel_in_shard or 0))
        found[info.module, info.param_name] = Slice(shape, strides, start, flat, within, group)
    for tied in flat._shared_param_infos:
        found[tied.module, tied.param_name] = found[tied.prim_module, tied.prim_param_name]
    return found


def reshard(wrapper: Any) -> None:
    """Free the wrapper's gathered weights, which it would reuse even if the shards changed."""
    from torch.distributed.fsdp._runtime_utils import _reshard

    handle, has_run = wrapper._handle, wrapper._is_root is not None
    if has_run and handle and handle.uses_sharded_strategy and not handle.needs_unshard():
        _reshard(wrapper, handle, free_unsharded_flat_param=True)


def call_inside(wrapper: Any, function: Callable[[Any], Any], inputs: Any) -> Any:
    """Run `function` with the wrapper's weights gathered. The wrapped module is not called."""
    stand_in = nn.Module().eval()
    stand_in.forward = function
    vars(wrapper)["_fsdp_wrapped_module"] = stand_in
    try:
        return wrapper(inputs)
    finally:
        del vars(wrapper)["_fsdp_wrapped_module"]


def _groups(unit: Any) -> list[Any]:
    state = unit._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return [each for each in groups if each is not None]


def meshes_of(units: list[Any]) -> list[Any]:
    return [group.mesh_info.mesh for unit in units for group in _groups(unit)]


def start_as_root(unit: Any) -> None:
    """Make this unit FSDP2's root. Otherwise the first to run would be, and this could not run."""
    unit._get_fsdp_state()._lazy_init()


def gathers_in_inference_mode(unit: Any) -> bool:
    """Whether the unit first ran in inference mode. It can then gather weights only there."""
    parameters = (each for group in _groups(unit) for each in group.fsdp_params)
    return any(kept.is_inference() for each in parameters for kept in each.all_gather_outputs)


def is_idle(part: Any) -> bool:
    """Whether a wrapper or unit is outside any pass."""
    is_unit = hasattr(type(part), "_get_fsdp_state")
    state = part._get_fsdp_state()._training_state if is_unit else part.training_state
    return state.name == "IDLE"


def make_idle(part: Any) -> None:
    """Reset a wrapper or unit after an error in its forward pass."""
    if hasattr(type(part), "_get_fsdp_state"):
        state = part._get_fsdp_state()
        state._state_ctx.iter_forward_root = None
        holders = [state, *_groups(part)]
    else:
        part.training_state = type(part.training_state).IDLE
        holders = [part._handle] if part._handle else []
    for each in holders:
        each._training_state = type(each._training_state).IDLE
