"""`trainer.fit`: a rehearsal at its start, refits on a schedule, and the fits at its end."""

import posixpath
import warnings
from dataclasses import replace
from pickle import UnpicklingError
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor
from torch.nn.parameter import is_lazy

from lightning_ood import distributed
from lightning_ood.callback.evaluation import Stage
from lightning_ood.callback.runtime import callbacks_of, fast_dev_run
from lightning_ood.callback.state import State
from lightning_ood.engine import files
from lightning_ood.engine.data import ID
from lightning_ood.engine.figures import evaluation_figures, training_figures
from lightning_ood.engine.fitting import rehearse
from lightning_ood.engine.loop import CheckedLoop, Loop
from lightning_ood.engine.report import Report, evaluate
from lightning_ood.engine.scoring import Fitted
from lightning_ood.model.weights import holding
from lightning_ood.private import plain_name


class Training(Stage):
    def __init__(self, trainer: Trainer, state: State) -> None:
        super().__init__(trainer, state)
        state.cache.forget()
        self.rehearsed = False
        self._check: CheckedLoop | None = None
        self._last_scored_epoch = -1
        self._inherited: dict[str, bool] = {}

    def note_inherited_checkpoints(self) -> None:
        """Those that an earlier run wrote, and the checkpoint that this one resumes from names."""
        self._inherited = self._best_checkpoints()

    def rehearse(self, batch: Any) -> None:
        """Once, at the start, so that a mistake in the set-up does not wait for the end."""
        if self._is_lazy():
            return
        self.rehearsed = True
        self.state.remember(self.folder)
        with self.engine.runtime.undisturbed(), distributed.together():
            data = self.data
            reference, others = data.reference(), data.ood()
            if self.state.every_n_epochs and not data.evaluated():
                raise ValueError(
                    "`every_n_epochs` needs a validation loader and `validation_step`."
                )
            # The live batch serves where it can, as drawing another could advance the data's state.
            if reference is not None and reference.loader is not self.trainer.train_dataloader:
                batch = self.engine.first_batch(reference)
            if self.state.options.calibration_data is not None:
                others += filter(None, [data.calibration()])
            if batch is not None:
                self.state.cache.task = rehearse(self.engine, batch, others).task.name

    def fit_trained_weights(self) -> None:
        trainer, runtime = self.trainer, self.engine.runtime
        self.state.trained_on[trainer] = trainer.train_dataloader, trainer.val_dataloaders
        if self.data.reference() is None:
            return
        device = trainer.lightning_module.device
        trainer.strategy.model_to_device()
        try:
            with runtime.undisturbed():
                runtime.share_buffers()
                fitted = self._obtain_fit()
                self._save(fitted.suite)
                self._fit_best_checkpoints(fitted)
                report = self._evaluate(fitted)
        except Exception as error:
            self._rescue(error)
            raise
        finally:
            trainer.lightning_module.to(device)
        self._publish(report)
        self._log_after_training(report)

    def _obtain_fit(self) -> Fitted:
        cache = self.state.cache
        return cache.find(self.engine, self.data) or cache.make(
            self.engine, self.data, trained=True
        )

    def _start_loop(self, combined: bool) -> Loop:
        if self._is_lazy():
            return Loop()
        if self._is_due():
            return self._scored_loop(combined)
        checked = self._check is not None and self._check.done
        if checked or combined or self.state.options.calibration_data is not None:
            return Loop()
        self._check = CheckedLoop(self.engine, self.state.cache.task, last_try=self.rehearsed)
        return self._check

    def _publish(self, report: Report) -> None:
        super()._publish(report)
        self._last_scored_epoch = self.trainer.current_epoch

    def _is_lazy(self) -> bool:
        """A pass of ours would then draw the initial weights."""
        return any(map(is_lazy, self.trainer.lightning_module.parameters()))

    def _is_due(self) -> bool:
        """Every n-th epoch, the first validation after one that had none, and any awaited one."""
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
        """Whether it would fail for lack of our metric, or credit these weights with an old one."""
        monitor = getattr(callback, "monitor", None)
        if not isinstance(monitor, str) or not monitor.startswith(self.prefix):
            return False
        period = getattr(callback, "every_n_epochs", 1)
        if not period or (self.trainer.current_epoch + 1) % period:
            return False
        old = self.trainer.callback_metrics.get(monitor)
        would_save = getattr(callback, "check_monitor_top_k", None)
        return old is None or bool(would_save and would_save(self.trainer, old))

    def _best_checkpoints(self) -> dict[str, bool]:
        """Each checkpoint callback's best file, and whether a metric chose it."""
        return {
            str(path): getattr(callback, "monitor", None) is not None
            for callback in self.trainer.checkpoint_callbacks
            if (path := getattr(callback, "best_model_path", None))
        }

    def _fit_best_checkpoints(self, last: Fitted) -> None:
        """Now, while the training data is still at hand."""
        cache, folder = self.state.cache, files.normalised(self.folder)
        for path, is_monitored in distributed.from_rank(self._best_checkpoints()).items():
            if (saved := self._saved_weights(path)) is None:
                continue
            with holding(self.engine.runtime.model, saved):
                best = self._obtain_fit().suite
                cache.suite = last.suite
                is_last = best.provenance == last.suite.provenance
                if not is_last or is_monitored or files.folder_of(path) != folder:
                    self._save(best, path)

    def _saved_weights(self, path: str) -> dict[str, Tensor] | None:
        """Read by rank 0, which alone is sure to see the file."""
        saved = None
        with distributed.together():
            if self.trainer.is_global_zero:
                try:  # Hyperparameters may be any objects, which only this run's files may hold.
                    content = self.trainer.strategy.checkpoint_io.load_checkpoint(
                        path, weights_only=path in self._inherited
                    )
                    saved = {plain_name(name): each for name, each in content["state_dict"].items()}
                except (FileNotFoundError, UnpicklingError) as error:
                    warnings.warn(f"No OOD fit was made for {path}: {error}", stacklevel=2)
        return distributed.from_rank(saved)

    def _evaluate(self, fitted: Fitted) -> Report:
        """On the validation loaders or, without any, on the calibration data."""
        data = self.data
        calibration = fitted.calibration[0] if fitted.calibration else data.calibration()
        loaders = data.evaluated() or ([replace(calibration, name=ID)] if calibration else [])
        with distributed.together():
            ood = data.ood() if loaders else []
        return evaluate(self.engine, fitted, loaders, ood)

    def _rescue(self, error: Exception) -> None:
        if not self.trainer.checkpoint_callbacks and not fast_dev_run(self.trainer):
            path = posixpath.join(self.folder, "trained.ckpt")
            self.trainer.save_checkpoint(path)
            error.add_note(f"Training had finished, and its weights are saved in {path}.")

    def _log_after_training(self, report: Report) -> None:
        """The loops have ended, and with them `self.log`."""
        trainer, prefix = self.trainer, f"{self.state.name}_train"
        metrics = {f"{self.prefix}/{key}": value for key, value in report.metrics.items()}
        if report.suite.profile:
            metrics[f"{prefix}/vus"] = float(report.suite.profile.vus().overall)
        trainer.callback_metrics.update({key: torch.tensor(each) for key, each in metrics.items()})
        for logger in trainer.loggers:
            logger.log_metrics(metrics, trainer.global_step)
        self._show(self.prefix, evaluation_figures(report))
        self._show(prefix, training_figures(report.suite))
