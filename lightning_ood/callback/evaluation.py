"""The Trainer's evaluation loops, in `validate`, `test` and `predict` as in `fit`."""

from abc import ABC, abstractmethod
from contextlib import ExitStack
from functools import partial

from lightning.pytorch import Trainer
from matplotlib.figure import Figure

from lightning_ood import distributed
from lightning_ood.callback import loggers
from lightning_ood.callback.data import TrainerData
from lightning_ood.callback.runtime import TrainerRuntime, checkpoint_folders, fast_dev_run
from lightning_ood.callback.state import State
from lightning_ood.engine.core import Engine
from lightning_ood.engine.scoring import Fitted
from lightning_ood.fits import files
from lightning_ood.report import Report
from lightning_ood.setbacks import forgiving
from lightning_ood.suite import DetectorSuite
from lightning_ood.watching.loop import LearningLoop, Loop, ScoredLoop


class Stage(ABC):
    """The callback's work during one call of the Trainer, such as `fit` or `test`.

    Attributes:
        loop: Follows the running evaluation loop. It starts at the first batch, when EMA and
            similar callbacks have put their weights in place.
    """

    def __init__(self, trainer: Trainer, state: State) -> None:
        self.trainer, self.state = trainer, state
        self.engine = Engine(TrainerRuntime(trainer), state.options, state.cache.lessons)
        self.prefix = f"{state.name}_{'test' if trainer.state.fn == 'test' else 'val'}"
        self.loop: Loop | None = None
        self._until_loop_ends, self.until_teardown = ExitStack(), ExitStack()

    @property
    def data(self) -> TrainerData:
        return TrainerData(self.trainer, self.state)

    @property
    def folder(self) -> str:
        """Where the checkpoints go or, without any, the logs. Every rank must ask."""
        if self.state.dirpath:
            return self.state.dirpath
        distributed.meet()
        logs = self.trainer.log_dir or self.trainer.default_root_dir
        return next(iter(checkpoint_folders(self.trainer)), logs)

    def start_batch(self, batch: object, index: int | None) -> None:
        if self.loop is None:
            self._until_loop_ends.enter_context(self.engine.runtime.reassembling())
            # Lightning gives no index for a batch that holds the batches of several loaders.
            self.loop = self._start_loop(combined=index is None and len(self.data.evaluated()) > 1)
        self.loop.start_batch(batch, index or 0)

    def end_batch(self) -> None:
        if self.loop is not None:
            self.loop.end_batch()

    def end_loop(self, can_log: bool = True) -> None:
        loop = self.loop = self.loop or self._start_loop(combined=False)
        report = None if self.trainer.sanity_checking else loop.finish()
        self.close_loop()
        if self.trainer.sanity_checking:
            self.state.cache.suite = None
        if report is not None:
            self._publish(report)
            everyone = all(distributed.gathered(can_log))
            if can_log and not self.trainer.predicting:
                self._log(report, everyone)

    def close_loop(self) -> None:
        if self.loop is not None:
            self.loop.close()
        self.loop = None
        self._until_loop_ends.close()

    def finish(self) -> None:  # noqa: B027
        """Do any last work, in the `teardown` hook."""

    @abstractmethod
    def _start_loop(self, combined: bool) -> Loop: ...

    @abstractmethod
    def _find_fit(self) -> Fitted | None: ...

    @abstractmethod
    def _make_fit(self) -> Fitted: ...

    def _scored_loop(self, combined: bool, with_ood: bool = True, learns: bool = False) -> Loop:
        """Start a scored loop. With `learns`, a new fit waits for the first step to be watched."""
        runtime, trainer = self.engine.runtime, self.trainer
        if runtime.shards:
            self._require_equal_loops()
        # DDP broadcasts rank 0's buffers before this step, so there is nothing to restore.
        # If it does not, each rank's own buffers are restored when the loop ends.
        syncs = getattr(trainer.strategy.model, "broadcast_buffers", trainer.state.fn != "fit")
        if distributed.world_size() > 1 and not syncs:
            self._until_loop_ends.enter_context(runtime.keeping_buffers())
        runtime.share_buffers()
        with runtime.undisturbed():
            with distributed.together():
                sources, ood = self.data.evaluated(), self.data.ood() if with_ood else []
            found = self._find_fit()

        def start() -> Loop:
            with runtime.undisturbed():
                return ScoredLoop(self.engine, found or self._make_fit(), sources, ood, combined)

        return LearningLoop(self.engine, start, True) if learns and not found else start()

    def _require_equal_loops(self) -> None:
        """Raise if the ranks' batch counts differ, as Lightning's own steps would then hang."""
        name = {"test": "test", "predict": "predict"}.get(self.data.stage, "val")
        counts = distributed.gathered(getattr(self.trainer, f"num_{name}_batches"))
        if any(each != counts[0] for each in counts):
            raise ValueError(
                f"A sharded model needs as many batches on every rank, but they have {counts}. "
                "Use a `DistributedSampler` that pads, as the callback leaves the padding out. "
                "Lightning adds one, except in `predict`."
            )

    def _save(self, suite: DetectorSuite, checkpoint: str | None = None) -> str | None:
        """Save the suite as the current fit, or beside `checkpoint`. Rank 0 returns the path."""
        folder, trainer = self.folder, self.trainer
        others = [*checkpoint_folders(trainer), trainer.default_root_dir]
        others += [files.folder_of(str(trainer.ckpt_path))] if trainer.ckpt_path else []
        with distributed.together():
            if trainer.is_global_zero and not fast_dev_run(trainer):
                return files.save(suite, folder, self.state.name, checkpoint, others)
        return None

    def _tidy(self) -> None:
        folders = [self.folder, *checkpoint_folders(self.trainer)]
        if self.trainer.is_global_zero and not fast_dev_run(self.trainer):
            with forgiving("Removing superseded fits"):
                files.tidy(folders, self.state.name, self.state.cache.suite)

    def _publish(self, report: Report) -> None:
        self.state.report = report

    def _log(self, report: Report, everyone: bool) -> None:
        module = self.trainer.lightning_module
        for key, value in report.metrics.items():
            # All ranks have the same value, and reducing by max adds no rounding error.
            module.log(f"{self.prefix}/{key}", value, sync_dist=everyone, reduce_fx="max")

    def _show(self, report: Report, further: dict[str, Figure]) -> str | None:
        """Write the figures and the web page, if there is a logger, and return the page's path."""
        trainer, upload = self.trainer, self.state.upload_inputs
        if trainer.is_global_zero and trainer.loggers and not fast_dev_run(trainer):
            with forgiving("Drawing the OOD report"):
                return loggers.show(trainer, report, self.prefix, further, upload)
        return None


