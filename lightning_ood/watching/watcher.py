"""Taking rows from the user's own forward pass, where it is the same as ours."""

from contextlib import ExitStack
from typing import Any

from lightning_ood.engine.core import Engine
from lightning_ood.model.batches import cloned, require_row_each
from lightning_ood.model.reader import Reader
from lightning_ood.model.step import StepWatch
from lightning_ood.model.taps import Taps
from lightning_ood.rows import Rows
from lightning_ood.watching.step_check import StepCheck


class Watcher:
    """Follows the steps over one loader, and checks the first of them.

    A step that runs the model more than once, or not at all, or as compiled code, gives no usable
    recording. Then the rows come from a forward pass of our own.
    """

    def __init__(self, engine: Engine, reader: Reader, has_targets: bool = True) -> None:
        self._engine, self._reader, self._has_targets = engine, reader, has_targets
        self._trusted: bool | None = None
        self._check: StepCheck | None = None
        self._recording: Taps | None = None
        self._rows: Rows | None = None
        self._hooks = ExitStack()

    def start(self, batch: Any) -> None:
        self._rows = self._recording = self._check = None
        if self._trusted is None:
            self.follow(step := StepWatch(self._engine.runtime.model, batch))
            self._hooks.enter_context(step)
        else:
            self.batch = cloned(batch)  # The step may change it in place, or pop its labels.
        if self._trusted is not False:
            self._recording = self._hooks.enter_context(self._reader.recording(batch))

    def follow(self, step: StepWatch) -> None:
        """Check this step, which may be under way or over. It can be used instead of `start`."""
        self._rows, self.batch = None, step.batch
        self._check = StepCheck(self._engine, self._reader, step)

    def rows(self) -> Rows:
        """The current batch's rows. Call this once the step has run the model."""
        if self._rows is None:
            self.stop()
            if (recording := self._recording) is not None and self._check is not None:
                agrees = self._check.gives_our_rows(recording)
                self._trusted = agrees and not (
                    self._reader.layout.mc_dropout or self._reader.probes
                )
            seen = self._reader.rows(recording) if self._trusted and recording else None
            if seen is None:
                with self._engine.runtime.undisturbed():
                    seen = self._engine.read(self._reader, self.batch)
            require_row_each(len(seen), self.batch)
            self._rows = seen
        return self._rows

    def end(self) -> Rows:
        """Return the rows once the step has ended. For the first step, check its targets too."""
        rows = self.rows()
        if self._has_targets and self._check is not None and not self._check.has_our_targets(rows):
            self._engine.lessons.targets_agree = False
        return rows

    def check(self) -> None:
        """Run only the checks of `end`, for a loader that is scored in a separate pass."""
        if self._check is not None:
            self.end()

    def stop(self) -> None:
        self._hooks.close()
