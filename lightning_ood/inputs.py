"""The suite's arguments as checked rows."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_ood.checks import Array, as_finite, as_labels, as_matrix
from lightning_ood.functional.entropy import as_variances, two_sided
from lightning_ood.functional.numerics import tiles
from lightning_ood.rows import SOFTMAX_TASKS, Rows, Task


def as_rows(
    task: Task,
    features: Array | None = None,
    labels: Array | None = None,
    logits: Array | None = None,
    variances: Array | None = None,
    members: Array | None = None,
) -> Rows:
    columns: dict[str, Tensor] = {}
    if features is not None:
        columns["features"] = as_matrix(features, "features")
    if logits is not None:
        rank = 4 if task == "segmentation" else 2
        columns["logits"] = _as_outputs(as_finite(logits, "logits"), "logits", task, rank)
    if variances is not None:
        variances = as_variances(variances, "variances")
        columns["variances"] = _as_outputs(variances, "variances", "regression", 2)
    if members is not None:
        columns["members"] = _as_outputs(as_finite(members, "members"), "members", task, 3)
        columns["members"] = columns["members"].transpose(0, 1)
        if task != "regression":
            columns.setdefault("logits", columns["members"].mean(1))
    if not columns:
        raise ValueError("No rows were given. Pass `features`, or `logits=`.")
    lengths = {name: len(column) for name, column in columns.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"The arguments must have the same number of rows, found {lengths}.")
    rows = Rows(task, **columns)
    if labels is not None and task in ("multiclass", "binary", "embedding"):
        rows = rows.replace(labels=as_labels(labels, "labels", len(rows)))
    wide = rows.any_column.dtype == torch.float64
    return rows.to(rows.any_column.device, torch.float64 if wide else torch.float32)


def pieces(arguments: dict[str, Any]) -> list[dict[str, Any]]:
    """A few rows at a time, so that a cast or a memory map never copies all of a large input."""
    given = {name: value for name, value in arguments.items() if value is not None}
    axes = {name: int(name == "members") for name in given}
    if not all(isinstance(v, Tensor | np.ndarray) and v.ndim > axes[n] for n, v in given.items()):
        return [given]
    counts = {value.shape[axes[name]] for name, value in given.items()}
    if len(counts) != 1 or not (count := counts.pop()):  # `as_rows` says what is wrong.
        return [given]
    width = sum(math.prod(value.shape) for value in given.values()) // count
    return [
        {name: value[:, tile] if axes[name] else value[tile] for name, value in given.items()}
        for tile in tiles(count, width)
    ]


def _as_outputs(values: Tensor, name: str, task: Task, rank: int) -> Tensor:
    """With a dimension for the classes or outputs, which a single output may leave out."""
    if rank == 4 and values.ndim >= 3:
        return two_sided(values, 1)
    if values.ndim == rank - 1:
        values = values[..., None]
    if values.ndim != rank:
        layout = {2: "rows, outputs", 3: "members, rows, outputs", 4: "rows, classes, ..."}[rank]
        raise ValueError(f"`{name}` must have shape [{layout}], found {list(values.shape)}.")
    return two_sided(values) if task in SOFTMAX_TASKS else values
