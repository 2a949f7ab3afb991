"""Learning from a few known outliers which evidence tells them from ID rows."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
import scipy
import torch
from torch import Tensor
from torch.nn.functional import softplus

from lightning_ood.detectors import Detector
from lightning_ood.detectors.catalogue import COMBINED
from lightning_ood.functional.gaussian import whiten
from lightning_ood.functional.numerics import exact, inner, length, logsumexp
from lightning_ood.functional.rarity import Rarity
from lightning_ood.model.pooling import folded
from lightning_ood.rows import PROBED, Rows
from lightning_ood.suite.combine import Combiner, fit_combiner
from lightning_ood.suite.detect import Scores, detect, per_row
from lightning_ood.suite.fit import Fallback, Fit

LEAST_ROWS = 10
"""The fewest outliers, and the fewest ID rows, that tuning takes."""

MOST_ROWS = 1024
_MOST_COLUMNS = 1024
_FOLDS = 5

_SHARE = 1 / 3
"""The share of future outliers that is assumed to be like the known ones."""
_POWER = 0.5
"""Any other outlier's p-value is assumed to have the density `_POWER * p ** (_POWER - 1)`."""
_LASSO, _RIDGE = 0.75, 1.0
"""The penalties on the sum of the weights, and on their squared distance from the untuned rule."""


class Nearness(Detector):
    """A soft maximum of a row's cosines with the known outliers, after whitening by the ID rows.

    It sees only in which direction a row lies from the ID rows. The other detectors see how far.
    """

    def learn(self, inside: Tensor, outliers: Tensor) -> Self:
        scales, self.centre = (each.to(inside) for each in torch.std_mean(inside.double(), 0))
        self.scales = scales.where(scales > 1e-6 * self.centre.abs(), 1)
        points = self._standardised(inside).double()
        count, width = points.shape
        shrinkage = width / (width + count)
        self.whitening = whiten(points.T @ points / count, shrinkage=shrinkage).matrix.to(inside)
        directions = self._direction(outliers)
        # Cosines shrink with the width, so divide them by their standard deviation on ID rows.
        spread = inner(self._direction(inside), directions).std().clamp_min(1e-3)
        self.directions = directions / spread
        return self

    def score(self, rows: Rows) -> Tensor:
        cosines = inner(self._direction(rows.features), self.directions)
        return logsumexp(cosines) - math.log(len(self.directions))

    def _standardised(self, points: Tensor) -> Tensor:
        return folded((points - self.centre) / self.scales, _MOST_COLUMNS)

    def _direction(self, points: Tensor) -> Tensor:
        white = inner(self._standardised(points), self.whitening)
        return white / length(white)[:, None]


