"""Checking our guesses about a model and its batches against what the user's own step does."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from lightning_ood.engine.core import Engine
from lightning_ood.model.batches import FORWARD_HINT
from lightning_ood.model.call import Call
from lightning_ood.model.flow import paths_of
from lightning_ood.model.hooks import copies_of
from lightning_ood.model.reader import Reader
from lightning_ood.model.step import StepWatch, Way
from lightning_ood.model.taps import Taps
from lightning_ood.rows import Rows
from lightning_ood.tasks.targets import LABELS_HINT, as_targets


class StepCheck:
    """Compares a watched step with our own pass. Use it once the step has run the model."""

    def __init__(self, engine: Engine, reader: Reader, step: StepWatch) -> None:
        self._engine, self._reader, self._step, self._batch = engine, reader, step, step.batch
        self._target_paths: frozenset[str] = frozenset()
        with suppress(ValueError, LookupError, TypeError, AttributeError):  # It may have none.
            self._target_paths = paths_of(self._targets, step.batch)

    def _targets(self, batch: Any) -> Any:
        return self._reader.find_targets(batch, self._engine.options.get_labels)

    def _calls_as_we_do(self) -> bool:
        """Whether the step makes our call, or gives only the first item to an entry module."""
        layout, usual = self._reader.layout, Call([{"at": "0"}])
        ways = [Way(name, usual) for name in layout.entries if layout.call in (None, usual)]
        ways += [Way(layout.called, layout.call)] if layout.call else []
        made = self._step.lesson().ways[:1]
        return any(made and made[0][:2] == way[:2] for way in ways)

    def gives_our_rows(self, recording: Taps) -> bool:
        """Whether the step's pass can stand in for ours. Raises if no fit could match it."""
        engine, reader, layout = self._engine, self._reader, self._reader.layout
        seen, passes = reader.rows(recording), reader.passes(recording)
        saw_labels = self._step.flow.origins(recording.kept) & self._target_paths
        is_ours = engine.options.forward is None
        if seen is not None and is_ours and not saw_labels and self._calls_as_we_do():
            return True
        if not passes:
            copies = [copy for name in layout.route for copy in copies_of(name, reader.modules)]
            if is_ours and (ran := sorted(set(copies) & self._step.ran, key=len)):
                raise ValueError(
                    f"The step runs {ran[0]!r}, whose weights are not those that the suite was "
                    "fitted on. To guard them, pass `reference_data=` for a new fit."
                )
            return False
        own, own_passes = self._own_pass()
        if seen is not None and not saw_labels and _agree(seen, own):
            return True
        ours = own_passes[-1]
        # The step may run the model several times, or once on several copies of the batch.
        theirs = [part for each in passes for part in each.split(len(ours))]
        alike = [part for part in theirs if part.shape == ours.shape]
        differs = alike and not saw_labels and not any(close(part, ours) for part in alike)
        # A model that is random even in eval mode never agrees with itself.
        if is_ours and differs and close(self._own_pass()[1][-1], ours):
            raise ValueError(
                "The step gives the model other inputs than the suite was fitted on. Does it "
                f"normalise or reshape the batch first? {FORWARD_HINT}"
            )
        return False

    def _own_pass(self) -> tuple[Rows, list[Tensor]]:
        with self._engine.runtime.undisturbed():
            forward = self._engine.forward_of(self._reader, self._batch)
            with self._reader.recording(self._batch) as recording:
                rows = self._reader.run(forward, self._batch, once=True)[1]
        return rows, self._reader.passes(recording)

    def has_our_targets(self, rows: Rows) -> bool:
        """Whether the step's loss, if it has one, compares the predictions and targets that we do.

        Raises if it takes its targets from another part of the batch than the fit did.
        """
        meetings = self._step.flow.meetings
        if not meetings or not self._target_paths or not self._reader.task.predicts:
            return True
        ours = [each for each in meetings if each.origins & self._target_paths]
        if not ours and self._engine.options.get_labels is None:
            raise ValueError(
                f"The step compares the model's output with item {min(meetings[0].origins)} of the "
                f"batch, and not with item {min(self._target_paths)}. {LABELS_HINT}."
            )
        targets = as_targets(self._targets(self._batch))
        if "means" in rows:
            pairs = ((each.prediction, rows.means, each.other, targets) for each in ours)
            return not ours or any(_among(a, b) and _among(c, d) for a, b, c, d in pairs)
        # Classes may be turned into one-hot rows or masks, but not into other classes.
        classes = [each.other for each in ours if each.other.dtype == torch.long]
        classes = [each.flatten().cpu() for each in classes if each.numel() == targets.numel()]
        given = targets.flatten().cpu()
        is_class = (given >= 0) & (given < self._reader.layout.outputs)
        return not classes or any(((x == given) | (x < 0))[is_class].all() for x in classes)


def _among(values: Tensor, others: Tensor) -> bool:
    """Whether each of `values` occurs in `others`, to half precision."""
    values, others = (
        each.detach().flatten().float().cpu().nan_to_num() for each in (values, others)
    )
    margin, others = 2**-7 * values.abs() + 1e-6, others.sort().values
    return bool(
        (
            torch.searchsorted(others, values - margin)
            < torch.searchsorted(others, values + margin)
        ).all()
    )


def close(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors have the same shape, and differ by at most 2% in norm."""
    if first.shape != second.shape:
        return False
    return not (first.float() - second.float()).norm() > 0.02 * second.float().norm()


def _agree(seen: Rows, own: Rows) -> bool:
    return all(close(seen.columns[name], column) for name, column in own.columns.items())
