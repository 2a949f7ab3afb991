"""Any number of detectors, fitted in one pass and calibrated together."""

import warnings
from collections.abc import Mapping
from copy import copy, deepcopy
from types import MappingProxyType
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from lightning_ood import distributed
from lightning_ood.checks import Array, NotFittedError, as_labels, require_fraction
from lightning_ood.credibility import CredibilityProfile
from lightning_ood.detectors import Detector
from lightning_ood.detectors.catalogue import COMBINED, Detectors, resolve
from lightning_ood.functional.guarantees import discoveries
from lightning_ood.functional.numerics import exact
from lightning_ood.rows import Head, Rows
from lightning_ood.statistics.reference import Reference
from lightning_ood.statistics.sampling import row_hashes
from lightning_ood.suite import schema, storage
from lightning_ood.suite.combine import DEFAULT_RULE, Combiner, as_combiner
from lightning_ood.suite.detect import per_row
from lightning_ood.suite.fit import INPUT_ARGUMENT, Fit
from lightning_ood.suite.fitting import Recipe, add_rows, choose, fit_reference
from lightning_ood.suite.inputs import as_rows, in_order, names_in
from lightning_ood.suite.queries import one_score_of, p_values_of, scores_of
from lightning_ood.suite.threshold import Threshold, calibration_sizes, require_classes
from lightning_ood.tasks import task_named


