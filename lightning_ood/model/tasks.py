"""What kind of model it is, and what its targets mean."""

from typing import Any

import torch
from torch import Tensor

from lightning_ood.checks import as_labels, as_tensor, is_distribution, require
from lightning_ood.rows import Rows, Task

_LABELS_HINT = "Say where the targets are with `get_labels=lambda batch: ...`"


def infer_task(prediction: Tensor, targets: Tensor | None, link: str | None) -> Task | None:
    """The task that fits one batch, or None where several do.

    Args:
        link: What lies between a linear layer and the prediction; None if no such layer made it.
    """
    if targets is None:
        if link in ("softmax", "log_softmax"):
            return "multiclass"
        return "embedding" if link is None and prediction.ndim in (2, 3) else None
    values = targets.float()
    whole, zero_one = bool((values.frac() == 0).all()), bool(((values == 0) | (values == 1)).all())
    beyond_unit = targets.is_floating_point() and bool(((values < 0) | (values > 1)).any())
    if prediction.ndim > 3:
        return (
            "segmentation"
            if whole and targets.ndim > 2 and not (beyond_unit and prediction.shape[1] == 1)
            else None
        )
    outputs = prediction.shape[1:].numel()
    if prediction.ndim == 3 or targets.shape[1:].numel() not in (1, outputs):
        return None
    if outputs == 1:
        return "binary" if zero_one else "regression" if beyond_unit else None
    if targets.shape[1:].numel() == 1:
        return (
            "multiclass" if whole and not (targets.is_floating_point() and outputs == 2) else None
        )
    if link != "sigmoid" and is_distribution(values):
        return "multiclass"
    return "multilabel" if zero_one else "regression" if beyond_unit else None


def as_targets(targets: Any) -> Tensor:
    try:
        return as_tensor(targets, "the batch's targets")
    except ValueError as error:
        raise ValueError(f"{error} {_LABELS_HINT}.") from None


def with_targets(
    rows: Rows, targets: Any, outputs: int, ood_label: float | None, ignore_index: int
) -> Rows:
    """Add `labels` or `targets`, and the masks `unknown` and `ignored`, as the task reads them."""
    count = len(rows)
    if rows.task == "embedding":  # Any classes help, and anything else is none of our business.
        if (
            not isinstance(targets, Tensor)
            or targets.shape != (count,)
            or targets.is_floating_point()
        ):
            return rows
    elif targets is None:
        return rows
    targets = as_targets(targets).to(rows.any_column.device)
    widths = {"multiclass": (1, outputs), "multilabel": (outputs,), "regression": (outputs,)}
    maps = rows.task == "segmentation"
    targets = targets.squeeze(1) if maps and targets.ndim == rows.logits.ndim else targets
    fits = (
        targets.ndim == rows.logits.ndim - 1
        if maps
        else targets.shape[1:].numel() in widths.get(rows.task, (1,))
    )
    if not fits or targets.shape[:1] != (count,):
        raise ValueError(
            f"Targets of shape {list(targets.shape)} do not fit {count} rows of {outputs} outputs "
            f"for the task {rows.task!r}. {_LABELS_HINT}, or set `task=`."
        )
    marked = (
        torch.zeros_like(targets, dtype=torch.bool) if ood_label is None else targets == ood_label
    )
    if maps:
        void = (targets == ignore_index) | (targets < 0) | ((targets == 255) & (outputs <= 255))
        return rows.replace(targets=targets.long(), unknown=marked, ignored=void & ~marked)
    targets, unknown = targets.reshape(count, -1), marked.reshape(count, -1).all(1)
    if rows.task in ("regression", "multilabel"):
        return rows.replace(targets=targets.to(rows.any_column.dtype), unknown=unknown)
    ignored = (targets == ignore_index).all(1) & ~unknown
    if rows.task == "binary":
        require(
            ((targets[:, 0].float().abs() <= 1) | unknown | ignored).all(),
            "A model with one output has targets other than 0 and 1. Set `task='regression'`, or "
            "name the label of OOD rows with `ood_label=`.",
        )
        targets = targets > 0.5
    elif targets.shape[1] > 1:
        targets = torch.where((unknown | ignored)[:, None], 1 / outputs, targets)
    labels = as_labels(targets, "the batch's targets", count)
    return rows.replace(labels=labels, unknown=unknown, ignored=ignored)


def require_known_labels(rows: Rows) -> None:
    """A negative label usually marks an OOD row, which must not pass for one more ID class."""
    if "labels" in rows and rows.task == "multiclass":
        require(
            (rows.labels >= 0).all(),
            "Some ID rows have a negative label. If those rows are OOD, pass it as `ood_label=`; "
            "if they are unlabelled, as `ignore_index=`; else map the labels with `get_labels=`.",
        )


def losses(rows: Rows) -> Tensor | None:
    """Each row's error: 0-1, the share of wrong labels, or the mean squared error."""
    if "targets" not in rows:
        classified = "labels" in rows and "logits" in rows
        return (rows.predicted != rows.labels).float() if classified else None
    targets = rows.columns["targets"]
    if rows.task == "regression":
        return (rows.columns["means"] - targets).square().mean(1)
    return ((rows.logits > 0) != (targets > 0.5)).float().mean(1)
