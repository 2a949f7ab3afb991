"""Following an evaluation loop that someone else drives."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from lightning_ood import distributed
from lightning_ood.data.loaders import real_rows, runs_in_order, samplers_of
from lightning_ood.data.shares import interleaved
from lightning_ood.data.sources import Labels, Source
from lightning_ood.engine.core import Engine
from lightning_ood.engine.evaluation import report_on
from lightning_ood.engine.lockstep import require_whole
from lightning_ood.engine.scoring import Fitted, ScoringPass, score_source
from lightning_ood.model.step import StepWatch
from lightning_ood.report import Report
from lightning_ood.watching.learning import learn
from lightning_ood.watching.watcher import Watcher


class Loop:
    """The interface for following an evaluation loop. This base class does nothing."""

    is_scoring = False

    def start_batch(self, batch: Any, index: int) -> None:
        pass

    def catch_up(self, step: StepWatch, index: int) -> None:
        """Called instead of `start_batch` for a step that began before this loop was created."""

    def batch_scores(self) -> dict[str, Tensor]:
        raise NotImplementedError

    def end_batch(self) -> None:
        pass

    def close(self) -> None:
        """Remove any hook."""

    def finish(self) -> Report | None:
        return None


class LearningLoop(Loop):
    """Learns from the first step how to call the model, and only then starts the loop proper."""

    def __init__(self, engine: Engine, start: Callable[[], Loop], is_scoring: bool) -> None:
        self._engine, self._start, self.is_scoring = engine, start, is_scoring
        self._loop: Loop | None = None
        self._step: tuple[StepWatch, int] | None = None

    def _started(self) -> Loop:
        if self._loop is None:
            step, self._step = self._step, None
            if step is not None:
                step[0].__exit__()
                learn(self._engine, step[0])
            self._loop = self._start()
            if step is not None:
                self._loop.catch_up(*step)
        return self._loop

    def start_batch(self, batch: Any, index: int) -> None:
        if self._loop is None:
            self._step = StepWatch(self._engine.runtime.model, batch).__enter__(), index
        else:
            self._loop.start_batch(batch, index)

    def batch_scores(self) -> dict[str, Tensor]:
        return self._started().batch_scores()

    def end_batch(self) -> None:
        self._started().end_batch()

    def close(self) -> None:
        if self._step is not None:
            self._step[0].__exit__()
        if self._loop is not None:
            self._loop.close()

    def finish(self) -> Report | None:
        return self._started().finish()


class CheckedLoop(Loop):
    """Checks that the watched first step uses the same targets as we do, and scores nothing."""

    def __init__(self, engine: Engine, task: str | None) -> None:
        self._engine, self._task = engine, task

    def catch_up(self, step: StepWatch, index: int) -> None:
        if problem := self._engine.lessons.step.problem:
            raise ValueError(problem)
        reader = None
        with suppress(ValueError), self._engine.runtime.undisturbed():  # The rehearsal reports it.
            reader = self._engine.probe(step.batch, self._task)
        if reader is not None:
            (watcher := Watcher(self._engine, reader)).follow(step)
            watcher.end()


class ScoredLoop(Loop):
    """Scores the rows of the loop's own forward passes, where it can tell which rows they are.

    Loaders that cannot be followed, and the `ood` sources, get separate passes before it starts.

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

    def catch_up(self, step: StepWatch, index: int) -> None:
        self._current = index
        with self._deferring_errors():
            self._watchers[index].follow(step)

    def batch_scores(self) -> dict[str, Tensor]:
        if self._current is None:
            raise ValueError(
                "`batch_scores` works inside a step, after its forward pass, on one loader's batch."
            )
        scores = self._passes[self._current].score(rows := self._watchers[self._current].rows())
        if "real" not in rows:
            return scores
        return {n: x.where(rows.real, torch.nan) if x.ndim > 1 else x for n, x in scores.items()}

    def end_batch(self) -> None:
        with self._deferring_errors():
            if (index := self._current) is not None and index not in self._seen:
                self._watchers[index].check()
            elif index is not None:
                watcher, done = self._watchers[index], self._seen[index]
                rows, real = watcher.end(), real_rows(self._sources[index].loader)
                require_whole(rows)
                count = len(rows) if real is None else max(0, min(len(rows), real - done))
                self._passes[index](rows, watcher.batch, interleaved(done, count))
                self._seen[index] += len(rows)
        self.close()

    @contextmanager
    def _deferring_errors(self) -> Iterator[None]:
        """Hold back an error until the loop ends, when it can be raised on all ranks together."""
        try:
            yield
        except Exception as error:
            self.close()
            if distributed.world_size() == 1 or distributed.lockstep.get():  # No rank will hang.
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
        return report_on(self._engine, self._fitted, self._results, self._sources)


def _require_countable(source: Source, seen: int) -> None:
    """Refuse a loader whose items did not give one row each: padding is found by counting."""
    if real_rows(source.loader) is not None and distributed.world_size() > 1:
        batches, sampler = samplers_of(source.loader)
        if seen > len(sampler) or (seen < len(sampler) and batches and seen % batches.batch_size):
            raise ValueError(
                f"{source.name!r} gave {seen} rows for {len(sampler)} items, so the sampler's "
                "padding cannot be found. Keep one row an item, or use one device."
            )