class Tuned(Combiner):
    """The odds that a row is an outlier, either like the known ones or of any other kind.

    The first odds are a logistic regression over all the evidence. The second come from the untuned
    rule alone. They are added, so a row that the untuned rule finds rare still scores high.

    Attributes:
        untuned: The fitted rule that tuning starts from. Its further scores are passed on.
        weights: The weight on the evidence of each detector used, and of the untuned `combined`.
    """

    untuned: Combiner
    weights: dict[str, float]

    def learn(self, untuned: Combiner, inside: Scores, outliers: Scores, names: list[str]) -> Self:
        """Fit the regression. `names` are the detectors that may get a weight of their own."""
        self.untuned, self.weights = untuned, dict.fromkeys([COMBINED, *names], 0.0)
        inside, outliers = inside | untuned(inside), outliers | untuned(outliers)
        self._rank_among(inside)
        weights, self.bias = _regression(self._evidence(inside), self._evidence(outliers))
        learned = zip(self.weights, weights, strict=True)
        self.weights = {name: weight for name, weight in learned if weight or name == COMBINED}
        self.names = list(dict.fromkeys([*untuned.names, *list(self.weights)[1:]]))
        self._rank_among(inside)
        return self

    def fit(self, detectors: Sequence[Detector], scores: Tensor) -> None:
        """Refit after the scores' scales have changed or a view was lost, keeping the weights."""
        named = dict(zip(self.names, scores, strict=True))
        own = [each for each in detectors if each.name in self.untuned.names]
        self.untuned = fit_combiner(self.untuned, own or detectors, named, scores.device)
        named |= self.untuned(named)
        self.weights = {name: weight for name, weight in self.weights.items() if name in named}
        self._rank_among(named)

    def join(self, scores: Tensor) -> dict[str, Tensor]:
        named = dict(zip(self.names, scores.unbind(), strict=True))
        joined = self.untuned(named)
        evidence = self._evidence(named | joined)
        weights = evidence.new_tensor([[weight] for weight in self.weights.values()])
        known = (weights * evidence).sum(0) + self.bias + math.log(_SHARE)
        other = (1 - _POWER) * evidence[0] + math.log(_POWER * (1 - _SHARE))
        return joined | {COMBINED: torch.stack([known, other]).logsumexp(0)}

    def to(self, device: torch.device | str) -> Self:
        moved = super().to(device)
        moved.untuned = self.untuned.to(device)
        return moved

    def _table(self, scores: Mapping[str, Tensor]) -> Tensor:
        return torch.stack([scores[name].double() for name in self.weights])

    def _rank_among(self, inside: Mapping[str, Tensor]) -> None:
        table = self._table(inside)
        # Where ID rows all score alike, rounding must not pass for evidence.
        self.rarity = list(Rarity.fit(table, 1e-4 * table.abs().quantile(0.5, 1, keepdim=True)))

    def _evidence(self, scores: Mapping[str, Tensor]) -> Tensor:
        return Rarity(*self.rarity).evidence(self._table(scores), heavy_tail=True)


@exact()
def tune(fit: Fit, inside: Rows, outliers: Rows) -> Fit:
    """The fit with a `Nearness` added for the features and each view, and `Tuned` combiners.

    Args:
        fit: A fit that is not yet calibrated.
        inside: ID rows that the fit has not seen, and will not be calibrated on.
        outliers: The known outliers, in any order. Repeats count once.
    """
    dense = fit.example.task.dense
    if dense and not fit.example.views:
        raise ValueError(
            "`tuning_data` marks whole inputs, but without views each pixel is judged alone. "
            "Give the detectors `views`."
        )
    inside, of_inside = _scored(fit, inside)
    if min(len(inside), len(outliers)) < LEAST_ROWS:
        raise ValueError(
            f"`tuning_data` needs {LEAST_ROWS} or more outliers, and as many ID rows set aside "
            f"from the calibration data; found {len(outliers)} and {len(inside)}."
        )
    outliers, of_outliers = _scored(fit, _distinct(outliers))
    if len(outliers) < 2:
        warnings.warn(
            "Nothing was learned from `tuning_data`, as its rows are all alike or have NaN or "
            "infinite scores. Rows with such scores are flagged without tuning.",
            stacklevel=2,
        )
        return fit

    added: dict[str, Detector] = {}
    has_features = "features" in inside and "features" in outliers and not dense
    views = [name for name in fit.example.views if not name.startswith(PROBED)]
    for view in [None] * has_features + views:
        name = "nearness" if view is None else f"nearness_{view}"
        if name in fit.detectors:
            raise ValueError(f"`tuning_data` adds a detector named {name!r}. Rename yours.")
        points = inside.view(view).features, outliers.view(view).features
        added[name] = Nearness(name=name, view=view).learn(*points)
        of_inside[name], of_outliers[name] = _cross_fitted(*points)

    def tuned(untuned: Combiner, nearness: list[str]) -> Tuned:
        names = [name for name in untuned.names if not fit.detectors[name].tail_only]
        return Tuned().learn(untuned, of_inside, of_outliers, names + nearness)

    fallback = fit.fallback
    if fallback and not dense:
        without_views = [name for name, each in added.items() if each.view is None]
        fallback = Fallback.uncalibrated(tuned(fallback.combiner, without_views))
    combiner = tuned(fit.combiner, list(added))
    return fit._replace(detectors=fit.detectors | added, combiner=combiner, fallback=fallback)


