"""Reading the rows from which a fit is tuned: known outliers, and some calibration rows."""

from collections.abc import Sized
from typing import Any, Self

import torch
from torch import Tensor

from lightning_ood import distributed
from lightning_ood.data.sources import Labels, Source
from lightning_ood.engine.blocks import Block, BlockConsumer
from lightning_ood.engine.core import Engine
from lightning_ood.engine.sweep import sweep
from lightning_ood.model.reader import Reader
from lightning_ood.rows import Rows
from lightning_ood.statistics import Statistic
from lightning_ood.statistics.sampling import keyed, split_smallest
from lightning_ood.statistics.seen import held_out
from lightning_ood.suite.fit import TUNED_ON, Fit
from lightning_ood.suite.tuning import LEAST_ROWS, MOST_ROWS, tune, untuned


class _Sample(Statistic):
    """A bounded sample of whole rows, the same on any number of ranks, and the count of all."""

    def __init__(self) -> None:
        self.kept: list[Rows] = []
        self.count = 0

    def update(self, rows: Rows) -> None:
        self._keep([keyed(rows)], len(rows))

    def merge(self, other: Self) -> None:
        self._keep(other.kept, other.count)

    def _keep(self, parts: list[Rows], count: int) -> None:
        if count:
            self.kept = [split_smallest(Rows.cat([*self.kept, *parts]), MOST_ROWS)[0]]
            self.count += count


class _SamplingPass(BlockConsumer):
    hashes = True

    def __init__(self, engine: Engine, reader: Reader, source: Source) -> None:
        super().__init__(engine.options, reader)
        self.sample, self.are_id = _Sample(), source.labels is Labels.ID

    def block_of(self, rows: Rows, batch: Any) -> Block:
        return super().block_of(rows, batch) if self.are_id else Block(rows)

    def _take(self, block: Block) -> None:
        # A dense task keeps only a few pixels of each map, so all image sizes fit one table.
        self.sample.update(self.task.reference_rows(block.rows, block.targets))


def _sample_of(engine: Engine, reader: Reader, source: Source) -> tuple[Rows, int]:
    consumer = _SamplingPass(engine, reader, source)
    sweep(engine, source, reader, consumer)
    with distributed.together():
        consumer.flush()
    sample = distributed.merged(consumer.sample, engine.runtime.device)
    if sample is None or not sample.count:
        raise ValueError(f"{source.name!r} has no rows to tune on. Pass data that has some.")
    return sample.kept[0], sample.count


def require_tunable(outliers: Source, calibration: Source | None) -> None:
    """Make the checks on `tuning_data` that need no pass, so they can run before training."""
    rows = getattr(outliers.loader, "dataset", None)
    if isinstance(rows, Sized) and len(rows) < LEAST_ROWS:
        raise ValueError(f"`tuning_data` needs {LEAST_ROWS} or more outliers, found {len(rows)}.")
    if calibration is None:
        raise ValueError("`tuning_data` needs held-out ID data too. Pass `calibration_data=`.")


def tuned_on(
    engine: Engine, reader: Reader, fit: Fit, calibration: Source, outliers: Source
) -> tuple[Fit, Tensor]:
    """The tuned fit, and the ids of the calibration rows it used up. Every rank must call this."""
    (known, _), (inside, count) = (_sample_of(engine, reader, s) for s in (outliers, calibration))
    with distributed.together():
        inside = inside[: count // 2]
        spent, fit = inside.ids.cpu(), untuned(fit)
        inside = inside[held_out(inside, fit.seen).to(inside.device)]
        # If ID rows often repeat, a copy of one that tuning used still counts as unseen.
        are_distinct = len(inside.hashes.unique()) > 0.9 * len(inside)
        hashes = torch.cat([known.hashes, inside.hashes] if are_distinct else [known.hashes])
        fit = tune(fit, *(fit.conform(rows) for rows in (inside, known)))
    return fit._replace(seen=fit.seen | {TUNED_ON: hashes.cpu()}), spent
