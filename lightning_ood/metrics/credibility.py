"""CREDS, as a Metric."""

from typing import Any

import torch
from torch import Tensor

from lightning_ood.checks import Array, NotFittedError, as_finite, require_choice, settle
from lightning_ood.credibility import CredibilityProfile, CredibilityResult, naming
from lightning_ood.functional.credibility import DIRECTIONS, KL
from lightning_ood.functional.numerics import exact
from lightning_ood.metrics.base import MergingMetric, State
from lightning_ood.metrics.kept_rows import joined, whole
from lightning_ood.statistics.marginals import Marginals
from lightning_ood.statistics.reference import BLOCK

_SIDES = ("reference", "test")


class Credibility(MergingMetric):
    """The CREDS of the test rows against the reference rows, from streamed per-class moments.

    Args:
        feature_importance: The features' non-negative weights; uniform by default.
        kl: The KL's direction. `"forward"` matches the paper's equations, `"reverse"` its tables.
        profile: A fitted profile to use instead of reference rows, with its weights and direction.
        reset_reference: Let `reset` forget the reference rows too.

    Examples:
        >>> metric = Credibility()
        >>> metric.update([[0.0], [2.0]], reference=True)
        >>> metric.update([[1.0], [3.0]])
        >>> round(metric.compute().item(), 4)
        0.6065
    """

    higher_is_better = True
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0

    def __init__(
        self,
        feature_importance: Any = None,
        kl: KL | None = None,
        profile: CredibilityProfile | None = None,
        reset_reference: bool = False,
        **kwargs: Any,
    ) -> None:
        kl = kl or (profile.kl if profile else "forward")
        require_choice(kl, "kl", DIRECTIONS)
        self._groups = profile.reference.groups if profile else []
        order = profile and (profile.feature_names, profile.class_names)
        # Each side has its moments, and the rows that wait to be folded into them.
        names = [f"{side}{part}" for side in _SIDES for part in ("", "_x", "_y")]
        super().__init__(names, ("credibility", self._groups, order, reset_reference), **kwargs)
        if isinstance(feature_importance, str):  # For "head", pass a profile that was fitted so.
            require_choice(feature_importance, "feature_importance", ["uniform"])
        elif feature_importance is not None and not hasattr(feature_importance, "items"):
            width = as_finite(feature_importance, "feature_importance").numel()
            naming.as_importance(feature_importance, None, width)
        self.feature_importance = feature_importance
        self.kl = kl
        self.profile = profile
        self.reset_reference = reset_reference
        self._feature_names: list[str] | None = None

    def update(self, x: Array, y: Array | None = None, reference: bool = False) -> None:
        """Add test rows, or with `reference=True` training rows, and their classes."""
        if reference and self.profile:
            raise ValueError(
                "The reference is the given `profile`, so `reference=True` is not used."
            )
        with self._updating() as batch:
            if self.profile:
                table, labels = self.profile.as_data(x, y)
            else:
                table = naming.as_table(x, self._feature_names)
                labels = naming.as_classes(y, table, {})
            side = "reference" if reference else "test"
            batch[f"{side}_x"], batch[f"{side}_y"] = [table.clone()], [labels.clone()]
        self._feature_names = self._feature_names or naming.columns_of(x)

    def result(self) -> CredibilityResult:
        """The whole result, with its curves and its worst features, over all ranks."""
        with self.sync_context(should_sync=self.sync_on_compute), exact():
            settle(self._verdicts)
            return self._result(self._state)

    def reset(self) -> None:
        kept = {name: list(part) for name, part in _reference_of(self._state).items()}
        super().reset()
        if not self.reset_reference:
            vars(self).update(kept)

    def _reduce_states(self, incoming_state: dict[str, Any]) -> None:
        # Unless `reset` clears it, the reference is already here, and each batch holds it again.
        again = {} if self.reset_reference else _reference_of(self._empty())
        super()._reduce_states(incoming_state | again)

    def _merge(self, first: State, second: State) -> State:
        tables = [
            t for part in (first, second) for s in _SIDES for t in part[f"{s}_x"][:1] + part[s][2:3]
        ]
        if len(widths := {table.shape[-1] for table in tables}) > 1:
            raise ValueError(f"`x` must always have the same number of features, found {widths}.")
        state: State = {}
        for side in _SIDES:
            x, y = (
                joined(first[f"{side}{part}"], second[f"{side}{part}"]) for part in ("_x", "_y")
            )
            state |= {side: first[side] or second[side], f"{side}_x": x, f"{side}_y": y}
            # Folding rows into the moments costs a copy, and a sync on a GPU, so wait for enough.
            classes = len(state[side][0]) if state[side] else 0
            due = x and sum(map(len, x)) >= (classes if x[0].is_cpu else BLOCK)
            if due or (first[side] and second[side]):
                marginals = self._marginals(state, side)
                if first[side] and second[side]:
                    marginals.merge(Marginals.of_tensors(second[side], self._groups))
                state |= {side: marginals.tensors(), f"{side}_x": [], f"{side}_y": []}
        return state

    def _marginals(self, state: State, side: str) -> Marginals:
        marginals = Marginals.of_tensors(state[side], self._groups)
        if state[f"{side}_x"]:
            marginals.add(whole(state[f"{side}_x"]), whole(state[f"{side}_y"]))
        return marginals

    def _result(self, state: State) -> CredibilityResult:
        test = self._marginals(state, "test")
        if self.profile:
            profile = self.profile.reweighted(self.feature_importance, self.kl)
            return profile.compare(test)
        reference = self._marginals(state, "reference")
        if not len(reference.classes):
            raise NotFittedError(
                "There is no reference. Call `update(x, y, reference=True)` first."
            )
        weights, names = self.feature_importance, self._feature_names
        return CredibilityProfile(reference, weights, self.kl, feature_names=names).compare(test)

    def _evaluate(self, state: State) -> Tensor:
        return self._result(state).score.overall

    def _evaluate_batch(self, batch: State, earlier: State) -> Tensor:
        """The batch's score. NaN for reference rows, or if no class has two rows in the batch."""
        if not (self._marginals(batch, "test").counts >= 2).any():
            return torch.tensor(torch.nan, dtype=torch.float64, device=self.device)
        return self._evaluate(batch | _reference_of(earlier))


def _reference_of(state: State) -> State:
    return {name: part for name, part in state.items() if name.startswith("reference")}
