"""A test set's credibility under a profile."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from lightning_ood.checks import require_count, require_positive
from lightning_ood.credibility.model import FLOOR, ByClass, Model
from lightning_ood.functional.credibility import Gaussians, highest_peaks
from lightning_ood.functional.numerics import exact

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from lightning_ood.credibility.profile import CredibilityProfile


class Curve(NamedTuple):
    """The credibility at each of `points`, overall and for each class."""

    points: Tensor
    overall: Tensor
    per_class: Tensor


class CredibilityResult:
    """The CREDS of one test set. Classes with fewer than two test rows are left out of it.

    Curves, areas and maxima give every feature the same test mean, keeping its observed deviation,
    or the reverse. They use standardised units, and treat each feature on its own.

    Attributes:
        score: The overall credibility `C`, and each class's `C_j`.
        per_feature: Each feature's credibility `C_k`.
        matrix: `[features, classes]`, the credibility `C_kj` of each feature in each class.
        classes: The numbers of the scored classes, in the order of every `per_class`.
        class_names: The names of those classes.
        coverage: The share of the training rows that belong to those classes.
    """

    def __init__(
        self,
        profile: "CredibilityProfile",
        model: Model,
        observed: Gaussians,
        cells: Tensor,
        index: Tensor,
        counts: Tensor,
    ) -> None:
        self._profile, self._model, self._observed = profile, model, observed
        self._index, self._counts = index.to(profile.classes.device), counts
        self.score = model.by_class(cells @ model.importance)
        self.per_feature = model.shares @ cells
        self.matrix = cells.T
        self.classes = profile.classes[self._index]
        self.class_names = [profile.class_names[place] for place in index.tolist()]
        self.feature_names = profile.feature_names or [str(k) for k in range(cells.shape[1])]
        self.coverage = profile.model.shares[self._index].sum()

    def __repr__(self) -> str:
        return (
            f"CredibilityResult(score={self.score.overall:.3f}, coverage={self.coverage:.3f}, "
            f"worst_features={list(self.worst_features(3))}, "
            f"worst_classes={list(self.worst_classes(3))})"
        )

    @cached_property
    def baseline(self) -> Tensor:
        """The expected score of ID data with these class sizes. Small sets score well below 1."""
        reference, model = self._profile.reference, self._model
        kurtoses = reference.kurtoses[self._index].to(self._counts).nan_to_num(3)
        # The training moments are estimates too, which adds to the noise in the comparison.
        rows = 1 + (self._counts - 1) / (
            1 + self._counts / reference.counts[self._index].to(self._counts)
        )

        def expected(part: slice) -> Tensor:
            varying = model.direction.expected(rows[part, None], kurtoses[part])
            return varying.where(model.train.std[part] > FLOOR, 1)

        return model.by_class(model.over_features(expected)).overall

    def worst_features(self, count: int = 10) -> dict[str, float]:
        """The features that lower the score most, by name, with how much each lowers it."""
        return _largest(self._model.importance * (1 - self.per_feature), self.feature_names, count)

    def worst_classes(self, count: int = 10) -> dict[str, float]:
        """The classes that lower the score most, by name, with how much each lowers it."""
        return _largest(self._model.shares * (1 - self.score.per_class), self.class_names, count)

    def curve_mean(self, eps: float = 5, points: int = 201) -> Curve:
        """Credibility over test means from `-eps` to `eps`."""
        means = self._grid(-eps, eps, points)
        return self._curve(means, over_mean=True)

    def curve_std(self, eps: float = 5, points: int = 201) -> Curve:
        """Credibility over test deviations up to `eps`."""
        return self._curve(self._grid(0, eps, points + 1)[1:], over_mean=False)

    @exact()
    def auc_mean(self, eps: float = 5) -> ByClass:
        """The area under `curve_mean`."""
        return self._area(self._model.direction.area_over_mean, self._observed.std, eps)

    @exact()
    def auc_std(self, eps: float = 5) -> ByClass:
        """The area under `curve_std`."""
        return self._area(self._model.direction.area_over_std, self._observed.mean, eps)

    @exact()
    def max_mean(self, eps: float = 5) -> ByClass:
        """Each class's highest point on `curve_mean`, to within 1e-7."""
        require_positive(eps, "eps")
        model = self._model
        _, widths = model.direction.order(model.train.std, self._observed.std)

        def terms(index: Tensor, means: Tensor) -> Tensor:
            return self._cells(index, means, over_mean=True).mul_(model.importance)

        return model.by_class(highest_peaks(terms, model.train.mean, widths**-2, -eps, eps))

    @exact()
    def max_std(self, eps: float = 5) -> ByClass:
        """Each class's highest point on `curve_std`, to within 1e-7."""
        require_positive(eps, "eps")
        model = self._model
        # In the log of the deviation every term has the same shape, whose `bend` is at most 3.
        peaks = model.direction.best_std(model.train, self._observed.mean).log()
        bend = peaks.new_tensor(3).expand_as(peaks)

        def terms(index: Tensor, log_stds: Tensor) -> Tensor:
            return self._cells(index, log_stds.exp(), over_mean=False).mul_(model.importance)

        bounds = math.log(min(FLOOR, eps)), math.log(eps)
        return model.by_class(highest_peaks(terms, peaks, bend, *bounds))

    def plot_curves(self, eps: float = 5) -> "Figure":
        """Plot both curves for each class or, of over ten, for the five worst and five best."""
        from lightning_ood.plots.credibility import choose_classes, curves_figure

        rows = choose_classes(self.score.per_class)
        means, stds = self._grid(-eps, eps, 201), self._grid(0, eps, 202)[1:]
        index = torch.tensor(rows, device=means.device)[:, None]
        curves = [
            (points, self._cells(index, points[:, None], over_mean) @ self._model.importance)
            for points, over_mean in ((means, True), (stds, False))
        ]
        names = [self.class_names[row] for row in rows]
        return curves_figure(curves, names, len(self.classes), float(self.score.overall))

    def plot_features(self, count: int = 15) -> "Figure":
        """Plot the features and classes that lower the score most."""
        from lightning_ood.plots.credibility import losses_figure

        return losses_figure(self.worst_features(count), self.worst_classes(count))

    def _cells(self, index: Tensor | slice, points: Tensor, over_mean: bool) -> Tensor:
        """Each feature's credibility, with `points` as its test mean or else as its deviation."""
        train, observed = self._model.train.rows(index), self._observed
        if over_mean:
            return self._model.direction.credibility(train, points, observed.std[index])
        return self._model.direction.credibility(train, observed.mean[index], points)

    def _grid(self, low: float, high: float, points: int) -> Tensor:
        require_positive(high, "eps")
        require_count(points, "points", 2)
        return torch.linspace(low, high, points, dtype=torch.float64, device=self._counts.device)

    @exact()
    def _curve(self, points: Tensor, over_mean: bool) -> Curve:
        def cells(part: slice) -> Tensor:
            return self._cells(part, points[:, None, None], over_mean).transpose(0, 1)

        return Curve(points, *self._model.by_class(self._model.over_features(cells, len(points))))

    def _area(
        self, area: Callable[[Gaussians, Tensor, float], Tensor], kept: Tensor, eps: float
    ) -> ByClass:
        require_positive(eps, "eps")
        model = self._model
        return model.by_class(
            model.over_features(lambda part: area(model.train.rows(part), kept[part], eps))
        )


def _largest(losses: Tensor, names: list[str], count: int) -> dict[str, float]:
    top = losses.topk(min(count, len(losses)))
    return {
        names[place]: loss
        for place, loss in zip(top.indices.tolist(), top.values.tolist(), strict=True)
    }
