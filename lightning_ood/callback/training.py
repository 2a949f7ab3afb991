"""`trainer.fit`: a rehearsal at its start, refits on a schedule, and the fits at its end."""

from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor
from torch.nn.parameter import is_lazy

from lightning_ood import distributed
from lightning_ood.callback.closing import close_safely
from lightning_ood.callback.evaluation import Stage
from lightning_ood.callback.loggers import send_fit
from lightning_ood.callback.runtime import callbacks_of, fast_dev_run
from lightning_ood.callback.state import State
from lightning_ood.checks import is_a
from lightning_ood.data.sources import Source
from lightning_ood.engine.evaluation import report_on
from lightning_ood.engine.rehearsal import rehearse
from lightning_ood.engine.scoring import Fitted, score_source
from lightning_ood.fits import checkpoints, files
from lightning_ood.model.batches import has_forward
from lightning_ood.model.step import StepWatch
from lightning_ood.model.weights import are_among, holding, nudged
from lightning_ood.private import is_compiled
from lightning_ood.report import Report
from lightning_ood.rows import ID
from lightning_ood.setbacks import forgiving
from lightning_ood.suite import DetectorSuite
from lightning_ood.watching.learning import learn
from lightning_ood.watching.loop import CheckedLoop, LearningLoop, Loop


