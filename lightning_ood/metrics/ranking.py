"""AUROC, average precision and the false positive rate, as Metrics."""

from functools import reduce
from typing import Any

from torch import Tensor

from lightning_ood.checks import Array, require_choice, require_fraction, settle
from lightning_ood.functional.binned import BINS, ScoreHistogram
from lightning_ood.functional.ranking import Positive, Ranking, SortedScores, labelled_scores
from lightning_ood.metrics.base import State
from lightning_ood.metrics.kept_rows import RowMetric, whole


class RankingMetric(RowMetric):
    """The base of the ranking Metrics, which share rows and one sort in a `MetricCollection`."""

    plot_lower_bound = 0.0
    plot_upper_bound = 1.0

    def __init__(self, positive: Positive = "ood", bounded: bool = False, **kwargs: Any) -> None:
        require_choice(positive, "positive", ("ood", "id"))
        super().__init__(("ranking", bounded), extra=("histogram", "ranked"), **kwargs)
        self.positive = positive
        self.bounded = bounded

    def update(self, scores: Array, is_ood: Array, ids: Array | None = None) -> None:
        """Add rows. With `ids`, one integer a row, rows that a sampler repeats count once."""
        if self.bounded and ids is not None:
            raise ValueError("`bounded=True` keeps no rows, so it cannot drop repeats by `ids`.")
        with self._updating() as batch:
            self._keep(batch, *labelled_scores(scores, is_ood), ids)

    def error_bound(self) -> Tensor:
        """A bound on the AUROC's error from binning: half the share of ID-OOD pairs in one bin."""
        with self.sync_context(should_sync=self.sync_on_compute):
            settle(self._verdicts)
            return self._ranking(self._state).tied_pairs() / 2 * self.bounded

    def _merge(self, first: State, second: State) -> State:
        state = super()._merge(first, second)
        histograms = [
            ScoreHistogram(*part["histogram"]) for part in (first, second) if part["histogram"]
        ]
        if histograms:
            state["histogram"] = list(reduce(ScoreHistogram.merged, histograms))
        if self.bounded and sum(map(len, state["scores"])) > BINS:
            return self._empty() | {"histogram": list(self._histogram(state))}
        return state

    def _histogram(self, state: State) -> ScoreHistogram:
        if not state["scores"]:
            return ScoreHistogram(*state["histogram"] or ScoreHistogram.empty(self.device))
        scores = whole(state["scores"])
        histogram = ScoreHistogram(*state["histogram"] or ScoreHistogram.empty(scores.device))
        return histogram.added(scores, whole(state["values"]))

    def _ranking(self, state: State) -> Ranking:
        if self.bounded:
            return self._histogram(state).ranking(self.positive)
        if self.positive == "id":
            return SortedScores.split(*self._rows(state)).ranking("id")
        if not state["ranked"]:  # Filled in place, for the other Metrics of a collection to find.
            ranking = SortedScores.split(*self._rows(state)).ranking()
            negatives = ranking.counts.new_tensor(ranking.negatives)
            state["ranked"] += [ranking.counts, ranking.below, ranking.tied, negatives]
        counts, below, tied, negatives = state["ranked"]
        return Ranking(counts, below, tied, int(negatives))


class OODAUROC(RankingMetric):
    """[`auroc`][lightning_ood.functional.auroc] over all updates and ranks.

    Args:
        bounded: Keep counts in bins, under 25 MB, instead of the rows. See `error_bound`.

    Examples:
        >>> metric = OODAUROC()
        >>> metric.update([1.2, 0.97], [1, 0])
        >>> metric.update([1.7], [1])
        >>> metric.compute().item()
        1.0
    """

    higher_is_better = True

    def __init__(self, bounded: bool = False, **kwargs: Any) -> None:
        super().__init__("ood", bounded, **kwargs)

    def _evaluate(self, state: State) -> Tensor:
        return self._ranking(state).auroc()


class OODAveragePrecision(RankingMetric):
    """[`average_precision`][lightning_ood.functional.average_precision] over all updates."""

    higher_is_better = True

    def _evaluate(self, state: State) -> Tensor:
        return self._ranking(state).average_precision()


class FPRAtTPR(RankingMetric):
    """[`fpr_at_tpr`][lightning_ood.functional.fpr_at_tpr] over all updates and ranks."""

    higher_is_better = False

    def __init__(
        self, tpr: float = 0.95, positive: Positive = "ood", bounded: bool = False, **kwargs: Any
    ) -> None:
        require_fraction(tpr, "tpr")
        super().__init__(positive, bounded, **kwargs)
        self.tpr = tpr

    def _evaluate(self, state: State) -> Tensor:
        return self._ranking(state).fpr_at_tpr(self.tpr)
