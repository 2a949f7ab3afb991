"""What statistics and detectors see: a batch of rows, and the model's linear head."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from lightning_ood.checks import as_finite, as_matrix
from lightning_ood.functional.entropy import mean_prediction, two_sided
from lightning_ood.functional.numerics import exact, inner, length

if TYPE_CHECKING:
    from lightning_ood.tasks import Task

ID = "id"
"""The name of the in-distribution dataset in results."""
INPUT = "input"
"""The name of the view that holds the model's input."""

PERPLEXITY = "perplexity"
"""The name of the view whose one column is a language model's perplexity."""

PROBED = "probe:"
"""The prefix in the name of each view that a probe or an extra score yields."""

TABLE_COLUMNS = 100
"""Flat rows up to this width are treated as tabular data, and wider ones as an embedding."""

ABSENT: Any = None
"""The value of a column that a table lacks. Test for a column with `name in table`."""


@dataclass(frozen=True, eq=False)
class Table:
    """A dataclass whose fields have one entry a row: tensors, dicts of tensors, or other tables."""

    def __len__(self) -> int:
        return self.first_column.shape[0]

    def __contains__(self, name: str) -> bool:
        return getattr(self, name, None) is not None

    def __getitem__(self, index: Tensor | slice) -> Self:
        if isinstance(index, slice):
            return _zipped(lambda column: column[index], self)
        places = index.nonzero()[:, 0] if index.dtype == torch.bool else index
        return _zipped(lambda column: column.index_select(0, places), self)

    @cached_property
    def columns(self) -> dict[str, Tensor]:
        """Every tensor by name, in field order. Nested ones get dotted names, as `views.input`."""
        found = {}
        for name in self.__dataclass_fields__:
            if isinstance(value := getattr(self, name), Tensor):
                found[name] = value
            elif isinstance(value, dict | Table):
                parts = value.columns if isinstance(value, Table) else value
                found |= {f"{name}.{key}": part for key, part in parts.items()}
        return found

    @property
    def first_column(self) -> Tensor:
        return next(iter(self.columns.values()))

    def replace(self, **columns: Any) -> Self:
        """A new table with these columns added, replaced or, where None, dropped."""
        return type(self)(**{n: getattr(self, n) for n in self.__dataclass_fields__} | columns)

    def to(self, device: torch.device | str, dtype: torch.dtype | None = None) -> Self:
        """This table on `device`, with its floating-point columns cast to `dtype`."""
        columns = self.columns.values()
        if all(
            c.device == device and (c.dtype == dtype or not c.is_floating_point()) for c in columns
        ):
            return self  # The usual case. Rebuilding the table would slow small batches.
        return _zipped(lambda c: c.to(device, dtype if c.is_floating_point() else None), self)

    def clone(self) -> Self:
        return _zipped(Tensor.clone, self)

    @classmethod
    def cat(cls, parts: Sequence[Self]) -> Self:
        """Concatenate the tables' rows, keeping the columns that all of them have."""
        return parts[0] if len(parts) == 1 else _zipped(lambda *each: torch.cat(each), *parts)


def _zipped(join: Callable[..., Tensor], *parts: Any) -> Any:
    """Apply `join` to the parts' corresponding tensors, and keep their nested structure."""
    first = parts[0]
    if first is None or any(part is None for part in parts):
        return None
    if isinstance(first, Tensor):
        return join(*parts)
    if isinstance(first, dict):
        return {key: _zipped(join, *(part.get(key) for part in parts)) for key in first}
    if not isinstance(first, Table):
        return first
    names = [name for name in first.__dataclass_fields__ if getattr(first, name) is not None]
    return type(first)(**{n: _zipped(join, *(getattr(p, n) for p in parts)) for n in names})


def _multiclass() -> "Task":
    from lightning_ood.tasks import TASKS  # Circular: tasks import detectors, which import rows.

    return TASKS["multiclass"]


