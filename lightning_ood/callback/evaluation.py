"""One validation, test or prediction run."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from torch import Tensor

from lightning_ood.callback.findings import Findings
from lightning_ood.callback.keeper import Keeper, Ready
from lightning_ood.callback.loaders import real_rows, runs_in_order, samplers_of
from lightning_ood.callback.reporting import Report
from lightning_ood.callback.running import Runner
from lightning_ood.callback.sharding import interleaved
from lightning_ood.callback.sources import Source, Sources
from lightning_ood.callback.tally import Tally, tally_source
from lightning_ood.callback.watching import Watcher
from lightning_ood.statistics import ranks


class Evaluation:
    """It starts at the first batch, by when EMA and the like have put their weights in place.

    Args:
        combined: The Trainer's batches join several loaders, so they cannot be followed.
    """

    def __init__(self, runner: Runner, sources: Sources, keeper: Keeper, combined: bool) -> None:
        self.runner = runner
        self._held = ExitStack()
        self._failure: Exception | None = None
        self._watcher: Watcher | None = None
        # DDP is about to do the same for good. Otherwise each rank gets its own back at the end.
        syncs = getattr(runner.trainer.strategy.model, "broadcast_buffers", sources.stage != "fit")
        if ranks.world_size() > 1 and not syncs:
            self._held.enter_context(runner.keeping_buffers())
        runner.share_buffers()
        with runner.undisturbing():
            with ranks.together():
                self.sources = sources.evaluated()
            self.ready = keeper.obtain(runner, sources)
            self.combined = any(ranks.gathered(combined))
            ordered = ranks.gathered([runs_in_order(each.loader) for each in self.sources])
            followed = [all(votes) and not self.combined for votes in zip(*ordered, strict=True)]
            unfollowed = [each for each in self.sources if not followed[each.index]]
            self.findings = own_passes(runner, sources, self.ready, unfollowed)
        suite, reader, _ = self.ready
        self._tallies = {
            each.index: Tally(runner, reader, suite, labelling(each, sources))
            for each in self.sources
        }
        self._watchers = {each.index: Watcher(runner, reader) for each in self.sources}
        self._seen = {each.index: 0 for each in self.sources if followed[each.index]}

    def start_batch(self, batch: Any, index: int) -> None:
        if not self.combined and self._failure is None:
            self._index, self._watcher = index, self._watchers[index]
            self._watcher.start(batch)

    def batch_scores(self) -> dict[str, Tensor]:
        if self._watcher is None:
            raise ValueError(
                "`batch_scores` works inside a step, after its forward pass, on one loader's batch."
            )
        return self._tallies[self._index].score(self._watcher.rows())

    def end_batch(self) -> None:
        watcher, self._watcher = self._watcher, None
        if watcher is None:
            return
        try:
            if self._index in self._seen:
                rows, done = watcher.rows(), self._seen[self._index]
                real = real_rows(self.sources[self._index].loader)
                count = len(rows) if real is None else max(0, min(len(rows), real - done))
                self._tallies[self._index](rows, watcher.batch, interleaved(done, count))
                self._seen[self._index] += len(rows)
        except Exception as error:
            if ranks.world_size() == 1:
                raise
            self._failure = error  # The other ranks hear of it at the end of the loop.
        finally:
            watcher.stop()

    def finish(self) -> Report:
        with ranks.together():
            if self._failure is not None:
                raise self._failure
            for index, seen in self._seen.items():
                _require_countable(self.sources[index], seen)
        for index in self._seen:
            source = self.sources[index]
            may_repeat = real_rows(source.loader) is None
            self.findings[source.name] = self._tallies[index].finish(may_repeat)
        names = [source.name for source in self.sources]
        calibrated_on = self.ready.calibration and self.ready.calibration[0].loader
        return Report(self.ready, self.findings, names, calibrated_on is self.sources[0].loader)

    def close(self) -> None:
        if self._watcher is not None:
            self._watcher.stop()
        self._held.close()


def _require_countable(source: Source, seen: int) -> None:
    """Padding is found by counting rows, so each item must have given one."""
    if real_rows(source.loader) is not None and ranks.world_size() > 1:
        batches, sampler = samplers_of(source.loader)
        if seen > len(sampler) or (seen < len(sampler) and batches and seen % batches.batch_size):
            raise ValueError(
                f"{source.name!r} gave {seen} rows for {len(sampler)} items, so the sampler's "
                "padding cannot be found. Keep one row an item, or use one device."
            )


def labelling(source: Source, sources: Sources) -> str | None:
    """What a Trainer's loader's labels mean. See `Tally`."""
    return None if sources.stage == "predict" else "other" if source.index else "id"


def own_passes(
    runner: Runner, sources: Sources, ready: Ready, loaders: list[Source]
) -> dict[str, tuple[Findings, Findings]]:
    """Run the given loaders of the Trainer's, and `ood_data`."""
    suite, reader, calibration = ready
    with ranks.together():
        ood = [] if sources.stage == "predict" or runner.trainer.sanity_checking else sources.ood()
    findings = {}
    for source in loaders:
        if calibration and calibration[0].loader is source.loader and not suite.fitted.tuned:
            findings[source.name] = calibration[1]
        else:
            findings[source.name] = tally_source(
                runner, source, reader, suite, labelling(source, sources)
            )
    return findings | {each.name: tally_source(runner, each, reader, suite, None) for each in ood}


def evaluate_after_training(runner: Runner, sources: Sources, ready: Ready) -> Report:
    """On the validation loaders or, without any, on the calibration data."""
    calibration = ready.calibration[0] if ready.calibration else sources.calibration()
    loaders = sources.evaluated() or ([replace(calibration, name="id")] if calibration else [])
    findings = own_passes(runner, sources, ready, loaders) if loaders else {}
    calibrated_on_id = bool(loaders and calibration and calibration.loader is loaders[0].loader)
    return Report(ready, findings, [source.name for source in loaders], calibrated_on_id)
