"""Checking our guesses about a model and its batches against what the user's own step does."""

from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor

from lightning_ood.engine.passes import Engine
from lightning_ood.model.batches import FORWARD_HINT, takes_input
from lightning_ood.model.flow import PREDICTION, Flow, paths_of
from lightning_ood.model.hooks import Recording, copies_of, uncompiled
from lightning_ood.model.reader import Reader
from lightning_ood.model.taps import Taps
from lightning_ood.rows import Rows
from lightning_ood.tasks.targets import LABELS_HINT, as_targets


class RunsACopyError(ValueError):
    """The step runs a copy of the network, such as its moving average, and not the network."""

    def __init__(self, name: str) -> None:
        super().__init__(
            f"The step runs {name!r}, whose weights are not those that `module(x)` runs. To guard "
            f"them, pass `forward=lambda module, batch: module.{name}(batch[0])`."
        )
        self.name = name


class StepCheck:
    """Watches one step closely. Ask its questions once the step has run the model."""

    def __init__(self, engine: Engine, reader: Reader, batch: Any) -> None:
        self._engine, self._reader, self._flow = engine, reader, Flow(batch)
        self._target_paths: frozenset[str] = frozenset()
        with suppress(ValueError, LookupError, TypeError, AttributeError):  # It may have none.
            self._target_paths = paths_of(self._targets, batch)
        layout, modules = reader.layout, reader.modules
        wrapped = engine.runtime.steps_call_the_model
        entries = [name for name in layout.entries if name or not wrapped]
        self._entries = Recording({n: (modules[n], self._is_as_ours) for n in entries}, entries)
        copies = [copy for name in layout.route for copy in copies_of(name, modules)]
        self._copies = Recording({name: (modules[name], lambda *_: True) for name in copies})
        makers = [layout.source] if layout.output and layout.source is not None else layout.calls
        self._predictions = Recording({name: (modules[name], self._mark) for name in makers})

    def watch(self, batch: Any, stack: ExitStack) -> None:
        """Until `stack` closes. `batch` is a copy that the step cannot change."""
        self._batch = batch
        for part in (uncompiled, self._entries, self._copies, self._predictions, self._flow):
            stack.enter_context(part)

    def _targets(self, batch: Any) -> Any:
        return self._reader.task.find_targets(batch, self._engine.options.get_labels)

    def _is_as_ours(self, args: tuple, kwargs: dict[str, Any], _: None) -> bool:
        only_tensors = all(isinstance(each, Tensor) for each in (*args, *kwargs.values()))
        return only_tensors and takes_input(self._batch, args, kwargs)

    def _mark(self, _: tuple, __: dict[str, Any], output: Any) -> None:
        self._flow.mark(output, frozenset([PREDICTION]))

    def gives_our_rows(self, recording: Taps) -> bool:
        """Whether the step's pass can stand in for ours. Raises if no fit could match it."""
        engine, reader = self._engine, self._reader
        seen, passes = reader.rows(recording), reader.passes(recording)
        entries = list(self._entries.kept.values())
        saw_labels = self._flow.origins(recording.kept) & self._target_paths
        if seen is not None and entries and entries[0] == [True] and not saw_labels:
            return True
        is_guessed = engine.options.forward is None
        if not passes:
            if is_guessed and not reader.layout.called and self._copies.kept:
                raise RunsACopyError(min(self._copies.kept, key=len))
            return False
        own, own_passes = self._own_pass()
        if seen is not None and _agree(seen, own):
            return True
        ours = own_passes[-1]
        # The step may run the model several times, or once on several copies of the batch.
        theirs = [part for each in passes for part in each.split(len(ours))]
        alike = [part for part in theirs if part.shape == ours.shape]
        differs = alike and not any(_close(part, ours) for part in alike)
        # A model that is random even in eval mode never agrees with itself.
        if is_guessed and differs and _close(self._own_pass()[1][-1], ours):
            raise ValueError(
                "The step gives the model other inputs than `module(x)` does, so a fit would not "
                f"match it. Does it normalise or reshape the batch first? {FORWARD_HINT}"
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

        Raises if it takes its targets from another part of the batch than the one we guessed.
        """
        meetings = self._flow.meetings
        if not meetings or not self._target_paths:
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
        return not classes or any((each == given)[is_class].all() for each in classes)


def _among(values: Tensor, others: Tensor) -> bool:
    """Whether each value is one of the others, to half precision."""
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


def _close(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and not (first - second).norm() > 0.02 * second.norm()


def _agree(seen: Rows, own: Rows) -> bool:
    return all(_close(seen.columns[name], column) for name, column in own.columns.items())
