"""The base of the Metrics that keep every row."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_ood.checks import Array, as_paired
from lightning_ood.metrics.base import MergingMetric, State

COLUMNS = ("scores", "values", "ids")
_CHUNK = 2**16


class RowMetric(MergingMetric):
    """Keeps a score and one other value for each row, and drops the repeats of a row id."""

    def __init__(self, options: object, extra: Sequence[str] = (), **kwargs: Any) -> None:
        super().__init__((*COLUMNS, *extra), options, **kwargs)

    def _keep(self, batch: State, scores: Tensor, values: Tensor, ids: Array | None) -> None:
        batch["scores"], batch["values"] = [scores.clone()], [values.clone()]
        self._require_not_resampled(ids, "ids", "Leave them out, or its repeats would be dropped.")
        if ids is not None:
            ids = as_paired(ids, "ids", scores)
            if ids.is_floating_point():
                raise ValueError(f"`ids` must be integers, found {ids.dtype}. Pass row indices.")
            batch["ids"] = [ids.to(torch.long, copy=True)]

    def _merge(self, first: State, second: State) -> State:
        if first["scores"] and second["scores"] and bool(first["ids"]) != bool(second["ids"]):
            raise ValueError("Pass `ids` with every update or with none.")
        return self._empty() | {name: joined(first[name], second[name]) for name in COLUMNS}

    def _rows(self, state: State) -> tuple[Tensor, Tensor]:
        if not state["scores"]:
            return torch.empty(0, device=self.device), torch.empty(0, device=self.device).bool()
        scores, values = whole(state["scores"]), whole(state["values"])
        if not state["ids"]:
            return scores, values
        ids, order = whole(state["ids"]).sort(stable=True)
        repeat = ids.diff(prepend=ids[:1] - 1) == 0
        scores, values = scores[order], values[order]
        if values.dtype == torch.bool and (repeat & (values != values.roll(1))).any():
            raise ValueError(
                "An ID row and an OOD row have the same id. `ids` must be unique over all data "
                "sets, so offset those of the second."
            )
        return scores[~repeat], values[~repeat]


def joined(first: list[Tensor], second: list[Tensor]) -> list[Tensor]:
    """Join two lists of chunks. Small ones merge like binary carries, to keep the list short."""
    chunks = first + second
    while len(chunks) > 1 and len(chunks[-2]) <= len(chunks[-1]) < _CHUNK:
        chunks[-2:] = [torch.cat(chunks[-2:])]
    return chunks


def whole(chunks: list[Tensor]) -> Tensor:
    return chunks[0] if len(chunks) == 1 else torch.cat(chunks)
