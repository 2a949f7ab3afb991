"""The usual layouts of a batch and of a model's output."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.distributions import Distribution

LABEL_KEYS = ("labels", "label", "targets", "target", "y")
_INPUT_KEYS = ("x", "image", "images", "img", "pixel_values", "input", "inputs", "features")
_WHOLE_BATCH_NAMES = ("batch", "sample", "example")

FORWARD_HINT = "Say how to call the model with `forward=lambda module, batch: ...`."


def parts_of(value: Any) -> Mapping[Any, Any]:
    """What a container holds, by key or index. Anything else has no parts."""
    if isinstance(value, Distribution):
        names = ("logits",) if hasattr(value, "logits") else ("mean", "variance")
        return {name: getattr(value, name) for name in names}
    if isinstance(value, Mapping):
        return value
    if hasattr(value, "_asdict"):
        return value._asdict()
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value):
        return vars(value)
    return value.to_dict() if is_graph(value) else {}


def is_graph(value: Any) -> bool:
    """Whether it is a PyTorch Geometric graph, or a batch of them."""
    return hasattr(type(value), "edge_stores")


def tensors_in(value: Any, path: str = "") -> dict[str, Tensor]:
    """Every tensor in a nested value, by its path, such as `logits` or `0`."""
    if isinstance(value, Tensor):
        return {path: value}
    if value is None or isinstance(value, int | float | str):  # Most of what a trace meets.
        return {}
    parts = (tensors_in(part, _joined(path, key)) for key, part in parts_of(value).items())
    return {path: tensor for part in parts for path, tensor in part.items()}


def _joined(path: str, key: Any) -> str:
    return f"{path}.{key}" if path else str(key)


def as_items(batch: Any) -> Sequence:
    """The batch as a sequence: `x` becomes `[x]`, so its path is the same as in `(x, y)`."""
    return batch if isinstance(batch, list | tuple) and not is_text(batch) else [batch]


def places_in(batch: Any) -> dict[str, Any]:
    """Every container and value among a batch's items by its path, the outer ones first."""
    places = [("", as_items(batch))]
    for path, value in places:
        if not isinstance(value, Tensor) and not is_text(value):
            places += [(_joined(path, key), part) for key, part in parts_of(value).items()]
    return dict(places)


def last_key(path: str) -> str:
    return path.rpartition(".")[2]


def first_tensor(value: Any) -> Tensor | None:
    return next((tensor for tensor in tensors_in(value).values() if tensor.ndim), None)


def takes_input(batch: Any, args: tuple, kwargs: dict[str, Any]) -> bool:
    """Whether a call's first tensor is the batch's own, unchanged."""
    inputs, given = first_tensor(batch), first_tensor([args, kwargs])
    if inputs is None or given is None or inputs.device != given.device:
        return False
    return inputs.equal(given)


def padding_marks(named: Any) -> list[Tensor]:
    """The masks of real positions and the sequence lengths, recognised by their usual names."""
    marks = (_mark(last_key(path), tensor) for path, tensor in tensors_in(named).items())
    return [mark for mark in marks if mark is not None]


def _mark(name: str, tensor: Tensor) -> Tensor | None:
    if tensor.ndim == 1 and not tensor.is_floating_point():
        return tensor if name.rpartition("_")[2] in ("lengths", "lens") else None
    if tensor.ndim != 2:
        return None
    if name == "attention_mask":
        return tensor != 0
    if name.endswith("padding_mask"):
        return tensor == 0
    # A plain "mask" may mark real tokens or padding, so assume that the first token is real.
    return tensor == tensor[:, :1] if name == "mask" else None


