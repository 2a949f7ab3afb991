"""Running the model over data."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from lightning_ood import distributed
from lightning_ood.engine.data import Source
from lightning_ood.engine.options import Options
from lightning_ood.engine.runtime import Runtime
from lightning_ood.engine.shares import interleaved, peek, seed_for, share_of
from lightning_ood.model.batches import (
    cloned,
    require_row_each,
    rows_in,
    usual_forward,
    usual_targets,
)
from lightning_ood.model.discovery import discover
from lightning_ood.model.hooks import submodules
from lightning_ood.model.layout import Layout
from lightning_ood.model.reader import Reader
from lightning_ood.model.weights import Fingerprint, fingerprint
from lightning_ood.rows import Rows
from lightning_ood.tasks.targets import as_targets

_CHECK_IN_SECONDS = 2.0


@dataclass
class Lessons:
    """What the user's own steps have shown, for the passes that come after them."""

    called: str = ""
    """The copy of the network that they run, if they do not run the model."""
    targets_agree: bool = True
    """They compare the same predictions and targets as we would."""


class Engine(NamedTuple):
    """A model, where it runs and how to read it. Use it inside `runtime.undisturbed()`.

    Every rank must call the methods that take a source, but for `first_batch`.
    """

    runtime: Runtime
    options: Options
    lessons: Lessons

    def forward(self, network: nn.Module, batch: Any) -> Any:
        """It gets a copy of the batch, as it may change its input in place or pop the labels."""
        with self.runtime.precision():
            if self.options.forward is None:
                return usual_forward(network, cloned(batch))
            return self.options.forward(self.runtime.model, cloned(batch))

    def forward_of(self, reader: Reader, batch: Any) -> Callable[[], Any]:
        return partial(self.forward, reader.network, batch)

    def reader(self, layout: Layout) -> Reader:
        return Reader(self.runtime.model, layout, self.options.hints.pool)

    def read(self, reader: Reader, batch: Any) -> Rows:
        rows = reader.run(self.forward_of(reader, batch), batch)[1]
        require_row_each(len(rows), batch)
        return rows

    def first_batch(self, source: Source) -> Any:
        with naming(source):
            batch = peek(source)
            return None if batch is None else self.runtime.transfer(cloned(batch), source.index)

    def probe(self, batch: Any, task: str | None = None) -> Reader:
        """Find the model's layout on one batch."""
        options, targets = self.options, None
        hints = replace(options.hints, task=options.hints.task or task)
        if (
            hints.task is None
            and (found := (options.get_labels or usual_targets)(batch)) is not None
        ):
            targets = _without(as_targets(found), {options.ignore_index, options.ood_label})
        model, called = self.runtime.model, self.lessons.called
        run = partial(self.forward, submodules(model).get(called, model) if called else model)
        layout = discover(model, run, batch, targets, hints, options.get_labels)
        layout.targets_agree = self.lessons.targets_agree
        return self.reader(layout)

    def probe_source(self, source: Source, task: str | None = None) -> Reader:
        """The same layout on every rank, even one without rows."""
        with distributed.together():
            batch = self.first_batch(source)
            with naming(source):
                layout = None if batch is None else self.probe(batch, task).layout
        layout = next(filter(None, distributed.gathered(layout)), None)
        if layout is None:
            raise ValueError(f"{source.name!r} has no rows. Pass data that has some.")
        return self.reader(layout)

    def weights(self) -> Fingerprint:
        """Those of all ranks."""
        weights = fingerprint(self.runtime.model)
        if any(theirs != weights for theirs in distributed.gathered(weights)):
            raise ValueError("The ranks hold different weights, so no one fit can serve them all.")
        return weights

    def run(
        self, source: Source, reader: Reader, consume: Callable[[Rows, Any, Tensor], None]
    ) -> None:
        """Give `consume` this rank's share of the rows, with their batch and their ids."""
        share, length = share_of(source, self.options.max_stream_rows)
        if (device := self.runtime.model_device).type != "cpu":  # For noise made there.
            torch.get_device_module(device).manual_seed(seed_for(source, distributed.rank()))
        stored = isinstance(source.loader, list | tuple)  # Its batches outlive this pass.
        hidden = not self.runtime.shows_progress

        def work() -> Iterator[None]:
            done = 0
            with naming(source):
                title = f"OOD: {source.name}"
                for batch, ids in tqdm(share, title, length, leave=False, disable=hidden):
                    expected = rows_in(batch)
                    batch = self.runtime.transfer(cloned(batch) if stored else batch, source.index)
                    rows = self.read(reader, batch)
                    if len(rows) != expected:
                        ids = interleaved(done, len(rows))
                    done += len(rows)
                    consume(rows, batch, ids)
                    yield

        _in_step(work())


@contextmanager
def naming(source: Source) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(
            f"lightning_ood was running the model on {source.name!r}. If it called the model or "
            "read the batch wrongly, pass `forward=` or `get_labels=`."
        )
        raise


def _without(targets: Tensor, labels: set[float | None]) -> Tensor:
    """Without the rows that hold only one of these labels, and so say nothing of the task."""
    rows = torch.atleast_1d(targets)
    for label in labels - {None}:
        rows = rows[rows.double().ne(label).unsqueeze(-1).flatten(1).any(1)]
    return rows


def _in_step(work: Iterator[None]) -> None:
    """Do the work, and meet the other ranks every few seconds so that any error ends them all."""
    finished = False
    while True:
        deadline = time.monotonic() + _CHECK_IN_SECONDS
        with distributed.together():
            finished = finished or not any(time.monotonic() > deadline for _ in work)
        if all(distributed.gathered(finished)):
            return
