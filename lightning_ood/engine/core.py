"""The engine, which finds a model's layout and runs the model on a batch."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_ood import distributed
from lightning_ood.data.shares import peek
from lightning_ood.data.sources import Source
from lightning_ood.detectors import Detector
from lightning_ood.engine.lockstep import Lockstep, require_shardable, require_whole
from lightning_ood.engine.options import Options
from lightning_ood.engine.runtime import Runtime
from lightning_ood.model.batches import (
    cloned,
    require_row_each,
    usual_forward,
    usual_targets,
)
from lightning_ood.model.call import Call, labels_by, network_of
from lightning_ood.model.discovery import discover, label_paths
from lightning_ood.model.hooks import submodules
from lightning_ood.model.layout import Layout
from lightning_ood.model.probes import Probes, settle
from lightning_ood.model.reader import Reader
from lightning_ood.model.step import Lesson, Way
from lightning_ood.model.weights import Fingerprint, fingerprint
from lightning_ood.rows import Rows
from lightning_ood.statistics.base import moved
from lightning_ood.tasks.generic import Generic
from lightning_ood.tasks.targets import as_targets


@dataclass
class Lessons:
    """What watching the user's own steps has revealed, for the engine's later passes."""

    step: Lesson = field(default_factory=Lesson)
    targets_agree: bool = True
    """Whether the user's step compares the same predictions and targets as we would."""
    told: bool = False
    """Whether the user has been warned that the model's output is not understood."""