class Training(Stage):
    """The stage for `fit`."""

    def __init__(self, trainer: Trainer, state: State) -> None:
        super().__init__(trainer, state)
        state.cache.forget()
        self.rehearsed = self.closed = False
        self.saves: Counter[int] = Counter()
        """How many checkpoints were saved at each step."""
        self._step: StepWatch | None = None
        self._watching = self.until_teardown.enter_context(ExitStack())
        self._has_validated = False
        self._last_scored_epoch = -1
        self._inherited: list[str] = []

    def start(self) -> None:
        # Any paths known this early come from the resumed checkpoint, so an earlier run wrote them.
        self._inherited = self._kept_checkpoints()
        folder = self.folder
        with distributed.together():
            if self.trainer.is_global_zero and not fast_dev_run(self.trainer):
                files.require_writable(folder, self.state.name)

    def rehearse(self, batch: Any) -> None:
        """Try a fit on the first batch, so that a mistake in the set-up shows before training.

        Unless a sanity check has shown how the model is called, this batch's step is watched first.
        """
        if self._is_lazy():
            return
        model = self.engine.runtime.model
        # A watched step runs uncompiled, which could change its rounding and so the training.
        if all(distributed.gathered(self._has_validated)) or (
            is_compiled(model) and has_forward(model)
        ):
            self._rehearse(batch)
        else:
            self._watching.enter_context(self.engine.runtime.reassembling())
            self._step = self._watching.enter_context(StepWatch(model, batch))

    def end_step(self, before_backward: bool) -> None:
        """End the watch and rehearse, before backward or, if optimising manually, after it."""
        module = self.trainer.lightning_module
        if (step := self._step) is None or (before_backward and not module.automatic_optimization):
            return
        self._watching.close()
        if before_backward and self.engine.runtime.shards:  # FSDP is midway through the step.
            return
        self._step = None
        if not self._has_validated:
            learn(self.engine, step, last_word=not self.data.evaluated())
        self._rehearse(step.batch)

    def _rehearse(self, batch: Any) -> None:
        self.rehearsed = True
        self.state.remember(self.folder)
        self.engine.agree_on_the_step()
        with self.engine.runtime.undisturbed(), distributed.together():
            data = self.data
            reference, others = data.reference(), [*data.ood(), *filter(None, [data.tuning()])]
            if self.state.every_n_epochs and not data.evaluated():
                raise ValueError(
                    "`every_n_epochs` needs a validation loader and `validation_step`."
                )
            # Use the live batch if possible, as drawing another could advance the data's state.
            if reference is not None and reference.loader is not self.trainer.train_dataloader:
                batch = self.engine.first_batch(reference)
            if self.state.options.calibration_data is not None:
                others += filter(None, [data.calibration()])
        model = self.engine.runtime.model
        with (
            self.engine.runtime.undisturbed(),
            holding(model, nudged(model)),
            distributed.together(),
        ):
            if batch is not None:
                self.state.cache.task = rehearse(self.engine, batch, others).task.name

    def note_data(self) -> None:
        trainer = self.trainer
        self.state.trained_on[trainer] = trainer.train_dataloader, trainer.val_dataloaders

    def close(self) -> None:
        self.note_data()
        close_safely(self.trainer, self.engine.runtime, self.folder, self._fit_and_report)
        self.closed = True

    def _fit_and_report(self) -> None:
        if self.data.reference() is None:
            return
        trainer, runtime = self.trainer, self.engine.runtime
        with ExitStack() as afterwards:
            if not runtime.shards:  # Lightning leaves shards on their device.
                afterwards.callback(trainer.lightning_module.to, trainer.lightning_module.device)
                trainer.strategy.model_to_device()
            with runtime.undisturbed():
                runtime.share_buffers()
                fitted = self._obtain_fit()
                if path := self._save(fitted.suite):
                    rank_zero_info(f"The OOD fit is saved as {path}")
                self._fit_kept_checkpoints(fitted.suite)
                self._tidy()
                with forgiving("The OOD report"):
                    self._publish(report := self._evaluate(fitted))
                    self._log_after_training(report)

    def _obtain_fit(self) -> Fitted:
        return self._find_fit() or self._make_fit()

    def _find_fit(self) -> Fitted | None:
        return self.state.cache.find(self.engine, self.data)

    def _make_fit(self) -> Fitted:
        return self.state.cache.make(self.engine, self.data, trained=True)

    def _start_loop(self, combined: bool) -> Loop:
        if self._is_lazy():
            return Loop()
        is_due, cache = self._is_due(), self.state.cache
        if self._has_validated or combined:
            return self._scored_loop(combined) if is_due else Loop()
        earlier = cache.lessons.step

        def start() -> Loop:
            """Prefer validation's lesson, as a training step may augment or use other weights."""
            self._has_validated = True
            if cache.lessons.step != earlier:
                cache.task = None
            return self._scored_loop(combined) if is_due else CheckedLoop(self.engine, cache.task)

        return LearningLoop(self.engine, start, is_due)

    def _scored_loop(self, combined: bool, with_ood: bool = True, learns: bool = False) -> Loop:
        """Drop `ood_data` if it fails, so training goes on, unless a callback monitors our keys."""
        monitors = (str(getattr(each, "monitor", "")) for each in callbacks_of(self.trainer))
        awaited = any(each.startswith(self.prefix) for each in monitors)
        if self.state.ood_data and not awaited and not self.trainer.sanity_checking:
            with forgiving("`ood_data`"):
                return super()._scored_loop(combined)
            with_ood = False
        return super()._scored_loop(combined, with_ood, learns)

    def _publish(self, report: Report) -> None:
        super()._publish(report)
        self._last_scored_epoch = self.trainer.current_epoch

    def _is_lazy(self) -> bool:
        """Whether any parameter is uninitialised, so that our pass would draw its values."""
        return any(map(is_lazy, self.trainer.lightning_module.parameters()))

    def _is_due(self) -> bool:
        """Whether to score: every n-th epoch, after missing such an epoch, or for a monitor."""
        if (period := self.state.every_n_epochs) is None:
            return False
        done = self.trainer.current_epoch + 1
        return (
            self.trainer.sanity_checking
            or done % period == 0
            or done // period > (self._last_scored_epoch + 1) // period
            or any(map(self._awaits, callbacks_of(self.trainer)))
        )

    def _awaits(self, callback: Callback) -> bool:
        """Whether `callback` needs our metric now: it would fail, or act on a stale value."""
        monitor = getattr(callback, "monitor", None)
        if not isinstance(monitor, str) or not monitor.startswith(self.prefix):
            return False
        period = getattr(callback, "every_n_epochs", 1)
        if not period or (self.trainer.current_epoch + 1) % period:
            return False
        old = self.trainer.callback_metrics.get(monitor)
        would_save = getattr(callback, "check_monitor_top_k", None)
        return old is None or bool(would_save and would_save(self.trainer, old))

    def _kept_checkpoints(self) -> list[str]:
        """The paths of each checkpoint callback's best and last file."""
        paths = (
            getattr(callback, f"{which}_model_path", None)
            for which in ("best", "last")
            for callback in self.trainer.checkpoint_callbacks
        )
        return list(dict.fromkeys(str(path) for path in paths if path))

    def _fit_kept_checkpoints(self, final: DetectorSuite) -> None:
        """Save a fit beside each best and last checkpoint, while the training data is at hand."""
        unknown = self.saves[self.trainer.global_step] - 1  # One of the saves is our spare copy.
        try:
            for path in distributed.from_rank(self._kept_checkpoints()):
                saved, are_final = None, None
                if self.trainer.is_global_zero:  # Only rank 0 is sure to see the file.
                    with forgiving(f"The OOD fit for {path}"):
                        saved, made = self._saved_weights(path), final.provenance
                        are_final = made is not None and are_among(made["weights"], saved)
                if are_final := distributed.from_rank(are_final):
                    unknown -= 1
                    self._save_beside(path, final)
                elif are_final is not None:
                    with holding(self.engine.runtime.model, checkpoints.FromFirstRank(saved)):
                        self._save_beside(path, self._obtain_fit().suite)
        finally:
            self.state.cache.suite = final
        # The user has saved the final weights by hand, to a place that we do not know.
        folder = self.folder
        if unknown > 0 and self.trainer.is_global_zero:
            files.pin(folder, self.state.name, self.engine.runtime.model)

    def _save_beside(self, checkpoint: str, suite: DetectorSuite) -> None:
        self._save(suite, checkpoint)
        if self.trainer.is_global_zero:
            send_fit(self.trainer, suite, self.state.name, checkpoint)

    def _saved_weights(self, path: str) -> Mapping[str, Tensor]:
        strategy, is_own = self.trainer.strategy, path not in self._inherited
        if self.engine.runtime.shards or is_a(strategy, "DeepSpeedStrategy"):
            return checkpoints.weights_at(path, is_own=is_own)
        return checkpoints.weights_through(strategy.checkpoint_io, path, is_own)

    def _evaluate(self, fitted: Fitted) -> Report:
        """Report on the validation loaders (or else the calibration data) and the OOD sets."""
        data, ood = self.data, list[Source]()
        calibration = fitted.calibration[0] if fitted.calibration else data.calibration()
        loaders = data.evaluated() or ([replace(calibration, name=ID)] if calibration else [])
        results = {each.name: score_source(self.engine, fitted, each) for each in loaders}
        with forgiving("`ood_data`"), distributed.together():
            ood = data.ood() if loaders else []
        for source in ood:
            with forgiving(f"The dataset {source.name!r}"):
                results[source.name] = score_source(self.engine, fitted, source)
        return report_on(self.engine, fitted, results, loaders)

    def _log_after_training(self, report: Report) -> None:
        """Log straight to the loggers, since `self.log` does not work once the loops have ended."""
        trainer, prefix = self.trainer, f"{self.state.name}_train"
        metrics = {f"{self.prefix}/{key}": value for key, value in report.metrics.items()}
        if report.suite.profile:
            metrics[f"{prefix}/vus"] = float(report.suite.profile.vus().overall)
        trainer.callback_metrics.update({key: torch.tensor(each) for key, each in metrics.items()})
        for logger in trainer.loggers:
            with forgiving(f"Logging to {type(logger).__name__}"):
                logger.log_metrics(metrics, trainer.global_step)
        further = {}
        if report.suite.profile and report.has_importance and trainer.loggers:
            further[f"{prefix}/creds_heatmap"] = report.suite.profile.plot_heatmap()
        self._show(report, further)
