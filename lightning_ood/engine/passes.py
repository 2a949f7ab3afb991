"""Running the model on a batch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_ood import distributed
from lightning_ood.engine.data import Source
from lightning_ood.engine.options import Options
from lightning_ood.engine.runtime import Runtime
from lightning_ood.engine.shares import peek
from lightning_ood.model.batches import (
    cloned,
    require_row_each,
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