@dataclass(frozen=True, eq=False)
class Rows(Table):
    """A model's features and outputs for some inputs, and the values derived from them.

    Derived values are cached and shared between detectors, so never change a tensor in place. A
    detector's `needs` guarantee that the columns that it reads are there.

    Attributes:
        features: `[N, D]`, by default the input of the model's head.
        logits: `[N, C]`. A binary model's single logit is expanded to two.
        variances: `[N, K]`, a regressor's predicted variances.
        members: `[N, M, C]`, the logits or predicted means of an ensemble's members.
        means: `[N, K]`, a regressor's predictions.
        real: `[N, T]`, true for the tokens in logits `[N, C, T]` that are not padding.
        views: By name, `[N, width]` values read elsewhere in the model, such as its input.
        labels: `[N]` class numbers, which need not be consecutive.
        ids: `[N]` integers that identify the rows on any number of ranks.
        keys: `[N]` pseudo-random integers. A sample keeps the rows with the smallest keys.
        hashes: `[N]` integers that are equal for equal inputs to the model.
    """

    task: "Task" = field(default_factory=_multiclass)
    features: Tensor = ABSENT
    logits: Tensor = ABSENT
    variances: Tensor = ABSENT
    members: Tensor = ABSENT
    means: Tensor = ABSENT
    views: dict[str, Tensor] = field(default_factory=dict)
    labels: Tensor = ABSENT
    ids: Tensor = ABSENT
    keys: Tensor = ABSENT
    hashes: Tensor = ABSENT
    real: Tensor = ABSENT

    @property
    def device(self) -> torch.device:
        return self.first_column.device

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the features or, without features, of the model's output."""
        return self.first_column.dtype

    def outputs(self) -> "Rows":
        """These rows with only the columns that detectors score."""
        return self.replace(means=None, labels=None, ids=None, keys=None, hashes=None)

    def view(self, name: str | None) -> "Rows":
        """These rows with the named view as their features. None returns them unchanged.

        A view in several parts leaves the features as they are, and its parts become the `views`.
        """
        if name is None:
            return self
        if name not in self.views and (parts := self.views_in(name)):
            return self.replace(views={k.removeprefix(f"{name}:"): v for k, v in parts.items()})
        return self.replace(features=self.views[name], views={})

    def views_in(self, name: str) -> dict[str, Tensor]:
        """The view of this name or, if it has several parts, those parts, named `name:part`."""
        if name in self.views:
            return {name: self.views[name]}
        return {key: each for key, each in self.views.items() if key.startswith(f"{name}:")}

    def with_logits(self, head: "Head | None") -> "Rows":
        """These rows with logits computed by `head`, unless they already have logits."""
        if head is None or "logits" in self:
            return self
        return self.replace(logits=head.to(self.device, self.dtype)(self.features))

    def pixels(self) -> "Rows":
        """Flatten the logit maps, `[N, C, ...]`, into one row for each pixel."""
        return Rows(self.task, logits=self.logits.movedim(1, -1).flatten(0, -2))

    @cached_property
    def finite(self) -> Tensor:
        """`[N]`, true for the rows whose features and outputs are all finite."""
        outputs = self.features, self.logits, self.variances, self.members
        sums = [column.flatten(1).sum(1) for column in outputs if column is not None]
        return sum(sums, torch.zeros_like(self.first_column.flatten(1)[:, 0])).isfinite()

    @cached_property
    def lengths(self) -> Tensor:
        """`[N, 1]`, the Euclidean length of each row's features."""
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
        """Each class's log-probability. For an ensemble, the log of the mean prediction."""
        if "members" in self:
            return mean_prediction(self.members.transpose(0, 1) / temperature)
        return (self.logits if temperature == 1 else self.logits / temperature).log_softmax(1)


class Head(NamedTuple):
    """The model's final linear map: `logits = features @ weight.T + bias`."""

    weight: Tensor
    bias: Tensor

    @classmethod
    def of(cls, head: Any, softmax: bool = False) -> "Head":
        """Copy an `nn.Linear` or a `(weight, bias)` pair. `softmax` expands one logit to two."""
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
        return cls(two_sided(weight, 0), two_sided(bias, 0)) if softmax else cls(weight, bias)

    def __call__(self, features: Tensor) -> Tensor:
        return inner(features, self.weight, self.bias)

    def to(self, device: torch.device | str, dtype: torch.dtype | None = None) -> "Head":
        return Head(self.weight.to(device, dtype), self.bias.to(device, dtype))

    def scaled(self, factor: float) -> "Head":
        return Head(self.weight * factor, self.bias * factor)

    @exact()
    def factor_to(self, features: Tensor, logits: Tensor) -> float | None:
        """The positive factor by which `logits` are this head's output, to within 2%, or None."""
        if features.shape[1] != self.weight.shape[1] or logits.shape[1] != len(self.weight):
            return None
        own, logits = self.to(features.device, features.dtype)(features).double(), logits.double()
        finite = (own + logits).isfinite().all(1)
        own, logits = own[finite], logits[finite]
        factor = float((own * logits).sum() / own.square().sum()) if own.any() else 1.0
        if factor <= 0 or (factor * own - logits).norm() > 0.02 * logits.norm():
            return None
        return 1.0 if abs(factor - 1) < 0.005 else factor
