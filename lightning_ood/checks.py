"""Turn what users pass into tensors, or say what is wrong with it."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from difflib import get_close_matches
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

Array = Tensor | ArrayLike

_postponed: ContextVar[dict[str, Tensor] | None] = ContextVar("postponed", default=None)


class NotFittedError(ValueError, RuntimeError):
    """A step that must come first, such as fitting or calibrating, has not been run."""


class NotHeldOutError(ValueError):
    """Nearly all of the calibration rows are also reference rows."""


def working_device(device: torch.device) -> torch.device:
    """The device to compute on for data on `device`: itself, except that MPS lacks float64."""
    return torch.device("cpu") if device.type == "mps" else device


def as_tensor(value: Any, name: str) -> Tensor:
    """A tensor with no autograd graph. It may share memory with `value`."""
    if isinstance(value, Tensor):
        return value.detach().to(working_device(value.device))
    try:
        array = np.asarray(value)
        if value is None or array.dtype.kind not in "biufO":
            raise TypeError(f"its values are {'missing' if value is None else array.dtype.name}")
        dtype = np.dtype(float) if array.dtype.kind == "O" else array.dtype.newbyteorder("=")
        return torch.from_numpy(np.require(array, dtype, ["C", "W"]))
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"`{name}` must be a tensor or an array of numbers, found {type(value).__name__}: "
            f"{error}."
        ) from error


def as_float(value: Any, name: str) -> Tensor:
    """A float32 tensor, or float64 where float32 would lose digits."""
    tensor = as_tensor(value, name)
    wide = tensor.dtype == torch.float64 or (
        not tensor.is_floating_point() and tensor.element_size() > 2
    )
    return tensor.double() if wide else tensor.float()


def widened(values: Tensor) -> Tensor:
    """Promote to at least float32, without detaching from the autograd graph."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def as_finite(value: Any, name: str) -> Tensor:
    """A floating-point tensor that is not empty and holds only finite values."""
    tensor = as_float(value, name)
    if not tensor.numel():
        raise ValueError(f"`{name}` is empty, with shape {list(tensor.shape)}. Pass some rows.")
    require_finite(tensor, name)
    return tensor


def as_matrix(value: Any, name: str, width: int | None = None) -> Tensor:
    """A finite `[rows, width]` tensor."""
    matrix = as_finite(value, name)
    if matrix.ndim != 2 or width not in (None, matrix.shape[1]):
        raise ValueError(
            f"`{name}` must have shape [rows, {width or 'width'}], found {list(matrix.shape)}. "
            "Pool or flatten any further dimensions, and pass a single row as `row[None]`."
        )
    return matrix


def as_labels(value: Any, name: str, rows: int) -> Tensor:
    """One int64 class a row. One-hot and soft labels count as their argmax."""
    labels = as_tensor(value, name)
    if labels.ndim not in (1, 2) or labels.shape[0] != rows:
        raise ValueError(
            f"`{name}` must hold one class for each of the {rows} rows, "
            f"found shape {list(labels.shape)}."
        )
    if labels.ndim == 2 and labels.shape[1] > 1:
        require(
            are_probabilities(labels).all(),
            f"`{name}` has several columns whose rows do not sum to 1, so they are not soft class "
            "labels. Pass one class a row, or set `task=`.",
        )
        return labels.float().argmax(1)
    labels = labels.reshape(rows)
    if labels.is_floating_point():
        require(
            (labels.frac() == 0).all(),
            f"`{name}` must be whole class numbers, found fractions or NaN. "
            "For continuous targets set `task='regression'`.",
        )
    return labels.long()


def are_probabilities(values: Tensor) -> Tensor:
    """A mask of where `values` are a probability distribution over dimension 1, to within 2%."""
    values = values.float()
    return (values >= 0).all(1) & ((values.sum(1) - 1).abs() < 0.02)


def as_paired(value: Any, name: str, scores: Tensor) -> Tensor:
    """One value for each score, flattened. Shapes may differ only by dimensions of size 1."""
    paired = as_tensor(value, name)
    if paired.squeeze().shape != scores.squeeze().shape:
        raise ValueError(
            f"`{name}` must hold one value for each score: found shape {list(paired.shape)} "
            f"beside `scores` of shape {list(scores.shape)}."
        )
    return paired.reshape(-1).to(scores.device, non_blocking=scores.is_cuda)


def as_scores(value: Any, name: str = "scores") -> Tensor:
    """Scores of any shape. Infinities rank like other values; NaN has no rank."""
    scores = as_float(value, name)
    if scores.numel():
        require(~scores.amax().isnan(), f"`{name}` holds NaN. Remove those rows or fix the score.")
    return scores


def require(holds: Tensor, message: str) -> None:
    """Raise `ValueError(message)` unless `holds`. Inside `postponing`, GPU checks are deferred."""
    verdicts = _postponed.get()
    if verdicts is not None and not holds.is_cpu:
        verdicts[message] = holds & verdicts.get(message, True)
    elif not holds:
        raise ValueError(message)


@contextmanager
def postponing(verdicts: dict[str, Tensor]) -> Iterator[None]:
    """Collect `require`'s GPU results in `verdicts` for `settle`, as reading one forces a sync."""
    token = _postponed.set(verdicts)
    try:
        yield
    finally:
        _postponed.reset(token)


def settle(verdicts: dict[str, Tensor]) -> None:
    """Raise the first failure that `postponing` collected."""
    for message, holds in verdicts.items():
        if not holds:
            raise ValueError(message)


def require_finite(tensor: Tensor, name: str) -> None:
    # A sum is finite only if every term is, and takes one pass with no mask.
    require(
        tensor.sum().abs() < torch.inf,
        f"`{name}` holds NaN or infinite values. Remove those rows or fix what produced them.",
    )


def require_fraction(value: float, name: str, *, closed: bool = True) -> None:
    if not (0 <= value <= 1 if closed else 0 < value < 1):
        raise ValueError(
            f"`{name}` must be a fraction {'from 0 to 1' if closed else 'above 0 and below 1'}, "
            f"found {value}. Write 5% as 0.05."
        )


def require_rising_fractions(lower: float, upper: float) -> None:
    if not 0 <= lower <= upper <= 1:
        raise ValueError(f"`lower` and `upper` must be rising fractions, found {lower}, {upper}.")


def require_positive(value: float, name: str) -> None:
    if isinstance(value, str) or not 0 < value < float("inf"):
        raise ValueError(f"`{name}` must be a positive number, found {value!r}.")


def require_count(value: int, name: str, least: int = 1) -> None:
    if not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"`{name}` must be a whole number of at least {least}, found {value!r}.")


def require_choice(value: object, name: str, choices: Collection[str]) -> None:
    """Refuse a value outside `choices`, and list the nearest ones."""
    if not isinstance(value, str) or value not in choices:
        near = get_close_matches(str(value), choices, n=5, cutoff=0.5)
        hint = f" Did you mean {' or '.join(map(repr, near))}?" if near else ""
        listed = ", ".join(map(repr, list(choices)[:40])) + (", ..." if len(choices) > 40 else "")
        raise ValueError(f"`{name}` cannot be {value!r}.{hint} The choices are {listed}.")


def is_a(value: object, *class_names: str) -> bool:
    """`isinstance` by class name, for classes that are slow to import or exist in two packages."""
    return any(kind.__name__ in class_names for kind in type(value).__mro__)
