"""Following an evaluation loop that someone else drives."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torch import Tensor

from lightning_ood import distributed
from lightning_ood.engine.data import Labels, Source
from lightning_ood.engine.loaders import real_rows, runs_in_order, samplers_of
from lightning_ood.engine.passes import Engine
from lightning_ood.engine.report import Report
from lightning_ood.engine.scoring import Fitted, ScoringPass, score_source
from lightning_ood.engine.shares import interleaved
from lightning_ood.engine.step_check import RunsACopyError
from lightning_ood.engine.watch import Watcher


class Loop:
    """One that is left alone."""

    is_scoring = False

    def start_batch(self, batch: Any, index: int) -> None:
        pass

    def batch_scores(self) -> dict[str, Tensor]:
        raise NotImplementedError

    def end_batch(self) -> None:
        pass

    def close(self) -> None:
        """Remove any hook."""

    def finish(self) -> Report | None:
        return None


class CheckedLoop(Loop):
    """Checks, on the first batch, that the loop's step feeds the model as our passes will.

    Args:
        last_try: If the layout cannot be found on this batch, no later one will tell more.
    """

    def __init__(self, engine: Engine, task: str | None, last_try: bool) -> None:
        self._engine, self._task, self._last_try = engine, task, last_try
        self._started = self.done = False
        self._watcher: Watcher | None = None

    def start_batch(self, batch: Any, index: int) -> None:
        if self._started:
            return
        self._started, self.done = True, self._last_try
        with suppress(ValueError), self._engine.runtime.undisturbed():
            self._watcher = Watcher(self._engine, self._engine.probe(batch, self._task))
        if self._watcher is not None:
            self.done = True
            self._watcher.start(batch)

    def end_batch(self) -> None:
        try:
            if self._watcher is not None:
                self._watcher.end()
        except RunsACopyError as found:  # No fit has been made yet, so it can follow that copy.
            self._engine.lessons.called, self.done = found.name, False
        self.close()

    def close(self) -> None:
        if self._watcher is not None:
            self._watcher.stop()
        self._watcher = None


class ScoredLoop(Loop):
    """Scores the rows of the loop's own forward passes, where it can tell which rows they are.

    Other loaders, and `ood`, get passes of our own before the loop starts.

    Args:
        combined: The loop's batches join several loaders, so they cannot be followed.
    """

    is_scoring = True

    def __init__(
        self,
        engine: Engine,
        fitted: Fitted,
        sources: list[Source],
        ood: list[Source],
        combined: bool,
    ) -> None:
        self._engine, self._fitted, self._sources = engine, fitted, sources
        self._combined = any(distributed.gathered(combined))
        ordered = distributed.gathered([runs_in_order(each.loader) for each in sources])
        followed = [all(votes) and not self._combined for votes in zip(*ordered, strict=True)]
        others = [each for each in sources if not followed[each.index]] + ood
        self._results = {each.name: score_source(engine, fitted, each) for each in others}
        self._passes = [ScoringPass(engine, fitted, each) for each in sources]
        self._watchers = [Watcher(engine, fitted.reader, s.labels is Labels.ID) for s in sources]
        self._seen = {each.index: 0 for each in sources if followed[each.index]}
        self._current: int | None = None
        self._failure: Exception | None = None

    def start_batch(self, batch: Any, index: int) -> None:
        if not self._combined and self._failure is None:
            self._current = index
            with self._deferring_errors():
                self._watchers[index].start(batch)

    def batch_scores(self) -> dict[str, Tensor]:
        if self._current is None:
            raise ValueError(
                "`batch_scores` works inside a step, after its forward pass, on one loader's batch."
            )
        return self._passes[self._current].score(self._watchers[self._current].rows())

    def end_batch(self) -> None:
        with self._deferring_errors():
            if (index := self._current) is not None and index not in self._seen:
                self._watchers[index].check()
            elif index is not None:
                watcher, done = self._watchers[index], self._seen[index]
                rows, real = watcher.end(), real_rows(self._sources[index].loader)
                count = len(rows) if real is None else max(0, min(len(rows), real - done))
                self._passes[index](rows, watcher.batch, interleaved(done, count))
                self._seen[index] += len(rows)
        self.close()

    @contextmanager
    def _deferring_errors(self) -> Iterator[None]:
        """Until the end of the loop, where the other ranks can hear of them."""
        try:
            yield
        except Exception as error:
            self.close()
            if distributed.world_size() == 1:
                raise
            self._failure = error

    def close(self) -> None:
        if self._current is not None:
            self._watchers[self._current].stop()
        self._current = None

    def finish(self) -> Report:
        with distributed.together():
            if self._failure is not None:
                raise self._failure
            for index, seen in self._seen.items():
                _require_countable(self._sources[index], seen)
        for index in self._seen:
            source = self._sources[index]
            may_repeat = real_rows(source.loader) is None
            self._results[source.name] = self._passes[index].finish(may_repeat)
        return Report(self._engine, self._fitted, self._results, self._sources)


def _require_countable(source: Source, seen: int) -> None:
    """Padding is found by counting rows, so each item must have given one."""
    if real_rows(source.loader) is not None and distributed.world_size() > 1:
        batches, sampler = samplers_of(source.loader)
        if seen > len(sampler) or (seen < len(sampler) and batches and seen % batches.batch_size):
            raise ValueError(
                f"{source.name!r} gave {seen} rows for {len(sampler)} items, so the sampler's "
                "padding cannot be found. Keep one row an item, or use one device."
            )
