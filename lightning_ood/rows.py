"""What statistics and detectors see: a batch of rows, and the model's linear head."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor, nn

from lightning_ood.checks import as_finite, as_matrix
from lightning_ood.functional.entropy import mean_prediction, two_sided
from lightning_ood.functional.numerics import exact, inner, length

Task = Literal["multiclass", "binary", "multilabel", "regression", "embedding", "segmentation"]
TASKS: tuple[Task, ...] = get_args(Task)
SOFTMAX_TASKS: tuple[Task, ...] = ("multiclass", "binary", "segmentation")


class Rows:
    """Named tensors with one entry a row, and the values that several detectors derive from them.

    Each derived value is computed once. None may be changed in place.

    Attributes:
        features: `[N, D]`.
        logits: `[N, C]`. A binary model's one logit is two here.
        labels: `[N]` classes, which may have gaps.
        variances: `[N, K]`, as a regressor predicts them.
        members: `[N, M, C]` logits, or means, from an ensemble's members.
        ids: `[N]` integers that identify the rows on any number of ranks.
    """

    features: Tensor
    logits: Tensor
    labels: Tensor
    variances: Tensor
    members: Tensor
    ids: Tensor

    def __init__(self, task: Task = "multiclass", **columns: Tensor | None) -> None:
        self.task = task
        self.columns = {name: column for name, column in columns.items() if column is not None}
        vars(self).update(self.columns)

    def __len__(self) -> int:
        return self.any_column.shape[0]

    def __contains__(self, name: str) -> bool:
        return name in self.columns

    def __getitem__(self, index: Tensor | slice) -> "Rows":
        if isinstance(index, slice):
            return self._mapped(lambda column: column[index])
        places = index.nonzero()[:, 0] if index.dtype == torch.bool else index
        return self._mapped(lambda column: column.index_select(0, places))

    def _mapped(self, change: Callable[[Tensor], Tensor]) -> "Rows":
        return Rows(self.task, **{name: change(column) for name, column in self.columns.items()})

    @property
    def any_column(self) -> Tensor:
        return next(iter(self.columns.values()))

    def replace(self, **columns: Tensor | None) -> "Rows":
        """With these columns added, changed or, where None, dropped."""
        return Rows(self.task, **(self.columns | columns))

    def only(self, *names: str) -> "Rows":
        return Rows(self.task, **{name: self.columns.get(name) for name in names})

    def to(self, device: torch.device | str, dtype: torch.dtype | None = None) -> "Rows":
        """On `device`, and with the floating-point columns as `dtype`."""
        columns = self.columns.values()
        if all(
            c.device == device and (c.dtype == dtype or not c.is_floating_point()) for c in columns
        ):
            return self  # The usual case, which many small batches would pay for.
        return self._mapped(lambda c: c.to(device, dtype if c.is_floating_point() else None))

    def clone(self) -> "Rows":
        return self._mapped(Tensor.clone)

    @staticmethod
    def cat(parts: Sequence["Rows"]) -> "Rows":
        first = parts[0]
        if len(parts) == 1:
            return first
        columns = {name: torch.cat([p.columns[name] for p in parts]) for name in first.columns}
        return Rows(first.task, **columns)

    def with_logits(self, head: "Head | None") -> "Rows":
        """With the head's logits, unless they have their own."""
        if head is None or "logits" in self:
            return self
        return self.replace(
            logits=head.to(self.features.device, self.features.dtype)(self.features)
        )

    def pixels(self) -> "Rows":
        """Maps of logits, `[N, C, ...]`, as one row a pixel."""
        return Rows(self.task, logits=self.logits.movedim(1, -1).flatten(0, -2))

    @cached_property
    def finite(self) -> Tensor:
        """Which rows have only finite features and outputs."""
        names = [name for name in ("features", "logits", "variances", "members") if name in self]
        return sum(self.columns[name].flatten(1).sum(1) for name in names).isfinite()  # type: ignore[union-attr]

    @cached_property
    def lengths(self) -> Tensor:
        """Of the features, as `[N, 1]`."""
        return length(self.features)[:, None]

    @cached_property
    def unit_features(self) -> Tensor:
        return self.features / self.lengths

    @cached_property
    def predicted(self) -> Tensor:
        return self.logits.max(1).indices

    @cached_property
    def probabilities(self) -> Tensor:
        return self.log_probabilities().exp() if "members" in self else self.logits.softmax(1)

    def log_probabilities(self, temperature: float = 1.0) -> Tensor:
        """Of each class; for an ensemble, of its mean prediction."""
        if "members" in self:
            return mean_prediction(self.members.transpose(0, 1) / temperature)
        return (self.logits if temperature == 1 else self.logits / temperature).log_softmax(1)


class Head(NamedTuple):
    """The model's final linear map: `logits = features @ weight.T + bias`."""

    weight: Tensor
    bias: Tensor

    @classmethod
    def of(cls, head: Any, task: Task) -> "Head":
        """A copy of an `nn.Linear` or a `(weight, bias)` pair."""
        if isinstance(head, nn.Linear):
            head = head.weight, head.bias
        if not isinstance(head, tuple | list) or len(head) != 2:
            raise ValueError(
                f"`head` must be an `nn.Linear` or a (weight, bias) pair, found "
                f"{type(head).__name__}. For any other head pass its output as `logits=`."
            )
        weight = as_matrix(head[0], "head's weight").clone()
        bias = torch.zeros(len(weight)) if head[1] is None else as_finite(head[1], "head's bias")
        if bias.numel() != len(weight):
            raise ValueError(
                f"`head` has a weight of shape {list(weight.shape)} but {bias.numel()} biases. "
                "The weight must be [classes, features]."
            )
        bias = bias.to(weight).reshape(-1).clone()
        if task in SOFTMAX_TASKS:
            return cls(two_sided(weight, 0), two_sided(bias, 0))
        return cls(weight, bias)

    def __call__(self, features: Tensor) -> Tensor:
        return inner(features, self.weight, self.bias)

    def to(self, device: torch.device | str, dtype: torch.dtype | None = None) -> "Head":
        return Head(self.weight.to(device, dtype), self.bias.to(device, dtype))

    def scaled(self, factor: float) -> "Head":
        return Head(self.weight * factor, self.bias * factor)

    @exact()
    def factor_to(self, features: Tensor, logits: Tensor) -> float | None:
        """The positive multiple of this head that gives `logits` to half precision, if one does."""
        if features.shape[1] != self.weight.shape[1] or logits.shape[1] != len(self.weight):
            return None
        own, logits = self.to(features.device, features.dtype)(features).double(), logits.double()
        finite = (own + logits).isfinite().all(1)
        own, logits = own[finite], logits[finite]
        factor = float((own * logits).sum() / own.square().sum()) if own.any() else 1.0
        if factor <= 0 or (factor * own - logits).norm() > 0.02 * logits.norm():
            return None
        return 1.0 if abs(factor - 1) < 0.005 else factor
