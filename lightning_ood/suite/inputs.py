"""Validating the arguments of a suite's methods, and converting them to `Rows`."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_ood.checks import Array, as_finite, as_labels, as_matrix
from lightning_ood.credibility.naming import as_table, columns_of
from lightning_ood.functional.entropy import as_variances, two_sided
from lightning_ood.functional.numerics import tiles
from lightning_ood.rows import Rows
from lightning_ood.tasks import Task


def as_rows(
    task: Task,
    features: Array | None = None,
    labels: Array | None = None,
    logits: Array | None = None,
    variances: Array | None = None,
    members: Array | None = None,
    views: Mapping[str, Array] | None = None,
    real: Array | None = None,
) -> Rows:
    columns: dict[str, Any] = {}
    if features is not None:
        columns["features"] = as_matrix(features, "features")
    if logits is not None:
        rank = 4 if task.dense else 2
        columns["logits"] = _as_outputs(as_finite(logits, "logits"), "logits", rank, task.softmax)
    if logits is not None and task.padded:
        each = columns["logits"][:, 0]
        mask = torch.ones_like(each) if real is None else as_matrix(real, "real").to(each.device)
        if mask.shape != each.shape:
            raise ValueError(
                f"`logits` must be [rows, classes, tokens] and `real` [rows, tokens], found "
                f"{list(columns['logits'].shape)} and {list(mask.shape)}."
            )
        columns["real"] = mask != 0
    if variances is not None:
        columns["variances"] = _as_outputs(as_variances(variances, "variances"), "variances", 2)
    if members is not None:
        stacked = _as_outputs(as_finite(members, "members"), "members", 3, task.softmax)
        columns["members"] = stacked.transpose(0, 1)
        if task.has_logits:
            columns.setdefault("logits", columns["members"].mean(1))
    if views:
        columns["views"] = {name: as_matrix(x, f"views[{name!r}]") for name, x in views.items()}
    if not columns:
        raise ValueError("No rows were given. Pass `features`, or `logits=`.")
    rows = Rows(task, **columns)
    lengths = {name: len(column) for name, column in rows.columns.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"The arguments must have the same number of rows, found {lengths}.")
    if labels is not None and task.labelled:
        rows = Rows(task, **columns, labels=as_labels(labels, "labels", len(rows)))
    return rows.to(rows.device, rows.dtype)


def in_order(arguments: dict[str, Any], names: dict[str, list[str]]) -> dict[str, Any]:
    """The arguments with each DataFrame's columns ordered as in `names`, from `names_in`."""

    def ordered(key: str, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {view: ordered(f"{key}[{view!r}]", each) for view, each in value.items()}
        return (
            as_table(value, names[key], argument=key)
            if key in names and columns_of(value)
            else value
        )

    return {key: ordered(key, value) for key, value in arguments.items()}


def names_in(arguments: dict[str, Any]) -> dict[str, list[str]]:
    """The column names of each argument that is a DataFrame."""
    views = {f"views[{name!r}]": each for name, each in (arguments.get("views") or {}).items()}
    return {key: found for key, each in (arguments | views).items() if (found := columns_of(each))}


def pieces(arguments: dict[str, Any]) -> list[dict[str, Any]]:
    """Split the arguments by rows, so a cast or a memory map never copies all of a large input."""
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


def _as_outputs(values: Tensor, name: str, rank: int, softmax: bool = False) -> Tensor:
    """The values with a dimension for classes or outputs, which a single output may leave out."""
    if rank == 4 and values.ndim >= 3:
        return two_sided(values, 1)
    if values.ndim == rank - 1:
        values = values[..., None]
    if values.ndim != rank:
        layout = {2: "rows, outputs", 3: "members, rows, outputs", 4: "rows, classes, ..."}[rank]
        raise ValueError(f"`{name}` must have shape [{layout}], found {list(values.shape)}.")
    return two_sided(values) if softmax else values