@dataclass(frozen=True)
class Engine:
    """A model with its runtime and options. Use it inside `in_step` and `runtime.undisturbed`.

    Every rank must call the methods that take a source, except `first_batch`.
    """

    runtime: Runtime
    options: Options
    lessons: Lessons = field(default_factory=Lessons)

    def forward(self, network: nn.Module, call: Call | None, batch: Any) -> Any:
        """Run the model on a copy of the batch, as it may change its input or pop the labels."""
        return self.run(network, call.run if call else usual_forward, cloned(batch))

    def run(self, network: nn.Module, how: Callable[[nn.Module, Any], Any], batch: Any) -> Any:
        """Run any forward pass of our own, as `how(network, batch)` or by the `forward=` option."""
        if (lockstep := distributed.lockstep.get()) is None:
            return self._run(network, how, batch)
        described = lockstep.shards.named(network), how, batch
        return lockstep.run(partial(self._run, network, how, batch), described)

    def _run(self, network: nn.Module, how: Callable[[nn.Module, Any], Any], batch: Any) -> Any:
        runtime = self.runtime
        if self.options.forward is not None:
            network, how = runtime.model, self.options.forward
        with runtime.precision():
            return runtime.call(network, how, batch)

    def in_step(self) -> AbstractContextManager[None]:
        """A context that keeps a sharded model's ranks in lockstep. Every rank must enter it."""
        runtime = self.runtime
        if (shards := runtime.shards) is None or distributed.lockstep.get():
            return nullcontext()
        require_shardable(shards, self.options.detectors or (), self.options.hints.mc_dropout)

        def repeat(described: Any) -> None:
            numbers, how, batch = described
            with runtime.undisturbed():
                output = self._run(shards.found(numbers), how, moved(batch, runtime.model_device))
                cloned(output)  # The collective that makes the output completes only on use.

        return Lockstep(shards, repeat).holding()

    def forward_of(self, reader: Reader, batch: Any) -> Callable[[], Any]:
        return partial(self.forward, reader.network, reader.layout.call, batch)

    def reader(self, layout: Layout, detectors: Iterable[Detector] | None = None) -> Reader:
        """A reader with the probes of a saved suite's `detectors`, or else of the options'."""
        hints = self.options.hints
        probing = hints.probing if detectors is None else detectors
        probes = Probes(layout, probing, hints.extra_scores, self.runtime.precision)
        return Reader(self.runtime.model, layout, hints.pool, probes=probes)

    def read(self, reader: Reader, batch: Any) -> Rows:
        rows = reader.run(self.forward_of(reader, batch), batch)[1]
        require_whole(rows)
        require_row_each(len(rows), batch)
        return rows

    def first_batch(self, source: Source) -> Any:
        with naming(source):
            batch = peek(source)
            return None if batch is None else self.runtime.transfer(cloned(batch), source.index)

    def probe(self, batch: Any, task: str | None = None) -> Reader:
        """Find the model's layout on one batch, by the first way of calling it that works."""
        lesson, failures = self.lessons.step, []
        if lesson.problem:
            raise ValueError(lesson.problem)
        for way in lesson.ways or [Way("", None)]:
            try:
                return self.reader(self._discover(way, batch, task))
            except Exception as error:  # A model that lacks its labels may raise any error.
                failures.append(error)
        raise failures[0]

    def _discover(self, way: Way, batch: Any, task: str | None) -> Layout:
        options, model, place = self.options, self.runtime.model, self.lessons.step.targets
        hints, targets = replace(options.hints, task=options.hints.task or task), None
        get_labels = labels_by(options.get_labels, place)
        if hints.task is None:
            try:
                if (found := (get_labels or usual_targets)(batch)) is not None:
                    targets = _without(as_targets(found), {options.ignore_index, options.ood_label})
            except ValueError:
                if options.get_labels is not None:
                    raise
                hints = replace(hints, task=Generic.name)
        if way.call is not None and place and options.get_labels is None:
            way.call.require_unlabelled(batch, place)
        network = network_of(submodules(model) | {"": model}, way.module, way.call)
        run = partial(self.forward, network, way.call)
        layout = discover(model, run, batch, targets, hints, get_labels, way.is_partial)
        if way.call is not None:
            layout.called, layout.call = way.module, way.call
        layout.targets, layout.targets_agree = place, self.lessons.targets_agree
        if layout.probes or layout.extra_scores:
            reader = self.reader(layout)
            settle(reader, partial(run, batch), batch, label_paths(reader.task, batch, get_labels))
        return layout

    def probe_source(self, source: Source, task: str | None = None) -> Reader:
        """Probe the source's first batch. All ranks get one layout, even a rank without rows."""
        self.agree_on_the_step()
        with distributed.together():
            batch = self.first_batch(source)
            with naming(source):
                layout = None if batch is None else self.probe(batch, task).layout
        layout = distributed.reduced(layout, lambda first, _: first)
        if layout is None:
            raise ValueError(f"{source.name!r} has no rows. Pass data that has some.")
        self.tell_of(layout)
        return self.reader(layout)

    def agree_on_the_step(self) -> None:
        """Give all ranks one lesson: the first that reports a problem, or else the first at all."""
        lessons = [each for each in distributed.gathered(self.lessons.step) if each != Lesson()]
        self.lessons.step = max(lessons, key=lambda each: bool(each.problem), default=Lesson())

    def tell_of(self, layout: Layout) -> None:
        """Warn once if the model's output goes unused, unless the user has set `task=`."""
        is_inner = any(
            way.module == layout.called and way.is_partial for way in self.lessons.step.ways
        )
        is_unknown = layout.task == Generic.name or is_inner
        if (
            is_unknown
            and distributed.is_first()
            and not (self.options.hints.task or self.lessons.told)
        ):
            self.lessons.told = True
            what = f"only {layout.called!r}" if is_inner else "the model"
            remedy = "`forward=`" if is_inner else "`task=` or `head=`"
            warnings.warn(
                f"lightning_ood does not know the model's output, so it scores each input from the "
                f"features and views of {what}, with no logit detectors or selective risk; "
                f"{remedy} can add them, and `task={layout.task!r}` silences this.",
                stacklevel=2,
            )

    def weights(self) -> Fingerprint:
        """The weights' fingerprint, after checking that every rank has the same one."""
        weights = fingerprint(self.runtime.model)
        if not distributed.on_all(distributed.from_rank(weights) == weights):
            raise ValueError("The ranks hold different weights, so no one fit can serve them all.")
        return weights


@contextmanager
def naming(source: Source) -> Iterator[None]:
    """Add a note with the source's name to any error in the block."""
    try:
        yield
    except Exception as error:
        error.add_note(
            f"lightning_ood was running the model on {source.name!r}. If it called the model or "
            "read the batch wrongly, pass `forward=` or `get_labels=`."
        )
        raise


def _without(targets: Tensor, labels: set[float | None]) -> Tensor:
    """The targets without rows that hold only one of `labels`, which say nothing of the task."""
    rows = torch.atleast_1d(targets)
    for label in labels - {None}:
        rows = rows[rows.double().ne(label).unsqueeze(-1).flatten(1).any(1)]
    return rows
