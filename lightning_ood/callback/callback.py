"""`OODCallback`, whose hooks hand the work to a `Training` or an `Evaluation` stage."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, cast

import lightning.pytorch
import pytorch_lightning
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lightning_ood import distributed
from lightning_ood.callback.closing import pin_fit
from lightning_ood.callback.evaluation import Evaluation, Stage
from lightning_ood.callback.keys import translate_keys
from lightning_ood.callback.runtime import callbacks_of
from lightning_ood.callback.state import State
from lightning_ood.callback.training import Training
from lightning_ood.checks import NotFittedError
from lightning_ood.credibility import CredibilityProfile
from lightning_ood.detectors import Detector
from lightning_ood.engine.options import Data, Options
from lightning_ood.model.layout import Pool
from lightning_ood.report import Report
from lightning_ood.suite import Combiner, DetectorSuite

if TYPE_CHECKING:  # Lightning's two packages are copies, but a type checker tells them apart.
    _Callback = lightning.pytorch.Callback
else:

    class _Callback(lightning.pytorch.Callback, pytorch_lightning.Callback):
        pass


class OODCallback(_Callback):
    """Adds OOD detection to an unchanged LightningModule.

    When training ends it fits on the training data, calibrates on the validation data and saves
    `ood.safetensors`. `validate`, `test` and `predict` score every row, and log under
    `ood_{val|test}/{dataset}/...`. A data argument takes a loader, a dataset, or the name of a
    DataModule method that returns one.

    Args:
        detectors: Instances or names. By default, the set for the task.
        task: The kind of model. By default it is inferred from the targets and outputs.
        head: The name of the final `nn.Linear`; by default the one whose result the model returns.
            For an ensemble, a list of names or a pattern such as `"members.*.fc"`.
        layer: The name of the submodule whose output is the features; by default the head's input.
        pool: How to pool maps and tokens: `"mean"` (the default; it respects an attention mask),
            `"first"`, or a function.
        views: What the default detectors read besides the features: `"input"` and submodules'
            names. By default, the input and a few stages over the model's depth.
        forward: `(module, batch) -> output`, for the passes that the callback runs itself.
        get_labels: `batch -> targets`. By default the second item, or a usual key such as `labels`.
        reference_data: What to fit on; by default the training data.
        calibration_data: Held-out ID data; by default the first validation loader.
        ood_data: Known OOD data by name, labelled or not. The model's steps never see it. A nested
            dict is a group of sets, whose mean metrics are reported too.
        tuning_data: Ten or more known outliers, from which `combined` learns. Metrics exclude them.
        ood_label: The label of OOD rows inside the Trainer's loaders. They are reported as the
            dataset `unknown`, and never fitted or calibrated on.
        ignore_index: The label of rows or pixels that have no target.
        every_n_epochs: Also refit and log during training, for other callbacks to monitor.
        alpha: The share of ID rows that may be flagged; by default 0.05, or a saved suite's own.
        per_class: Make `alpha` hold within each predicted class, and not only over all rows.
        confidence: Make `alpha` hold with this probability, and not only on average.
        combiner: The rule that joins the detectors' scores, or its name.
        feature_importance: CREDS weights: an array, `"head"` or `"uniform"`. By default a
            table's columns count equally, and other models' features are weighted by the head.
        mc_dropout: Run this many forward passes with dropout on, for `mutual_information`.
        extra_scores: Named functions `(module, batch) -> [B]` that are higher for OOD. Each counts
            as a further detector. The batch that they get has None for the labels.
        max_reference_rows: The most rows to fit on, or `"all"`. By default, as many as training
            saw, between bounds that grow with the numbers of features and classes.
        max_stream_rows: The most rows to read from data that has no length.
        suite: A fitted `DetectorSuite`, or the path of one, to evaluate with.
        dirpath: Where the fit is saved; by default beside the checkpoints.
        name: The prefix of the log keys and the file name. A second callback gets `ood2`.
        upload_inputs: Let the pictures and the page that show the most OOD inputs go to W&B or to
            an MLflow server. By default they are only written beside the logs.
    """

    def __init__(
        self,
        detectors: list[str | Detector] | None = None,
        *,
        task: str | None = None,
        head: str | list[str] | None = None,
        layer: str | None = None,
        pool: Pool | None = None,
        views: list[str] | None = None,
        forward: Callable[[Any, Any], Any] | None = None,
        get_labels: Callable[[Any], Any] | None = None,
        reference_data: Data | None = None,
        calibration_data: Data | None = None,
        ood_data: dict[str, Data | dict[str, Data]] | None = None,
        tuning_data: Data | None = None,
        ood_label: int | None = None,
        ignore_index: int = -100,
        every_n_epochs: int | None = None,
        alpha: float | None = None,
        per_class: bool | None = None,
        confidence: float | None = None,
        combiner: Combiner | str | None = None,
        feature_importance: str | list[float] | Any = None,
        mc_dropout: int = 0,
        extra_scores: dict[str, Callable[[Any, Any], Any]] | None = None,
        max_reference_rows: int | str | None = None,
        max_stream_rows: int = 100_000,
        suite: str | os.PathLike | DetectorSuite | None = None,
        dirpath: str | os.PathLike | None = None,
        name: str = "ood",
        upload_inputs: bool = False,
    ) -> None:
        options = Options.of(
            detectors,
            combiner,
            task=task,
            head=head,
            layer=layer,
            pool=pool,
            views=views,
            mc_dropout=mc_dropout,
            extra_scores=extra_scores,
            forward=forward,
            get_labels=get_labels,
            reference_data=reference_data,
            calibration_data=calibration_data,
            tuning_data=tuning_data,
            ood_label=ood_label,
            ignore_index=ignore_index,
            alpha=alpha,
            per_class=per_class,
            confidence=confidence,
            feature_importance=feature_importance,
            max_reference_rows=max_reference_rows,
            max_stream_rows=max_stream_rows,
        )
        self._state = State(options, ood_data, every_n_epochs, suite, dirpath, name, upload_inputs)
        self._stage: Stage | None = None

    @property
    def suite(self) -> DetectorSuite:
        """The fit for the weights that were last trained or evaluated."""
        return self._state.received().cache.suite or DetectorSuite(self._state.options.detectors)

    @property
    def profile(self) -> CredibilityProfile:
        """The credibility profile of the reference data."""
        if (profile := self.suite.profile) is None:
            raise NotFittedError("There is no profile. It comes with a `fit` that has features.")
        return profile

    @property
    def report(self) -> Report:
        """The last run's results: to print, to draw, or to save as a web page."""
        if (report := self._state.received().report) is None or not report.scores:
            raise NotFittedError("There are no scores. Run `validate`, `test` or `predict` first.")
        return report

    @property
    def scores(self) -> dict[str, dict[str, Tensor]]:
        """`scores[dataset][detector]` from the last run: one for each row, in dataset order."""
        return report.scores if (report := self._state.received().report) else {}

    @property
    def p_values(self) -> dict[str, Tensor]:
        """`p_values[dataset]` from the last run: the combined score's, in dataset order."""
        return report.p_values if (report := self._state.received().report) else {}

    @property
    def is_scoring(self) -> bool:
        """Whether `batch_scores` works now. In training that depends on `every_n_epochs`."""
        return bool(self._stage and self._stage.loop and self._stage.loop.is_scoring)

    def batch_scores(self) -> dict[str, Tensor]:
        """`{detector: [B]}` for the present batch, inside a step and after its forward pass."""
        if not self.is_scoring:
            raise NotFittedError(
                "`batch_scores` needs a fit for the present weights, and a validation, test or "
                "predict step. During `fit`, set `every_n_epochs=1` or ask `is_scoring` first."
            )
        with self._running() as stage:  # In the first step of a job, this may make the fit.
            assert stage.loop is not None
            return stage.loop.batch_scores()

    @property
    def flagged_by_class(self) -> dict[str, dict[int, float]]:
        """`flagged_by_class[dataset][predicted class]`: the share of its rows that was flagged."""
        return self.report.flagged_by_class

    def table(self, fdr: float | None = None) -> dict[str, Any]:
        """The last run's rows as columns for `pandas.DataFrame`, as `Report.table` gives them."""
        return self.report.table(fdr)

    def summary(self) -> dict[str, Any]:
        """The last run's AUROCs and their intervals, as `Report.summary` gives them."""
        return self.report.summary()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._take_place(trainer)
        self._stage = (Training if stage == "fit" else Evaluation)(trainer, self._state.received())
        translate_keys(trainer, self._state.name, self._stage.until_teardown)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        with self._running() as stage:
            cast(Training, stage).start()

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if isinstance(stage := self._stage, Training) and not stage.rehearsed:
            with self._running():
                stage.rehearse(batch)

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        self._end_training_step(before_backward=True)

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self._end_training_step(before_backward=False)

    def _end_training_step(self, before_backward: bool) -> None:
        if isinstance(stage := self._stage, Training) and not stage.rehearsed:
            with self._running():
                stage.end_step(before_backward)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Not `on_train_end`: there EMA and SWA may not have set their weights, the last checkpoint
        # may not be written, and a run that resumes at its last epoch never arrives.
        with self._running() as stage:
            cast(Training, stage).close()

    def _start_batch(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int | None = None,
    ) -> None:
        with self._running() as stage:
            stage.start_batch(batch, dataloader_idx)

    def _end_batch(self, *_: Any, **__: Any) -> None:
        with self._running() as stage:
            stage.end_batch()

    def _end_epoch(self, trainer: Trainer, pl_module: LightningModule) -> None:
        with self._running() as stage:
            stage.end_loop()

    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _start_batch
    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _end_batch
    on_validation_epoch_end = on_test_epoch_end = on_predict_epoch_end = _end_epoch

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # Save only the fit's folders. A fit is large, and goes stale when the weights are swapped.
        if folders := self._state.folders:
            saved = checkpoint.setdefault("lightning_ood", {"version": 1, "folders": {}})
            saved["folders"][self._state.name] = list(folders)
        if isinstance(stage := self._stage, Training) and not stage.closed:
            stage.saves[trainer.global_step] += 1
        else:
            pin_fit(trainer, self._state)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        folders = checkpoint.get("lightning_ood", {}).get("folders", {})
        self._state.remember(*folders.get(self._state.name, []))

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        if isinstance(self._stage, Training):
            self._stage.note_data()  # After Ctrl-C, this Trainer's `test` can still fit.
        if self._stage is not None:
            self._stage.close_loop()
            self._stage.until_teardown.close()
        self._stage = None

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._stage is not None:
            with self._running() as finished, finished.until_teardown:
                self._stage = None
                finished.finish()
            self._state.put_away(send=trainer.local_rank == 0)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_stage": None}

    @contextmanager
    def _running(self) -> Iterator[Stage]:
        assert self._stage is not None
        with distributed.alone(self._stage.trainer.world_size == 1), self._stage.engine.in_step():
            yield self._stage

    def _take_place(self, trainer: Trainer) -> None:
        """Drop duplicates from the Trainer's callbacks, and rename this one on a name clash."""
        callbacks = callbacks_of(trainer)
        callbacks[:] = {id(each): each for each in callbacks}.values()
        earlier = callbacks[: callbacks.index(self)]
        taken = [each._state.name for each in earlier if isinstance(each, OODCallback)]
        if self._state.name in taken:
            self._state.name += str(len(taken) + 1)