class DetectorSuite:
    """Fit on training features, calibrate on held-out ones, then score and flag new rows.

    Every method that takes `features` also takes what else its detectors read: `logits=` where
    there is no head, a regressor's `variances=`, an ensemble's `members=` (members first), and
    `views={name: [rows, width]}`. If the views are left out, only detectors without one are used.

    Args:
        detectors: Instances or names. By default, the set that measured best for the task and for
            whether there are labels and a head.
        alpha: The share of ID rows that `is_ood` may flag.
        per_class: Make `alpha` hold within each predicted class, and not only over all rows.
        confidence: Make `alpha` hold with this probability, and not only on average over the
            calibration sets that might have been drawn.
        task: The kind of model, which says how to read logits and labels.
        combiner: The rule that joins the detectors' scores, or its name.

    Attributes:
        profile: The credibility profile, where the suite was fitted on a model.
        provenance: Which weights and layers the suite was fitted on, or None without a model.

    Examples:
        >>> rows = torch.randn(1000, 8, generator=torch.Generator().manual_seed(0))
        >>> suite = DetectorSuite().fit(rows[:800]).calibrate(rows[800:])
        >>> suite.is_ood(rows[:1] + 10)
        tensor([True])
    """

    def __init__(
        self,
        detectors: Detectors | None = None,
        *,
        alpha: float = 0.05,
        per_class: bool = False,
        confidence: float | None = None,
        task: str = "multiclass",
        combiner: Combiner | str = DEFAULT_RULE,
    ) -> None:
        require_fraction(alpha, "alpha", closed=False)
        if confidence is not None:
            require_fraction(confidence, "confidence", closed=False)
        self.alpha, self.per_class, self.confidence = alpha, per_class, confidence
        self.task = task_named(task).name
        self.profile: CredibilityProfile | None = None
        self.provenance: schema.Provenance | None = None
        self._recipe = Recipe(
            None if detectors is None else resolve(detectors), as_combiner(combiner)
        )
        self._fit: Fit | None = None
        self._reference: Reference | None = None

    def __repr__(self) -> str:
        names = (
            list(self._fit.detectors)
            if self._fit
            else [d.name for d in self._recipe.detectors or []]
        )
        state = "calibrated" if self.calibration else "fitted" if self._fit else "not fitted"
        return f"DetectorSuite({names or ''}, alpha={self.alpha}, {state})"

    @property
    def detectors(self) -> Mapping[str, Detector]:
        """The fitted detectors, by name. Their options cannot be changed."""
        detectors = fit_of(self).detectors
        for detector in detectors.values():
            detector.locked = True
        return MappingProxyType(detectors)

    @property
    def calibration(self) -> dict[str, Tensor]:
        """The sorted scores of the calibration rows, by detector."""
        return self._fit.calibration if self._fit else {}

    def update(
        self,
        features: Array | None = None,
        labels: Array | None = None,
        *,
        head: Any = None,
        **outputs: Any,
    ) -> None:
        """Add a batch of reference rows for the next `fit`. Memory does not grow with them."""
        self._reference = self._extended(
            {"features": features, **outputs}, labels, self._as_head(head)
        )

    @exact()
    def merge(self, other: "DetectorSuite") -> None:
        """Add the rows that another suite with the same detectors was given through `update`."""
        if other._reference is None:
            raise ValueError("`other` has no rows to merge. Merge after `update`, before `fit`.")
        theirs = deepcopy(other._reference)
        if self._reference is None:
            self._reference = theirs
        else:
            self._reference.merge(theirs.to(self._reference.example.device))

    def fit(
        self,
        features: Array | None = None,
        labels: Array | None = None,
        *,
        head: Any = None,
        across_ranks: bool = False,
        **outputs: Any,
    ) -> Self:
        """Fit on these rows and any from `update`. It replaces an earlier fit and its calibration.

        Args:
            features: `[rows, width]`, as they enter the model's head.
            labels: The rows' classes, whose numbers need not be consecutive.
            head: The final `nn.Linear`, or its `(weight, bias)`.
            across_ranks: Fit on the rows of every `torch.distributed` rank. All must call this.
            outputs: `logits=`, `variances=`, `members=` or `views=`.
        """
        reference = self._reference
        head = self._as_head(head) or (reference.head if reference else None)
        if any(given is not None for given in (features, *outputs.values())):
            reference = self._extended({"features": features, **outputs}, labels, head, last=True)
        with distributed.alone(not across_ranks):
            self._fit = fit_reference(reference, self._recipe, head)
        self._reference = self.profile = self.provenance = None
        return self

    def calibrate(
        self, features: Array | None = None, labels: Array | None = None, **outputs: Any
    ) -> Self:
        """Set p-values from ID rows that neither the model nor the suite was fitted on.

        Rows that are also in the reference are left out. `labels` are needed only by detectors
        with `fit_temperature=True`.
        """
        fit = self._fit_for(outputs)
        if fit.detectors.keys() != self.detectors.keys():
            warnings.warn(
                "Rows without views cannot calibrate the detectors that read those, so the suite "
                "has dropped them. To keep them, give the callback `calibration_data=`.",
                stacklevel=2,
            )
        given = in_order({"features": features, **outputs}, fit.names)
        rows = fit.conform(as_rows(fit.example.task, labels=labels, **given))
        if self.per_class:
            require_classes(fit.example)
        scores = per_row(fit.score(rows, checked=True))
        predicted = fit.predicted(rows) if self.per_class else None
        self._fit = fit.calibrated(scores, _identified(rows), predicted)
        return self

    def score(self, features: Array | None = None, **outputs: Any) -> dict[str, Tensor]:
        """One score a row from each detector, and `combined`. Higher is more OOD.

        For segmentation each score is a map, and the other methods use the map's mean.
        """
        return scores_of(self._fit_for(outputs), features, outputs)

    def p_value(
        self, features: Array | None = None, detector: str = COMBINED, **outputs: Any
    ) -> Tensor:
        """Each row's conformal p-value. An ID row's is at most `a` with probability at most `a`."""
        return p_values_of(self._fit_for(outputs), detector, features, outputs)[0]

    def p_value_of(
        self,
        scores: Tensor,
        detector: str = COMBINED,
        views: bool = False,
        predicted: Array | None = None,
    ) -> Tensor:
        """The p-values of one detector's scores from `score`, which saves scoring twice.

        Pass `views=True` for scores that were made with the views, as the callback's are. With
        `per_class`, pass each row's `predicted` class: the index of its largest logit.
        """
        classes = None if predicted is None else as_labels(predicted, "predicted", len(scores))
        return self._fit_for({"views": views}).p_value(scores, detector, classes)

    def is_ood(
        self,
        features: Array | None = None,
        alpha: float | None = None,
        detector: str = COMBINED,
        *,
        fdr: float | None = None,
        **outputs: Any,
    ) -> Tensor:
        """Flag rows so that at most `alpha` of ID rows are flagged. By default it is the suite's.

        With `fdr` instead of `alpha`, at most that share of the flagged rows is ID, in expectation.
        Each row's verdict then depends on the other rows of this call.
        """
        fit = self._fit_for(outputs)
        if fdr is None:
            threshold = Threshold.of(fit, self.alpha if alpha is None else alpha, self.confidence)
            return threshold(*p_values_of(fit, detector, features, outputs))
        if alpha is not None:
            raise ValueError("`alpha` and `fdr` are two ways to choose a threshold. Pass one.")
        p_values = self.p_value(features, detector, **outputs)
        return discoveries(p_values, fdr, int(calibration_sizes(fit).max()))

    def drift_p_value(
        self, features: Array | None = None, detector: str = COMBINED, **outputs: Any
    ) -> Tensor:
        """One p-value for the hypothesis that these rows are distributed as the calibration's."""
        fit = self._fit_for(outputs)
        return fit.drift_p_value(one_score_of(fit, detector, features, outputs), detector)

    def to(self, device: torch.device | str) -> Self:
        """A copy of the suite on `device`. Like `Tensor.to`, it does not move the original."""
        return with_fit(self, fit_of(self).to(device))

    def save(self, path: storage.Path) -> None:
        """Write one safetensors file, atomically, to a local path or any that fsspec knows."""
        storage.write(path, as_tree(self))

    @classmethod
    def load(cls, path: storage.Path, detectors: schema.OwnClasses = ()) -> Self:
        """Read a saved suite onto the CPU. A file never runs or imports code.

        Args:
            path: A file that `save` or the callback wrote.
            detectors: Classes or instances of any detectors or combiner of your own in the file.
        """
        return from_tree(cls, storage.read(path), detectors)

    def _fit_for(self, outputs: dict[str, Any]) -> Fit:
        return fit_of(self) if outputs.get("views") else fit_of(self).without_views()

    def _as_head(self, head: Any) -> Head | None:
        return None if head is None else Head.of(head, task_named(self.task).softmax)

    def _extended(
        self, given: dict[str, Any], labels: Array | None, head: Head | None, last: bool = False
    ) -> Reference:
        task, known = task_named(self.task), self._reference.names if self._reference else {}
        rows = as_rows(task, labels=labels, **in_order(given, known))
        rows = task.reference_rows(_identified(rows), None)
        if last:  # No head can come later, so check the detectors' needs before the work.
            choose(self._recipe, rows, head is not None)
        reference = add_rows(self._reference, self._recipe, rows, head)
        reference.names = names_in(given) | known
        return reference


