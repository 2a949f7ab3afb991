"""Any number of detectors, fitted in one pass and calibrated together."""

from collections.abc import Mapping
from contextlib import nullcontext
from copy import copy, deepcopy
from typing import Any, Self

import torch
from torch import Tensor

from lightning_ood import snapshot, storage
from lightning_ood.checks import Array, NotFittedError, require_choice, require_fraction
from lightning_ood.credibility import CredibilityProfile
from lightning_ood.detectors import Detector
from lightning_ood.detectors.catalogue import COMBINED, Detectors, resolve
from lightning_ood.fitting import add_rows, choose, fit_detectors
from lightning_ood.functional.calibration import drift_p_value, p_value_among
from lightning_ood.functional.numerics import exact, sort
from lightning_ood.inputs import as_rows, pieces
from lightning_ood.rows import TASKS, Head, Rows, Task
from lightning_ood.scoring import Fit, per_row, tune_temperatures
from lightning_ood.statistics import ranks
from lightning_ood.statistics.base import moved
from lightning_ood.statistics.reference import Reference


class DetectorSuite:
    """Fit on training features, calibrate on held-out ones, then score and flag new rows.

    Every method that takes `features` also takes what else its detectors read: `logits=` where
    there is no head, a regressor's `variances=`, and an ensemble's `members=` (members first).

    Args:
        detectors: Instances or names. By default, the set that measured best for the task and for
            whether there are labels and a head.
        alpha: The share of ID rows that `is_ood` may flag.
        task: How to read logits and labels.

    Attributes:
        calibration: The sorted scores of the calibration rows, by detector.
        profile: The credibility profile, where the callback made this suite.
        provenance: Which weights and layers it was fitted on, likewise.

    Examples:
        >>> rows = torch.randn(1000, 8, generator=torch.Generator().manual_seed(0))
        >>> suite = DetectorSuite().fit(rows[:800]).calibrate(rows[800:])
        >>> suite.is_ood(rows[:1] + 10)
        tensor([True])
    """

    def __init__(
        self, detectors: Detectors | None = None, *, alpha: float = 0.05, task: Task = "multiclass"
    ) -> None:
        require_fraction(alpha, "alpha", closed=False)
        require_choice(task, "task", TASKS)
        self.wanted = None if detectors is None else resolve(detectors)
        self.alpha = alpha
        self.task = task
        self.calibration: dict[str, Tensor] = {}
        self.profile: CredibilityProfile | None = None
        self.provenance: dict[str, Any] = {}
        self._fit: Fit | None = None
        self._reference: Reference | None = None

    def __repr__(self) -> str:
        names = list(self._fit.detectors) if self._fit else [d.name for d in self.wanted or []]
        state = "calibrated" if self.calibration else "fitted" if self._fit else "not fitted"
        return f"DetectorSuite({names or ''}, alpha={self.alpha}, {state})"

    @property
    def fitted(self) -> Fit:
        if self._fit is None:
            raise NotFittedError("The suite is not fitted. Call `fit` on training features first.")
        return self._fit

    @property
    def detectors(self) -> dict[str, Detector]:
        """The fitted detectors, by name."""
        return self.fitted.detectors

    def update(
        self,
        features: Array | None = None,
        labels: Array | None = None,
        *,
        head: Any = None,
        **outputs: Array | None,
    ) -> None:
        """Add a batch of reference rows for the next `fit`. Memory does not grow with them."""
        self.update_rows(as_rows(self.task, features, labels, **outputs), self._as_head(head))

    @exact()
    def update_rows(self, rows: Rows, head: Head | None = None) -> None:
        self._reference = add_rows(self._reference, self.wanted, rows, head)

    @exact()
    def merge(self, other: "DetectorSuite") -> None:
        """Add the rows that another suite with the same detectors has had through `update`."""
        if other._reference is None:
            raise ValueError("`other` has no rows to merge. Merge after `update`, before `fit`.")
        if self._reference is None:
            self._reference = deepcopy(other._reference)
        else:
            self._reference.merge(other._reference)

    @exact()
    def fit(
        self,
        features: Array | None = None,
        labels: Array | None = None,
        *,
        head: Any = None,
        across_ranks: bool = False,
        **outputs: Array | None,
    ) -> Self:
        """Fit on these rows and any from `update`. It replaces an earlier fit and its calibration.

        Args:
            features: `[rows, width]`, as they enter the model's head.
            labels: Their classes, which may have gaps.
            head: The final `nn.Linear`, or its `(weight, bias)`.
            across_ranks: Fit on the rows of every `torch.distributed` rank. All must call this.
            outputs: `logits=`, `variances=` or `members=`.
        """
        reference = self._reference
        head = self._as_head(head) or (reference.head if reference else None)
        if any(given is not None for given in (features, *outputs.values())):
            rows = as_rows(self.task, features, labels, **outputs)
            choose(self.wanted, rows, head is not None)
            reference = add_rows(reference, self.wanted, rows, head)
        if across_ranks:
            like = reference.example.any_column if reference else head.weight if head else None
            reference = ranks.merged(
                reference, torch.device("cpu") if like is None else like.device
            )
        if reference is None:
            raise ValueError("There are no rows to fit on. Pass `features`, or `update` first.")
        with ranks.together() if across_ranks else nullcontext():
            self._fit = fit_detectors(reference, self.wanted, head or reference.head)
        self._reference, self.calibration, self.profile, self.provenance = None, {}, None, {}
        return self

    def calibrate(
        self, features: Array | None = None, labels: Array | None = None, **outputs: Array | None
    ) -> Self:
        """Set p-values from ID rows that neither the model nor the suite was fitted on.

        `labels` are only for detectors with `fit_temperature=True`.
        """
        rows = self._as_rows(features, labels, **outputs)
        return self.calibrate_scores(per_row(self.fitted.score(rows, checked=True)), rows)

    @exact()
    def calibrate_scores(self, scores: Mapping[str, Tensor], rows: Rows) -> Self:
        """Calibrate on scores already made. `rows` has their logits and labels, if tuning."""
        self._fit, scores = tune_temperatures(self.fitted, scores, rows)
        self.calibration = {
            name: sort(values.to(self.fitted.device)) for name, values in scores.items()
        }
        return self

    def score(self, features: Array | None = None, **outputs: Array | None) -> dict[str, Tensor]:
        """One score a row from each detector, and `combined`. Higher is more OOD.

        For segmentation each score is a map, and the other methods judge its mean.
        """
        first, *rest = (
            self.fitted.score(self._as_rows(**piece), checked=True)
            for piece in pieces({"features": features, **outputs})
        )
        if not rest:
            return first
        return {name: torch.cat([part[name] for part in (first, *rest)]) for name in first}

    def p_value(
        self, features: Array | None = None, detector: str = COMBINED, **outputs: Array | None
    ) -> Tensor:
        """The conformal p-value of each row. An ID row's is at most `a` with probability `a`."""
        return self.p_value_of(self._score_with(detector, features, outputs), detector)

    def p_value_of(self, scores: Tensor, detector: str = COMBINED) -> Tensor:
        """The p-values of scores already made, which saves scoring twice."""
        calibration = self._calibration_of(detector)
        return p_value_among(scores.to(calibration), calibration).to(scores.device)

    def is_ood(
        self,
        features: Array | None = None,
        alpha: float | None = None,
        detector: str = COMBINED,
        **outputs: Array | None,
    ) -> Tensor:
        """Which rows have a p-value of at most `alpha`, by default the suite's."""
        alpha = self.usable_alpha(alpha)
        return self.p_value(features, detector, **outputs) <= alpha

    def drift_p_value(
        self, features: Array | None = None, detector: str = COMBINED, **outputs: Array | None
    ) -> Tensor:
        """One p-value for the claim that this set is distributed as the calibration rows are."""
        scores = self._score_with(detector, features, outputs)
        return drift_p_value(scores, self._calibration_of(detector))

    def usable_alpha(self, alpha: float | None = None) -> float:
        """`alpha` or the suite's, unless it is too small for any row to be flagged."""
        alpha = self.alpha if alpha is None else alpha
        require_fraction(alpha, "alpha", closed=False)
        count = len(self._calibration_of(COMBINED))
        if alpha < 1 / (count + 1):
            raise ValueError(
                f"`alpha` is {alpha}, but with {count} calibration rows no p-value is below "
                f"{1 / (count + 1):.3g}. Calibrate on {1 / alpha:.0f} rows, or raise `alpha`."
            )
        return alpha

    def to(self, device: torch.device | str) -> Self:
        """A suite on `device`. Like `Tensor.to`, it leaves this one where it is."""
        suite = copy(self)
        suite._fit, suite.calibration = self.fitted.to(device), moved(self.calibration, device)
        return suite

    def save(self, path: storage.Path) -> None:
        """Write one safetensors file, atomically, to a local path or any that fsspec knows."""
        storage.write(path, self.state())

    @classmethod
    def load(cls, path: storage.Path, detectors: snapshot.OwnDetectors = ()) -> Self:
        """Read a saved suite onto the CPU. A file never runs or imports code.

        Args:
            path: What `save` or the callback wrote.
            detectors: The classes of any detectors of your own in it, or instances of them.
        """
        return cls.from_state(storage.read(path), detectors)

    def state(self) -> dict[str, Any]:
        return {
            "alpha": self.alpha,
            "task": self.task,
            "fit": snapshot.of_fit(self.fitted),
            "wanted": self.wanted and snapshot.of_detectors(self.wanted),
            "calibration": list(self.calibration.items()),
            "profile": self.profile and self.profile.state(),
            "provenance": self.provenance,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any], detectors: snapshot.OwnDetectors = ()) -> Self:
        suite = cls(alpha=state["alpha"], task=state["task"])
        suite._fit = snapshot.to_fit(state["fit"], suite.task, detectors)
        suite.wanted = state["wanted"] and snapshot.to_detectors(state["wanted"], detectors)
        suite.calibration = dict(state["calibration"])
        suite.profile = state["profile"] and CredibilityProfile.from_state(state["profile"])
        suite.provenance = state["provenance"]
        return suite

    def _as_head(self, head: Any) -> Head | None:
        return None if head is None else Head.of(head, self.task)

    def _as_rows(self, *data: Array | None, **outputs: Array | None) -> Rows:
        fit = self.fitted
        return fit.conform(as_rows(self.task, *data, **outputs))

    def _calibration_of(self, detector: str) -> Tensor:
        require_choice(detector, "detector", [*self.detectors, COMBINED])
        if not self.calibration:
            raise NotFittedError(
                "The suite is not calibrated. Call `calibrate` on held-out ID rows first, or give "
                "the callback validation or `calibration_data`."
            )
        return self.calibration[detector]

    def _score_with(self, detector: str, features: Array | None, outputs: dict[str, Any]) -> Tensor:
        self._calibration_of(detector)
        suite = copy(self)
        suite._fit = self.fitted.only(detector)
        return per_row(suite.score(features, **outputs))[detector]
