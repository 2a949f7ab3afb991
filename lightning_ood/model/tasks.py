"""What kind of model it is, and what its targets mean."""

from typing import Any

import torch
from torch import Tensor

from lightning_ood.checks import are_probabilities, as_tensor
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
    if link != "sigmoid" and are_probabilities(values).all():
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
    """Add `labels` or `targets`, as the task reads them, and three masks.

    `unknown` has `ood_label`, `ignored` has `ignore_index`, and `odd` is neither but still no
    target of this task. They are masks, not errors, so that a GPU need not be waited for.
    """
    if targets is None or (rows.task == "embedding" and not _are_classes(targets)):
        return rows
    targets = _shaped(as_targets(targets).to(rows.any_column.device), rows, outputs)
    unknown = targets == (torch.nan if ood_label is None else ood_label)
    ignored = targets == ignore_index
    if rows.task == "segmentation":
        ignored |= (targets < 0) | ((targets == 255) & (outputs <= 255))
        odd = targets >= outputs
        rows = rows.replace(targets=targets.long())
    else:
        unknown, ignored = unknown.all(1), ignored.all(1)
        rows, odd = _read(rows, targets)
    return rows.replace(unknown=unknown, ignored=ignored & ~unknown, odd=odd & ~ignored & ~unknown)


def _are_classes(targets: Any) -> bool:
    """An encoder's batch may hold anything beside its input, such as a second view."""
    return isinstance(targets, Tensor) and targets.ndim == 1 and not targets.is_floating_point()


def _shaped(targets: Tensor, rows: Rows, outputs: int) -> Tensor:
    """As `[rows, width]`, or for segmentation as maps without a channel."""
    if rows.task == "segmentation":
        shaped = targets.squeeze(1) if targets.ndim == rows.logits.ndim else targets
        fits = shaped.ndim == rows.logits.ndim - 1
    else:
        shaped = targets.reshape(*targets.shape[:1], -1)
        widths = {"multiclass": (1, outputs), "multilabel": (outputs,), "regression": (outputs,)}
        fits = shaped.shape[-1] in widths.get(rows.task, (1,))
    if not fits or targets.shape[:1] != (len(rows),):
        raise ValueError(
            f"Targets of shape {list(targets.shape)} do not fit {len(rows)} rows of {outputs} "
            f"outputs for the task {rows.task!r}. {_LABELS_HINT}, or set `task=`. "
            "A predicted variance must come apart from the mean, as a pair from `forward=`."
        )
    return shaped


def _read(rows: Rows, targets: Tensor) -> tuple[Rows, Tensor]:
    values = targets.to(rows.any_column.dtype)
    if rows.task == "regression":
        return rows.replace(targets=values), torch.zeros_like(values[:, 0], dtype=torch.bool)
    if rows.task == "multilabel":
        return rows.replace(targets=values), (values > 1).any(1)
    if rows.task == "binary":
        return rows.replace(labels=(values[:, 0] > 0.5).long()), ~(values[:, 0].abs() <= 1)
    if targets.shape[1] > 1:
        return rows.replace(labels=values.argmax(1)), ~are_probabilities(values)
    # A negative label usually marks an OOD row, which must not pass for one more ID class.
    negative = (values[:, 0] < 0) & (rows.task == "multiclass")
    return rows.replace(labels=targets[:, 0].long()), negative | (values[:, 0].frac() != 0)


def require_usual_targets(rows: Rows) -> None:
    """For data that is meant to be ID."""
    if "odd" in rows and rows.columns["odd"].any():
        given = rows.columns.get("labels", rows.columns.get("targets"))
        assert given is not None
        raise ValueError(
            f"Some ID rows have targets that do not fit the task {rows.task!r}; one reads as "
            f"{given[rows.columns['odd']][0].tolist()}. If it marks OOD, pass it as `ood_label=`; "
            "if it marks no target, as `ignore_index=`. Otherwise set `task=` or `get_labels=`."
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
