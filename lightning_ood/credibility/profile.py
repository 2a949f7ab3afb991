"""The credibility profile: what can be computed from the training data alone."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from lightning_ood.checks import Array, require_choice, require_count, require_positive
from lightning_ood.credibility import naming
from lightning_ood.credibility.model import FLOOR, ByClass, Model
from lightning_ood.credibility.result import CredibilityResult
from lightning_ood.functional.credibility import (
    DIRECTIONS,
    KL,
    Gaussians,
    multivariate_credibility,
)
from lightning_ood.functional.numerics import exact
from lightning_ood.rows import Head
from lightning_ood.statistics.marginals import Marginals

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_EXACT_MOMENTS = 2**19
"""Larger tables are saved abridged, or they would dominate the file. Scores move by under 1e-4."""


class CredibilityProfile:
    """Each feature's mean and deviation in each class of the training data. Start with `fit`.

    Attributes:
        classes: The class numbers, in the order of every `per_class` result.
        importance: The features' weights, which sum to 1.

    Examples:
        >>> x = torch.tensor([[-1.0], [1.0]])
        >>> profile = CredibilityProfile.fit(x)
        >>> round(profile.vus().overall.item(), 4), profile.evaluate(x).score.overall.item()
        (4.1327, 1.0)
    """

    @exact()
    def __init__(
        self,
        reference: Marginals,
        feature_importance: Any = None,
        kl: KL = "forward",
        head: Any = None,
        feature_names: Sequence[str] | None = None,
        class_names: Sequence[str] | Mapping[int, str] | None = None,
    ) -> None:
        require_choice(kl, "kl", DIRECTIONS)
        reference = reference.as_one_class() if _is_unlabelled(reference) else reference
        self.reference, self.kl, self.classes = reference, kl, reference.classes
        width = reference.means.shape[1]
        self.feature_names = None if feature_names is None else list(map(str, feature_names))
        if self.feature_names is not None and len(self.feature_names) != width:
            raise ValueError(f"`feature_names` has {len(self.feature_names)} for {width} features.")
        self.class_names = _class_names(class_names, self.classes.tolist())
        shares = reference.counts / reference.counts.sum()
        self.centre = reference.means[0] + shares @ (reference.means - reference.means[0])
        offsets = reference.means - self.centre
        self.scale = (shares @ (reference.variances + offsets**2)).sqrt()
        self.importance = self._weigh(feature_importance, head).to(shares.device)
        train = self._standardised(reference, self.scale.where(self.scale > 0, 1))
        self.model = Model(DIRECTIONS[kl], train, self.importance, shares)

    @classmethod
    @exact()
    def fit(
        cls,
        x: Array,
        y: Array | None = None,
        feature_importance: Any = None,
        *,
        kl: KL = "forward",
        head: Any = None,
        feature_groups: naming.Groups = (),
        feature_names: Sequence[str] | None = None,
        class_names: Sequence[str] | Mapping[int, str] | None = None,
    ) -> Self:
        """Profile the training data.

        Args:
            x: `[rows, features]`. A DataFrame's columns name the features.
            y: Classes, as numbers or text. Without them all rows are one class.
            feature_importance: Non-negative weights, `"uniform"`, or `"head"`: each feature's mean
                absolute head weight times its deviation. By default `"head"` if there is one.
            kl: The KL's direction: `"forward"` as in the paper's equations, or `"reverse"` as in
                its tables.
            head: The model's final `nn.Linear`, or its `(weight, bias)`.
            feature_groups: Lists of features to score jointly, by the multivariate KL.
            feature_names: The features' names in results and plots.
            class_names: The classes' names: one for each class, or a mapping from class numbers.
        """
        feature_names = naming.columns_of(x) if feature_names is None else list(feature_names)
        table = naming.as_table(x)
        if texts := sorted(set(naming.text_labels(y) or ())):
            class_names = texts
        labels = naming.as_classes(y, table, {text: n for n, text in enumerate(texts)})
        reference = Marginals(naming.as_groups(feature_groups, feature_names, table.shape[1]))
        reference.add(table, labels)
        return cls(reference, feature_importance, kl, head, feature_names, class_names)

    def reweighted(
        self, feature_importance: Any = None, kl: KL | None = None
    ) -> "CredibilityProfile":
        """A profile of the same training data with other feature weights or KL direction."""
        if feature_importance is None and kl in (None, self.kl):
            return self
        importance = self.importance if feature_importance is None else feature_importance
        names = self.feature_names, self.class_names
        return CredibilityProfile(self.reference, importance, kl or self.kl, None, *names)

    def as_data(self, x: Array, y: Array | None) -> tuple[Tensor, Tensor]:
        """Checked features and class numbers, matched to this profile's by name."""
        table = naming.as_table(x, self.feature_names, len(self.scale))
        numbers = (
            dict(zip(self.class_names, self.classes.tolist(), strict=True))
            if naming.text_labels(y)
            else {}
        )
        return table, naming.as_classes(y, table, numbers)

    @exact()
    def evaluate(self, x: Array, y: Array | None = None) -> CredibilityResult:
        """Compare a test set to the training data, by its true or predicted classes.

        Without `y`, both sets count as one class.
        """
        test = Marginals(self.reference.groups)
        test.add(*self.as_data(x, y))
        return self.compare(test)

    @exact()
    def compare(self, test: Marginals) -> CredibilityResult:
        """Like `evaluate`, but from the test set's streamed moments instead of its rows."""
        if _is_unlabelled(test):
            whole = self.reference.as_one_class()
            pooled = CredibilityProfile(whole, self.importance, self.kl, None, self.feature_names)
            return pooled.compare(test.as_one_class())
        if not (enough := test.counts >= 2).any():
            raise ValueError("No class has two or more test rows, so there is no deviation.")
        if len(unseen := test.classes[~torch.isin(test.classes, self.classes.to(test.classes))]):
            raise ValueError(
                f"`y` holds the labels {unseen[:10].tolist()}, never seen in training. For rows of "
                "unknown classes pass the model's predicted classes."
            )
        device = test.counts.device
        index = torch.searchsorted(self.classes.to(device), test.classes[enough])
        scale = self._scale_beside(test)
        observed = self._standardised(test, scale).rows(enough)
        train = Gaussians(*(part.to(device)[index] for part in self.model.train))
        shares = self.model.shares.to(device)[index]
        model = Model(
            self.model.direction, train, self.importance.to(device), shares / shares.sum()
        )
        cells = model.direction.credibility(train, *observed)
        for group, ours, theirs in zip(
            test.groups, self.reference.covariances, test.covariances, strict=True
        ):
            unit = scale[group].outer(scale[group])
            pair = ours.covariance.to(device)[index], theirs.covariance[enough]
            covariances = model.direction.order(*(_floored(each / unit) for each in pair))
            gap = (observed.mean - train.mean)[:, group]
            cells[:, group] = multivariate_credibility(gap, *covariances)[:, None]
        return CredibilityResult(self, model, observed, cells, index, test.counts[enough])

    @exact()
    def vus(self, mean_max: float = 5, std_max: float = 5) -> ByClass:
        """The volume under the surface (VUS) of `heatmap`, within `±mean_max` and `std_max`."""
        require_positive(mean_max, "mean_max")
        require_positive(std_max, "std_max")
        model = self.model
        return model.by_class(
            model.over_features(
                lambda part: model.direction.volume(model.train.rows(part), mean_max, std_max)
            )
        )

    @exact()
    def heatmap(
        self, mean_max: float = 5, std_max: float = 5, points: int = 61, classes: Any = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The credibility over a grid of test means and deviations, each given to every feature.

        Returns:
            The means, the deviations, and `[classes, deviations, means]` credibilities.
        """
        require_positive(mean_max, "mean_max")
        require_positive(std_max, "std_max")
        require_count(points, "points", 2)
        means = torch.linspace(-mean_max, mean_max, points).to(self.scale)
        stds = torch.linspace(std_max / points, std_max, points).to(self.scale)
        rows = range(len(self.classes)) if classes is None else self.positions(classes)
        model = self.model
        surfaces = [
            model.direction.credibility(model.train.rows(slice(row, row + 1)), means[:, None], std)
            @ self.importance
            for row in rows
            for std in stds
        ]
        return means, stds, torch.stack(surfaces).unflatten(0, (-1, points))

    def plot_heatmap(
        self, mean_max: float = 5, std_max: float = 5, classes: Any = None
    ) -> "Figure":
        """Plot `heatmap` for `classes`: by default all, or the five lowest and highest in VUS."""
        from lightning_ood.plots.credibility import choose_classes, heatmaps_figure

        volumes = self.vus(mean_max, std_max)
        rows = choose_classes(volumes.per_class) if classes is None else self.positions(classes)
        names = [self.class_names[row] for row in rows]
        surfaces = self.heatmap(mean_max, std_max, classes=self.classes[rows].tolist())
        return heatmaps_figure(
            *surfaces, names, volumes.per_class[rows], len(self.classes), float(volumes.overall)
        )

    def positions(self, classes: Sequence[int | str]) -> list[int]:
        """The indices of these class numbers or names in `per_class` results."""
        numbers = [str(number) for number in self.classes.tolist()]
        places = []
        for each in classes:
            known = self.class_names if isinstance(each, str) else numbers
            require_choice(str(each), "classes", known)
            places.append(known.index(str(each)))
        return places

    def state(self) -> dict[str, Any]:
        reference: list[Any] = self.reference.tensors()
        if self.reference.table.numel() > _MOST_EXACT_MOMENTS:
            scale = self.scale.where(self.scale > 0, 1)
            reference[2] = self.reference.abridged(self.centre, scale)
        return {
            "reference": reference,
            "groups": self.reference.groups,
            "importance": self.importance,
            "kl": self.kl,
            "feature_names": self.feature_names,
            "class_names": self.class_names,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        classes, counts, table, *grouped = state["reference"]
        table = table if isinstance(table, Tensor) else Marginals.unabridged(counts, table)
        reference = Marginals.of_tensors([classes, counts, table, *grouped], state["groups"])
        names = state["feature_names"], state["class_names"]
        return cls(reference, state["importance"], state["kl"], None, *names)

    def _weigh(self, importance: Any, head: Any) -> Tensor:
        if importance is None:
            importance = "uniform" if head is None else "head"
        if isinstance(importance, str) and importance == "head":
            if head is None:
                raise ValueError(
                    "`feature_importance='head'` needs a linear `head` on the features."
                )
            weight = Head.of(head).weight.to(self.scale)
            if weight.shape[1] != len(self.scale):
                raise ValueError(f"`head` takes {weight.shape[1]} features, not {len(self.scale)}.")
            importance = weight.abs().mean(0) * self.scale
            importance = importance if importance.any() else "uniform"
        return naming.as_importance(importance, self.feature_names, len(self.scale))

    def _standardised(self, marginals: Marginals, scale: Tensor) -> Gaussians:
        mean = (marginals.means - self.centre.to(scale)) / scale
        return Gaussians(mean, (marginals.variances.sqrt() / scale).clamp_min(FLOOR))

    def _scale_beside(self, test: Marginals) -> Tensor:
        """Each feature's training scale or, for a feature constant in training, its test set scale.

        If the test values differ from the constant only by float32 rounding, the scale is infinite,
        so that the two sets count as equal.
        """
        centre, scale = self.centre.to(test.counts), self.scale.to(test.counts)
        squares = test.counts @ (test.variances + (test.means - centre) ** 2) / test.counts.sum()
        departure = squares.sqrt().where(squares.sqrt() > 2**-23 * centre.abs(), torch.inf)
        return scale.where(scale > 0, departure)


def _is_unlabelled(marginals: Marginals) -> bool:
    unlabelled = bool((marginals.classes == naming.UNLABELLED).any())
    if unlabelled and len(marginals.classes) > 1:
        raise ValueError("Pass `y` with every update or with none. Predicted classes will do.")
    return unlabelled


def _floored(covariances: Tensor) -> Tensor:
    variances, axes = torch.linalg.eigh(covariances)
    return axes * variances.clamp_min(FLOOR**2)[..., None, :] @ axes.mT


def _class_names(names: Sequence[str] | Mapping[int, str] | None, classes: list[int]) -> list[str]:
    if names is None or isinstance(names, Mapping):
        return [str((names or {}).get(number, number)) for number in classes]
    if len(names) == len(classes):
        return [str(name) for name in names]
    if 0 <= classes[0] <= classes[-1] < len(names):
        return [str(names[number]) for number in classes]
    raise ValueError(f"`class_names` has {len(names)} names for {len(classes)} classes.")
