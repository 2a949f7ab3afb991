"""Scoring the arguments of a suite's methods, a piece at a time."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_ood.checks import Array
from lightning_ood.rows import Rows
from lightning_ood.suite.detect import per_row
from lightning_ood.suite.fit import Fit
from lightning_ood.suite.inputs import as_rows, in_order, pieces


def _pieces(fit: Fit, features: Array | None, outputs: dict[str, Any]) -> Iterator[Rows]:
    for piece in pieces(in_order({"features": features, **outputs}, fit.names)):
        yield fit.conform(as_rows(fit.example.task, **piece))


def scores_of(fit: Fit, features: Array | None, outputs: dict[str, Any]) -> dict[str, Tensor]:
    first, *rest = map(partial(fit.score, checked=True), _pieces(fit, features, outputs))
    if not rest:
        return first
    return {name: torch.cat([part[name] for part in (first, *rest)]) for name in first}


def one_score_of(fit: Fit, name: str, features: Array | None, outputs: dict[str, Any]) -> Tensor:
    fit.calibration_of(name)
    return per_row(scores_of(fit.only(name), features, outputs))[name]


def p_values_of(
    fit: Fit, name: str, features: Array | None, outputs: dict[str, Any]
) -> tuple[Tensor, Tensor | None]:
    """The rows' p-values and, with `per_class`, their predicted classes."""
    scores, predicted = one_score_of(fit, name, features, outputs), None
    if fit.per_class:
        predicted = torch.cat([*map(fit.predicted, _pieces(fit, features, outputs))])
    return fit.p_value(scores, name, predicted), predicted
