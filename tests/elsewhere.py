"""A second device without a GPU: tensors that hold real values, but say that they are on `meta`.

Fake tensors have no values, which fitting needs. Like CUDA's, these refuse to meet a CPU tensor
that is no scalar and no index, a CPU generator, or NumPy.
"""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

ELSEWHERE, CPU = torch.device("meta"), torch.device("cpu")
_INDEXING = "index", "index_put", "index_put_", "_index_put_impl_"


class Away(torch.Tensor):
    @staticmethod
    def __new__(cls, values):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            values.shape,
            strides=values.stride(),
            storage_offset=values.storage_offset(),
            dtype=values.dtype,
            device=ELSEWHERE,
        )
        tensor.held = values
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return _run(function, args, kwargs or {})

    def tolist(self):
        return self.held.tolist()

    def __repr__(self):
        return f"Away({self.held})"

    def __format__(self, form):
        return format(self.held, form)


def _run(function, args, kwargs):
    name, target = function.overloadpacket.__name__, kwargs.get("device")
    is_away = any(isinstance(each, Away) for each in tree_leaves((args, kwargs)))
    if not is_away and target != ELSEWHERE:
        return function(*args, **kwargs)
    operands = tree_leaves((args, kwargs))
    if name in _INDEXING:
        operands = tree_leaves((args[:1], args[2:]))
    strays = [each for each in operands if type(each) is torch.Tensor and each.ndim]
    if (is_away and strays and name != "copy_") or kwargs.get("generator") is not None:
        raise RuntimeError(f"Expected all tensors to be on the same device, in {function}.")
    given, named = tree_map_only(Away, lambda each: each.held, (args, kwargs))
    result = function(*given, **named | ({"device": CPU} if target else {}))
    if name == "_to_copy" and target == CPU:
        return result
    if target == CPU or (name == "copy_" and not isinstance(args[0], Away)):
        return result
    if function._schema.is_mutable and "out" not in kwargs:
        return args[0]
    return kwargs["out"] if "out" in kwargs else tree_map_only(torch.Tensor, Away, result)


class _Operations(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return _run(function, args, kwargs or {})


class _Constructors(TorchFunctionMode):
    """These copy their data to a device without the dispatcher."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if name == "new_tensor" and isinstance(args[0], Away):
            options = {"dtype": args[0].dtype, "device": ELSEWHERE} | kwargs
            return self.__torch_function__(torch.tensor, types, args[1:], options)
        if name in ("tensor", "as_tensor") and torch.device(kwargs.get("device") or CPU) != CPU:
            return function(*args, **kwargs | {"device": None}).to(ELSEWHERE)
        if name in ("__getitem__", "__setitem__") and isinstance(args[0], Away):
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            index = tuple(torch.tensor(x) if isinstance(x, list) and x else x for x in index)
            rest = [
                x if torch.is_tensor(x) else torch.tensor(x, dtype=args[0].dtype) for x in args[2:]
            ]
            return function(args[0], index, *rest)
        return function(*args, **kwargs)


@contextmanager
def second_device():
    """`meta` has no generator and no autocast, so the CPU's stand in."""

    def as_on_the_cpu(function):
        return lambda _="cpu", *args, **kwargs: function("cpu", *args, **kwargs)

    class Autocast(torch.autocast):
        def __init__(self, device_type, *args, **kwargs):
            super().__init__("cpu", *args, **kwargs)

    stand_ins = patch.multiple(
        torch,
        get_device_module=lambda _: SimpleNamespace(manual_seed=int),
        get_autocast_dtype=as_on_the_cpu(torch.get_autocast_dtype),
        is_autocast_enabled=as_on_the_cpu(torch.is_autocast_enabled),
        autocast=Autocast,
    )
    with stand_ins, _Constructors(), _Operations():
        yield