def untuned(fit: Fit) -> Fit:
    """The fit as it was before any `tune`, and no longer calibrated."""

    def plain(rule: Combiner) -> Combiner:
        return rule.untuned if isinstance(rule, Tuned) else rule

    return fit._replace(
        detectors={n: each for n, each in fit.detectors.items() if not isinstance(each, Nearness)},
        combiner=plain(fit.combiner),
        calibration={},
        traits={},
        fallback=fit.fallback and Fallback.uncalibrated(plain(fit.fallback.combiner)),
    )


def _distinct(rows: Rows) -> Rows:
    """The distinct rows, sorted so that their order is irrelevant, and thinned to `MOST_ROWS`."""
    rows = rows.outputs()
    columns = rows.views if rows.task.dense else rows.columns
    values = torch.cat([column.flatten(1).double() for column in columns.values()], 1)
    order = np.unique(values.cpu().numpy(), axis=0, return_index=True)[1]
    kept = np.linspace(0, len(order) - 1, min(len(order), MOST_ROWS)).round().astype(int)
    return rows[torch.from_numpy(order[kept]).to(rows.device)]


def _scored(fit: Fit, rows: Rows) -> tuple[Rows, Scores]:
    """The rows with finite scores, and those scores. Other rows are flagged even untuned."""
    rows = rows.to(fit.device, fit.example.dtype)
    scores = per_row(detect(fit.detectors.values(), rows, fit.head, fit.example, checked=False))
    sizes = [length(view) for view in rows.views.values()]
    table = torch.stack([*scores.values(), fit.combiner(scores)[COMBINED], *sizes])
    finite = table.isfinite().all(0)
    return rows[finite], {name: each[finite] for name, each in scores.items()}


def _cross_fitted(inside: Tensor, outliers: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's `Nearness` as learned without its fold, since an outlier is near to itself."""
    both = inside, outliers
    scores = inside.new_empty(len(inside)), outliers.new_empty(len(outliers))
    for fold in range(_FOLDS):
        rest = (each[torch.arange(len(each)) % _FOLDS != fold] for each in both)
        nearness = Nearness().learn(*rest)
        for each, found in zip(both, scores, strict=True):
            found[fold::_FOLDS] = nearness.score(Rows(features=each[fold::_FOLDS]))
    return scores


@torch.enable_grad()
def _regression(inside: Tensor, outliers: Tensor) -> tuple[list[float], float]:
    """The weights, none negative, and the bias of a logistic regression on `[scores, rows]`.

    ID rows and outliers have equal total weight, so it gives a log likelihood ratio. The penalties
    pull it to the untuned rule, the first score. Other weights stay at 0 unless clearly useful.
    """
    inside, outliers = inside.cpu(), outliers.cpu()
    rows = 1 / (1 / inside.shape[1] + 1 / outliers.shape[1])
    lasso = _LASSO * math.sqrt(rows)  # A weight's gain by chance grows as this square root.
    start = inside.new_tensor([1 - _POWER, *[0] * (len(inside) - 1), math.log(_POWER)])

    def loss_and_gradient(values: np.ndarray) -> tuple[float, np.ndarray]:
        point = torch.tensor(values, requires_grad=True)
        weights, bias = point[:-1], point[-1]
        alarms, misses = softplus(weights @ inside + bias), softplus(-weights @ outliers - bias)
        penalty = lasso * weights[1:].sum() + _RIDGE / 2 * (weights - start[:-1]).square().sum()
        loss = rows * (alarms.mean() + misses.mean()) + penalty
        return loss.item(), torch.autograd.grad(loss, point)[0].numpy()

    bounds = [(0, None)] * len(inside) + [(None, None)]
    options = {"ftol": 1e-14, "gtol": 1e-8}
    found = scipy.optimize.minimize(
        loss_and_gradient, start.numpy(), jac=True, bounds=bounds, options=options
    )
    *weights, bias = found.x.tolist()
    return weights, bias
