"""A batch's targets, and what they tell of the task."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_ood.checks import as_tensor
from lightning_ood.model.batches import last_key
from lightning_ood.model.trace import Trace
from lightning_ood.rows import Table

LABELS_HINT = "Say where the targets are with `get_labels=lambda batch: ...`"


def as_targets(given: Any) -> Tensor:
    try:
        return as_tensor(given, "the batch's targets")
    except ValueError as error:
        raise ValueError(f"{error} {LABELS_HINT}.") from None


@dataclass(frozen=True, eq=False)
class Targets(Table):
    """A batch's parsed targets, with masks that have an entry for each row or pixel.

    Attributes:
        unknown: Where the target is `ood_label`.
        ignored: Where the target is `ignore_index`.
        odd: Where the target is neither, and is invalid for this task. This is a mask because
            raising an error at once would force a GPU sync.
    """

    values: Tensor
    unknown: Tensor
    ignored: Tensor
    odd: Tensor

    @property
    def judged(self) -> Tensor:
        """Where a prediction can be right or wrong."""
        return ~(self.unknown | self.ignored | self.odd)

    def by_row(self) -> "Targets":
        """The masks reduced to one entry a row. `values` holds each row's largest odd target."""
        values, unknown, ignored, odd = (c[..., None].flatten(1) for c in self.columns.values())
        greatest = values.float().where(odd, -torch.inf).amax(1)
        return Targets(greatest, unknown.any(1), ignored.all(1), odd.any(1))

    def require_usual(self, task: str) -> None:
        """Refuse invalid targets, in data that is meant to be ID."""
        if self.odd.any():
            raise ValueError(
                f"Some ID rows have targets that do not fit the task {task!r}; one reads as "
                f"{self.by_row().values.max():g}. If it marks OOD, pass it as `ood_label=`; if it "
                "marks no target, as `ignore_index=`. Otherwise set `task=` or `get_labels=`."
            )


class Clues:
    """What one batch shows of a model's task.

    Args:
        link: The function from a linear layer to the prediction; None if no such layer made it.
        path: The prediction's path in the trace's output.
    """

    def __init__(
        self, prediction: Tensor, targets: Tensor | None, link: str | None, trace: Trace, path: str
    ) -> None:
        self.prediction, self.link, self.trace, self.path = prediction, link, trace, path
        self.named_logits = last_key(path) == "logits"
        ids, layer = trace.token_ids, trace.first_layer
        self.for_each_token = ids is not None and prediction.shape[:-1] == ids.shape
        words = getattr(layer, "num_embeddings", None)
        self.over_vocabulary = self.for_each_token and prediction.shape[-1] == words
        self.labelled = targets is not None
        self.targets = targets = prediction.new_empty(0, 0) if targets is None else targets
        values = targets.float()
        self.whole = bool((values.frac() == 0).all())
        self.zero_one = bool(((values == 0) | (values == 1)).all())
        self.beyond_unit = targets.is_floating_point() and bool(((values < 0) | (values > 1)).any())
        self.outputs = prediction.shape[1:].numel()
        self.width = targets.shape[1:].numel() if prediction.ndim <= 2 else 0
        """How many targets a row has, or 0 unless there are some and the prediction is flat."""
