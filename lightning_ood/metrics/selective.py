"""Selective prediction, as Metrics."""

from typing import Any

from torch import Tensor

from lightning_ood.checks import Array
from lightning_ood.functional import selective
from lightning_ood.functional.risk_control import TooFewRowsError
from lightning_ood.metrics.base import State
from lightning_ood.metrics.kept_rows import RowMetric
from lightning_ood.plots.scores import risk_coverage_figure


class SelectiveMetric(RowMetric):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__("selective", **kwargs)

    def update(self, scores: Array, loss: Array, ids: Array | None = None) -> None:
        """Add rows. With `ids`, one integer a row, rows that a sampler repeats count once."""
        with self._updating() as batch:
            self._keep(batch, *selective.scored_losses(scores, loss), ids)


class AURC(SelectiveMetric):
    """[`aurc`][lightning_ood.functional.aurc] over all updates and ranks."""

    higher_is_better = False

    def _evaluate(self, state: State) -> Tensor:
        return selective.aurc(*self._rows(state))


class AUGRC(SelectiveMetric):
    """[`augrc`][lightning_ood.functional.augrc] over all updates and ranks."""

    higher_is_better = False

    def _evaluate(self, state: State) -> Tensor:
        return selective.augrc(*self._rows(state))


class RiskCoverageCurve(SelectiveMetric):
    """[`risk_coverage_curve`][lightning_ood.functional.risk_coverage_curve] over all updates."""

    def _evaluate(self, state: State) -> selective.RiskCoverage:
        return selective.risk_coverage_curve(*self._rows(state))

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        curve = self.compute() if val is None else val
        return risk_coverage_figure(selective.RiskCoverage(*(c.reshape(-1) for c in curve)), ax)


class RejectionPolicy(SelectiveMetric):
    """[`rejection_policy`][lightning_ood.functional.rejection_policy] over all updates."""

    def __init__(
        self,
        *,
        threshold: float | None = None,
        coverage: float | None = None,
        risk: float | None = None,
        confidence: float | None = selective.DEFAULT_CONFIDENCE,
        max_loss: float = 1.0,
        **kwargs: Any,
    ) -> None:
        selective.check_policy(threshold, coverage, risk, confidence, max_loss)
        super().__init__(**kwargs)
        self.target: dict[str, Any] = {"threshold": threshold, "coverage": coverage, "risk": risk}
        self.target |= {"confidence": confidence, "max_loss": max_loss}

    def _evaluate(self, state: State) -> selective.Rejection:
        scores, loss = self._rows(state)
        return selective.rejection_policy(scores, loss, **self.target)

    def _evaluate_batch(self, batch: State, earlier: State) -> selective.Rejection:
        """The batch's policy. A batch too small to certify the risk keeps no row, without error."""
        try:
            return self._evaluate(batch)
        except TooFewRowsError:
            return selective.rejection_policy(*self._rows(batch), coverage=0)

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        policy = self.compute() if val is None else val
        return self._plot({"coverage": policy.coverage, "risk": policy.risk}, ax)
