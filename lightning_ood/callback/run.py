"""One call of the Trainer: `fit`, `validate`, `test` or `predict`."""

import posixpath
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from lightning_ood.callback import display
from lightning_ood.callback.checkpoints import fit_best
from lightning_ood.callback.evaluation import Evaluation, evaluate_after_training
from lightning_ood.callback.fitting import probe, rehearse
from lightning_ood.callback.keeper import Keeper
from lightning_ood.callback.reporting import Report
from lightning_ood.callback.running import Runner
from lightning_ood.callback.schedule import is_due
from lightning_ood.callback.sources import Sources, TrainingData
from lightning_ood.callback.watching import Watcher
from lightning_ood.statistics import ranks


class Run:
    """Decides what each hook does at this point of the Trainer's work."""

    def __init__(
        self,
        trainer: Any,
        keeper: Keeper,
        trained_on: TrainingData,
        publish: Callable[[Report], None],
    ) -> None:
        self.trainer, self.keeper, self.settings = trainer, keeper, keeper.settings
        self.runner = Runner(trainer, self.settings)
        self.stage = trainer.state.fn.value
        self.training = self.stage == "fit"
        self.prefix = f"{self.settings.name}_{'test' if self.stage == 'test' else 'val'}"
        self.evaluation: Evaluation | None = None
        self._trained_on, self._publish = trained_on, publish
        self._report: Report | None = None
        self._started = False
        self._last_epoch = -1
        self.rehearsed = self._compared = False
        self._comparison: Watcher | None = None
        self.inherited: dict[str, bool] = {}

    @property
    def sources(self) -> Sources:
        return Sources(self.trainer, self.settings, self._trained_on)

    def check_training_batch(self, batch: Any) -> None:
        """Once, at the start, so that a mistake in the set-up does not wait for the end."""
        if self._is_lazy():
            return
        self.rehearsed = True
        self.keeper.remember(self.keeper.folder(self.trainer))
        with self.runner.undisturbing(), ranks.together():
            sources = self.sources
            reference = sources.reference()
            if self.settings.every_n_epochs and not sources.evaluated():
                raise ValueError(
                    "`every_n_epochs` needs a validation loader and `validation_step`."
                )
            # The live batch serves where it can, as drawing another could advance the data's state.
            if reference is not None and reference.loader is not self.trainer.train_dataloader:
                batch = self.runner.first_batch(reference)
            others = sources.ood()
            if self.settings.calibration_data is not None:
                others += filter(None, [sources.calibration()])
            if batch is not None:
                self.keeper.task = rehearse(self.runner, batch, others).layout.task

    def start_batch(self, batch: Any, index: int | None) -> None:
        if not self._started:
            self._start(self._is_combined(index))
        if self.evaluation is not None:
            self.evaluation.start_batch(batch, index or 0)
        elif not self._compared:
            self._start_comparison(batch, index)

    def end_batch(self) -> None:
        if self.evaluation is not None:
            self.evaluation.end_batch()
        elif self._comparison is not None:
            comparison, self._comparison = self._comparison, None
            comparison.rows()

    def end_epoch(self, in_loop: bool = True) -> None:
        if not self._started:
            self._start(combined=False)
        self._started = False
        if self.evaluation is None:
            return
        report = None if self.trainer.sanity_checking else self.evaluation.finish()
        self.close()
        if report is None:
            self.keeper.suite = None
            return
        self._report, self._last_epoch = report, self.trainer.current_epoch
        self._publish(report)
        everyone = all(ranks.gathered(in_loop))
        if in_loop and not self.trainer.predicting:
            for key, value in report.flat_metrics(self.prefix).items():
                # The value is the same on every rank, and a maximum leaves it exactly so.
                self.runner.module.log(key, value, sync_dist=everyone, reduce_fx="max")
            if not self.training:
                display.show(self.trainer, self.prefix, display.evaluation_figures(report))

    def finish_training(self) -> None:
        runner, sources = self.runner, self.sources
        self._trained_on.keep(self.trainer)
        if sources.reference() is None:
            return
        device = runner.module.device
        runner.trainer.strategy.model_to_device()
        try:
            with runner.undisturbing():
                runner.share_buffers()
                ready = self.keeper.obtain(runner, sources)
                self.keeper.save(runner, ready.suite)
                fit_best(runner, sources, self.keeper, ready.suite, self.inherited)
                report = evaluate_after_training(runner, sources, ready)
        except Exception as error:
            self._rescue(error)
            raise
        finally:
            runner.module.to(device)
        self._publish(report)
        self._log_after_training(report)

    def finish(self) -> None:
        """Lightning skips its whole loop on a rank without batches, which then joins the rest."""
        if self.training:
            return
        if self._report is None and any(ranks.gathered(False)):
            self._start(combined=False, announce=False)
            self.end_epoch(in_loop=False)
        verbose = self.stage != "predict" and getattr(self.trainer, f"{self.stage}_loop").verbose
        if verbose and self._report and self._report.scores:
            self.trainer.print(display.table(self._report))

    def close(self) -> None:
        if self.evaluation is not None:
            self.evaluation.close()
        if self._comparison is not None:
            self._comparison.stop()
        self.evaluation = self._comparison = None

    def _start(self, combined: bool, announce: bool = True) -> None:
        self._started = True
        if self.training:
            due = is_due(self.trainer, self.settings.every_n_epochs, self._last_epoch, self.prefix)
            if not due or self._is_lazy():
                return
        elif announce:
            ranks.gathered(True)
        self.evaluation = Evaluation(self.runner, self.sources, self.keeper, combined)

    def _start_comparison(self, batch: Any, index: int | None) -> None:
        """Once in training, check that `validation_step` feeds the model as our passes will."""
        if self._is_lazy():
            return
        self._compared = True
        if self._is_combined(index) or self.settings.calibration_data is not None:
            return
        try:
            with self.runner.undisturbing():
                self._comparison = Watcher(self.runner, probe(self.runner, batch, self.keeper.task))
        except ValueError:  # The first training batch will tell more, or raise this itself.
            self._compared = self.rehearsed
            return
        self._comparison.start(batch)

    def _is_combined(self, index: int | None) -> bool:
        """Whether one batch holds the batches of several loaders."""
        return index is None and len(self.sources.evaluated()) > 1

    def _is_lazy(self) -> bool:
        """A pass of ours would then draw the initial weights."""
        return any(map(is_lazy, self.runner.module.parameters()))

    def _rescue(self, error: Exception) -> None:
        if not self.trainer.checkpoint_callbacks and not self.trainer.fast_dev_run:
            path = posixpath.join(self.keeper.folder(self.trainer), "trained.ckpt")
            self.trainer.save_checkpoint(path)
            error.add_note(f"Training had finished, and its weights are saved in {path}.")

    def _log_after_training(self, report: Report) -> None:
        """The loops have ended, and with them `self.log`."""
        trainer, prefix = self.trainer, f"{self.settings.name}_train"
        metrics = report.flat_metrics(self.prefix)
        if report.suite.profile:
            metrics[f"{prefix}/vus"] = float(report.suite.profile.vus().overall)
        trainer.callback_metrics.update(
            {key: torch.tensor(value) for key, value in metrics.items()}
        )
        for logger in trainer.loggers:
            logger.log_metrics(metrics, trainer.global_step)
        display.show(trainer, self.prefix, display.evaluation_figures(report))
        display.show(trainer, prefix, display.training_figures(report))