def _identified(rows: Rows) -> Rows:
    """Hash a dense task's rows now, as the reference keeps too few pixels to recognise them by."""
    return rows.replace(hashes=row_hashes(rows.first_column.float())) if rows.task.dense else rows


# What the rest of the package needs of a suite, and users do not.

S = TypeVar("S", bound=DetectorSuite)


def fit_of(suite: DetectorSuite) -> Fit:
    if suite._fit is None:
        raise NotFittedError("The suite is not fitted. Call `fit` on training features first.")
    return suite._fit


def with_fit(suite: S, fit: Fit) -> S:
    suite = copy(suite)
    suite._fit = fit
    return suite


def input_columns(suite: DetectorSuite) -> list[str] | None:
    """The names of the model's inputs, where the reference was a DataFrame."""
    return fit_of(suite).names.get(INPUT_ARGUMENT)


def wanted_names(suite: DetectorSuite) -> list[str]:
    """The names of the detectors that the user chose. Empty for the default."""
    return [each.name for each in suite._recipe.detectors or ()]


def with_columns(suite: S, columns: list[str] | None) -> S:
    fit = fit_of(suite)
    names = fit.names | ({INPUT_ARGUMENT: columns} if columns else {})
    return with_fit(suite, fit._replace(names=names))


def as_tree(suite: DetectorSuite) -> schema.SavedSuite:
    wanted = suite._recipe.detectors
    return {
        "alpha": suite.alpha,
        "confidence": suite.confidence,
        "per_class": suite.per_class,
        "task": suite.task,
        "wanted": [schema.save_component(each) for each in wanted] if wanted else None,
        "rule": schema.save_component(suite._recipe.rule),
        "fit": schema.save_fit(fit_of(suite)),
        "profile": suite.profile.state() if suite.profile else None,
        "provenance": suite.provenance,
    }


def from_tree(kind: type[S], tree: schema.SavedSuite, own: schema.OwnClasses) -> S:
    own = list(own)
    wanted = schema.load_detectors(tree["wanted"], own) if tree["wanted"] else None
    rule = schema.load_combiner(tree["rule"], own)
    suite = kind(wanted, alpha=tree["alpha"], task=tree["task"], combiner=rule)
    suite.confidence, suite.per_class = tree["confidence"], tree["per_class"]
    suite._fit = schema.load_fit(tree["fit"], task_named(suite.task), own)
    suite.profile = CredibilityProfile.from_state(tree["profile"]) if tree["profile"] else None
    suite.provenance = tree["provenance"]
    return suite