def by_parameter(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments by the names that `forward` gives them, or else by position.

    They are in signature order, so the first input is the same however the call is written.
    """
    names = _parameter_names(type(module).forward)
    named = {names[n] if n < len(names) else str(n): arg for n, arg in enumerate(args)}
    return named | {name: kwargs[name] for name in names if name in kwargs} | kwargs


@cache
def _parameter_names(forward: Callable) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]


def first_input(named: dict[str, Any]) -> Tensor | None:
    """A call's first numeric tensor, or else its first tensor of ids. Masks are skipped."""
    named = {name: value for name, value in named.items() if not is_listed(value)}
    found = [t for path, t in tensors_in(named).items() if t.ndim and "mask" not in last_key(path)]
    return next((tensor for tensor in found if is_numeric(tensor)), found[0] if found else None)


def is_numeric(tensor: Tensor) -> bool:
    """Whether its values are amounts, not ids. Images often come as bytes."""
    return tensor.layout == torch.strided and (
        tensor.is_floating_point() or tensor.dtype == torch.uint8
    )


def cloned(batch: Any) -> Any:
    graphs = {type(each) for each in as_items(batch) if is_graph(each)}
    return apply_to_collection(batch, (Tensor, *graphs), lambda x: x.clone(), allow_frozen=True)


def resized(batch: Any, rows: int, count: int) -> Any:
    """The batch with each tensor of `rows` rows cut or repeated to `count` rows."""

    def resize(tensor: Tensor) -> Tensor:
        return tensor[torch.arange(count) % rows] if tensor.shape[:1] == (rows,) else tensor

    return apply_to_collection(batch, Tensor, resize, allow_frozen=True)


def is_text(value: Any) -> bool:
    """Whether it is a list of strings, each of which is a row."""
    return (
        isinstance(value, list | tuple) and bool(value) and all(isinstance(x, str) for x in value)
    )


def is_listed(value: Any) -> bool:
    """Whether it is a list of images, as object detectors take to allow different sizes."""
    if not isinstance(value, list | tuple) or not value:
        return False
    return all(isinstance(x, Tensor) and x.ndim == 3 and x.shape[0] in (1, 3) for x in value)


def texts_in(batch: Any) -> Sequence[str] | None:
    parts = list(batch.values()) if isinstance(batch, Mapping) else batch
    return next(filter(is_text, [batch, *(parts if isinstance(parts, list | tuple) else ())]), None)


def rows_in(batch: Any) -> int:
    """How many rows a batch seems to have: by its first tensor or, as for raw text, its list."""
    first, *others = as_items(batch) or [None]
    if is_graph(first):
        return getattr(first, "num_graphs", 1)
    # Beside a tensor of labels, such a list holds several versions of one batch of series.
    if is_listed(first) and not any(isinstance(each, Tensor) for each in others):
        return len(first)
    if (tensor := first_tensor(batch)) is not None:
        return tensor.shape[0]
    parts = list(batch.values()) if isinstance(batch, Mapping) else batch
    if not isinstance(parts, Sequence) or not parts:
        return 1
    return len(parts[0]) if isinstance(parts[0], list | tuple) else len(parts)


def row_counts(batch: Any) -> set[int]:
    """Every plausible row count: time may come first, and a graph's rows may be its nodes."""
    tensors = [tensor for tensor in tensors_in(batch).values() if tensor.ndim]
    sizes = {tensor.shape[0] for tensor in tensors}
    if tensors and tensors[0].ndim in (2, 3):
        sizes.add(tensors[0].shape[1])
    if tensors or isinstance(batch, Sequence | Mapping):
        sizes |= {rows_in(batch), len(texts_in(batch) or ())}
    return sizes | {len(each) for each in (batch, *as_items(batch)) if is_listed(each)}


def require_row_each(rows: int, batch: Any) -> None:
    """Refuse a number of scored rows that matches no plausible row count of the batch."""
    sizes = row_counts(batch)
    is_opaque = any(not tensors_in(part) and hasattr(part, "to") for part in as_items(batch))
    if sizes and rows not in sizes and not is_opaque:
        raise ValueError(
            f"The model gave {rows} rows for a batch of {rows_in(batch)}, and each input needs one "
            f"score. {FORWARD_HINT}"
        )


def usual_targets(batch: Any) -> Any:
    """The second item, or the entry under a usual key; None in an unlabelled batch."""
    if isinstance(batch, Mapping) or is_graph(batch):
        return next((batch[key] for key in LABEL_KEYS if key in batch), None)
    if not isinstance(batch, Sequence) or not batch or is_text(batch):
        return None
    if len(batch) == 1:
        return usual_targets(batch[0]) if isinstance(batch[0], Mapping) else None
    inputs, targets = batch[:2]
    tensors = isinstance(inputs, Tensor) and isinstance(targets, Tensor)
    if (
        len(batch) > 2
        and tensors
        and inputs.shape == targets.shape
        and inputs.shape[1:].numel() > 1
    ):
        raise ValueError(
            f"The batch has {len(batch)} items and the second is shaped like the first, so it may "
            "be a mask or another view. Say which is the target with `get_labels=lambda batch: "
            f"...`. {FORWARD_HINT}"
        )
    return targets


def has_forward(module: nn.Module) -> bool:
    inherited = ("LightningModule.forward", "_forward_unimplemented")
    return type(module).forward.__qualname__ not in inherited


def usual_forward(module: nn.Module, batch: Any) -> Any:
    """`module(x)` for `x` or `(x, y, ...)`; for a mapping, what `forward`'s signature takes."""
    if not has_forward(module):
        raise ValueError(f"{type(module).__name__} has no `forward` method. {FORWARD_HINT}")
    signature = inspect.signature(type(module).forward)
    inputs = batch[0] if isinstance(batch, Sequence) and not is_text(batch) else batch
    args, kwargs = (
        _from_mapping(signature, inputs) if isinstance(inputs, Mapping) else ([inputs], {})
    )
    try:
        signature.bind(module, *args, **kwargs)
    except TypeError as error:
        raise ValueError(
            f"The batch does not fit `{type(module).__name__}.forward`: {error}. {FORWARD_HINT}"
        ) from None
    return module(*args, **kwargs)


def _from_mapping(signature: inspect.Signature, batch: Mapping) -> tuple[list, dict[str, Any]]:
    parameters = list(signature.parameters.values())[1:]
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    required = [p.name for p in named if p.default is p.empty]
    inputs = {key: value for key, value in batch.items() if key not in LABEL_KEYS}
    if len(required) == 1 and required[0] not in batch:
        usual = [key for key in _INPUT_KEYS if key in inputs] or list(inputs)
        if len(usual) > 1 or required[0] in _WHOLE_BATCH_NAMES:
            return [batch], {}
        return [inputs[key] for key in usual], {
            p.name: inputs[p.name] for p in named if p.name in inputs
        }
    if not any(p.kind is p.VAR_KEYWORD for p in parameters):
        inputs = {p.name: inputs[p.name] for p in named if p.name in inputs}
    return [], inputs | {name: batch[name] for name in required if name in batch}
