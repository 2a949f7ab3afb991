"""Models that predict numbers, perhaps with a variance."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from lightning_ood.checks import require
from lightning_ood.detectors import Detector, Entropy
from lightning_ood.functional.entropy import gaussian_entropy, split_variance
from lightning_ood.functional.typicality import gaussian_surprise
from lightning_ood.model.batches import FORWARD_HINT, last_key
from lightning_ood.model.layout import Layout, Reading
from lightning_ood.model.trace import Prediction, Trace, UnknownOutputError
from lightning_ood.rows import Rows
from lightning_ood.tasks.base import Task
from lightning_ood.tasks.generic import distances
from lightning_ood.tasks.targets import Clues, Targets

_VARIANCE_KEYS = {
    **dict.fromkeys(("variance", "var"), "variance"),
    **dict.fromkeys(("std", "sigma", "stddev", "scale"), "std"),
    **dict.fromkeys(("log_variance", "log_var", "logvar"), "log_variance"),
}


class Regression(Task):
    name = "regression"
    has_logits = False

    def matches(self, clues: Clues) -> bool:
        return clues.width == clues.outputs and clues.beyond_unit

    def locate(self, layout: Layout, prediction: Prediction, trace: Trace) -> None:
        makers = [call for call in trace.linear if call.holds(prediction.values, rescaled=True)]
        layout.output = prediction.path, "identity"
        layout.variance = _variance(trace, prediction.path)
        layout.set_heads(prediction.calls or makers[-1:], trace.calls)

    def read(self, reading: Reading) -> Rows:
        members = reading.members
        rows = Rows(self, features=reading.features, means=members.mean(0))
        if len(members) > 1:
            rows = rows.replace(members=members.transpose(0, 1))
        elif len(reading.heads) > 1:
            rows = rows.replace(members=torch.stack(reading.heads, 1))
        if reading.variance is None:
            return rows
        # An ensemble's variance is its members' mean variance plus the variance of their means.
        variances = reading.variance.reshape(members.shape).mean(0)
        return rows.replace(variances=variances + members.var(0, correction=0))

    def prediction(self, rows: Rows) -> Tensor | None:
        return rows.means[:, 0] if rows.means.shape[1] == 1 else None

    def loss(self, rows: Rows, targets: Targets) -> Tensor:
        return (rows.means - targets.values).square().mean(1).where(targets.judged, torch.nan)

    def measures(self, rows: Rows, targets: Targets | None) -> dict[str, Tensor]:
        if "variances" not in rows:
            return {}
        require(rows.variances[rows.finite].gt(0).all(), "A predicted variance is not positive.")
        found = {"entropy": gaussian_entropy(rows.variances).sum(1)}
        if targets is not None:
            squares = (rows.means - targets.values).square() / rows.variances
            found["typicality"] = gaussian_surprise(squares).sum(1)
        return found

    def summary(self, means: Mapping[str, float], targets_agree: bool) -> Mapping[str, float]:
        found = dict(means)
        if (surprise := found.pop("typicality", None)) is not None and targets_agree:
            found["typicality"] = abs(surprise)
        return found

    def default_detectors(self, available: Collection[str]) -> list[Detector]:
        if "features" not in available:
            return super().default_detectors(available)
        return [*distances(), Entropy(influence=0)]

    def disagreement(self, members: Tensor) -> Tensor:
        return split_variance(members).epistemic


def _variance(trace: Trace, mean_path: str) -> tuple[str, str] | None:
    """The path and form of a predicted variance in the model's output, if it has one."""
    shape = trace.outputs[mean_path].squeeze().shape
    alike = [p for p, t in trace.outputs.items() if p != mean_path and t.squeeze().shape == shape]
    for path in alike:
        if last_key(path) in _VARIANCE_KEYS:
            return path, _VARIANCE_KEYS[last_key(path)]
    if (mean_path, alike) != ("0", ["1"]):
        return None
    second = trace.outputs["1"]
    if (second <= 0).any() or any(call.holds(second) for call in trace.linear):
        raise UnknownOutputError(
            "The second output can be negative, so it is not a variance. Return (mean, variance), "
            f"or a dict with the keys 'mean' and 'log_var' or 'std'. {FORWARD_HINT}"
        )
    return "1", "variance"