class Evaluation(Stage):
    """The stage for `validate`, `test` or `predict`."""

    _report: Report | None = None
    _page: str | None = None

    def finish(self) -> None:
        """Print the report. A rank without batches, whose loop Lightning skips, first joins in."""
        if self._report is None and any(distributed.gathered(False)):
            self.loop = self._scored_loop(combined=False)
            self.end_loop(can_log=False)
        loop = getattr(self.trainer, f"{self.data.stage}_loop")
        if getattr(loop, "verbose", False) and self._report and self._report.scores:
            page = f"\nThe figures and the most OOD rows: {self._page}" if self._page else ""
            self.trainer.print(f"{self._report}{page}")

    def _start_loop(self, combined: bool) -> Loop:
        distributed.gathered(True)  # A rank without batches waits for this in `finish`.
        given = self.state.cache.suite
        # A suite that was fitted on bare features has no layout, so watch a step first.
        if given is not None and not given.provenance and not combined:
            return LearningLoop(self.engine, partial(self._scored_loop, combined), True)
        return self._scored_loop(combined, learns=not combined)

    def _find_fit(self) -> Fitted | None:
        state, checkpoint = self.state, self.trainer.ckpt_path
        beside = [files.folder_of(str(checkpoint))] if checkpoint else []
        folders = [*beside, self.folder, *state.folders]
        return state.cache.find(self.engine, self.data, folders, state.name)

    def _make_fit(self) -> Fitted:
        fitted = self.state.cache.make(self.engine, self.data, trained=False)
        with forgiving("Saving the OOD fit"):  # A test may run from a read-only folder.
            self._save(fitted.suite)
        self._tidy()
        return fitted

    def _publish(self, report: Report) -> None:
        super()._publish(report)
        self._report = report

    def _log(self, report: Report, everyone: bool) -> None:
        super()._log(report, everyone)
        self._page = self._show(report, {})
