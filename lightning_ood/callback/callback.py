"""The callback's hooks."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import lightning.pytorch
import pytorch_lightning
from torch import Tensor

from lightning_ood.callback import display
from lightning_ood.callback.checkpoints import best_paths
from lightning_ood.callback.handoff import Handoff
from lightning_ood.callback.keeper import Keeper
from lightning_ood.callback.reporting import Report
from lightning_ood.callback.run import Run
from lightning_ood.callback.running import is_a
from lightning_ood.callback.settings import Data, Settings
from lightning_ood.callback.sources import TrainingData
from lightning_ood.checks import NotFittedError
from lightning_ood.credibility import CredibilityProfile
from lightning_ood.detectors import Detector
from lightning_ood.detectors.catalogue import resolve
from lightning_ood.model.hints import Hints
from lightning_ood.model.layout import Pool
from lightning_ood.rows import Task
from lightning_ood.statistics import ranks
from lightning_ood.suite import DetectorSuite

_SHARDED = ("FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy", "XLAStrategy")


class OODCallback(lightning.pytorch.Callback, pytorch_lightning.Callback):  # type: ignore[misc]
    """Adds OOD detection to an unchanged LightningModule.

    When training ends it fits on the training data, calibrates on the validation data and saves
    `ood.safetensors`. `validate`, `test` and `predict` score every row, and log under
    `ood_{val|test}/{dataset}/...`. A data argument takes a loader, a dataset, or the name of a
    DataModule method that returns one.

    Args:
        detectors: Instances or names. By default, the set for the task.
        task: Inferred from the targets and outputs, unless they leave it open.
        head: The name of the final `nn.Linear`; by default the one whose result the model returns.
            For an ensemble, a list of names or a pattern such as `"members.*.fc"`.
        layer: The name of the submodule whose output is the features; by default the head's input.
        pool: For feature maps and tokens: `"mean"` (the default; it respects an attention mask),
            `"first"`, or a function.
        forward: `(module, batch) -> output`, for the passes that the callback runs itself.
        get_labels: `batch -> targets`. By default the second item, or a usual key.
        reference_data: What to fit on; by default the training data.
        calibration_data: Held-out ID data; by default the first validation loader.
        ood_data: Known OOD data by name, labelled or not. The model's steps never see it.
        ood_label: The label of OOD rows inside the Trainer's loaders. They are reported as the
            dataset `unknown`, and never fitted or calibrated on.
        ignore_index: The label of rows or pixels that have no target.
        every_n_epochs: Also refit and log during training, for other callbacks to monitor.
        alpha: The share of ID rows that may be flagged: 0.05, or what a saved suite says.
        feature_importance: CREDS weights: an array, `"head"` (the default, if there is one) or
            `"uniform"`.
        mc_dropout: Draw this many passes with dropout on, for `mutual_information`.
        max_stream_rows: The most rows to read from data that has no length.
        suite: A fitted `DetectorSuite`, or the path of one, to evaluate with.
        dirpath: Where the fit is saved; by default beside the checkpoints.
        name: Starts the log keys and the file name. A second callback gets `ood2`.
    """

    def __init__(
        self,
        detectors: list[str | Detector] | None = None,
        *,
        task: Task | None = None,
        head: str | list[str] | None = None,
        layer: str | None = None,
        pool: Pool | None = None,
        forward: Callable[[Any, Any], Any] | None = None,
        get_labels: Callable[[Any], Any] | None = None,
        reference_data: Data | None = None,
        calibration_data: Data | None = None,
        ood_data: dict[str, Data] | None = None,
        ood_label: int | None = None,
        ignore_index: int = -100,
        every_n_epochs: int | None = None,
        alpha: float | None = None,
        feature_importance: str | list[float] | Any = None,
        mc_dropout: int = 0,
        max_stream_rows: int = 100_000,
        suite: str | os.PathLike | DetectorSuite | None = None,
        dirpath: str | os.PathLike | None = None,
        name: str = "ood",
    ) -> None:
        settings = Settings(
            detectors=None if detectors is None else resolve(detectors),
            hints=Hints(task, head, layer, pool, mc_dropout),
            forward=forward,
            get_labels=get_labels,
            reference_data=reference_data,
            calibration_data=calibration_data,
            ood_data={} if ood_data is None else ood_data,
            ood_label=ood_label,
            ignore_index=ignore_index,
            every_n_epochs=every_n_epochs,
            alpha=alpha,
            feature_importance=feature_importance,
            max_stream_rows=max_stream_rows,
            dirpath=None if dirpath is None else os.fspath(dirpath),
            name=name,
        )
        self._keeper = Keeper(settings, suite)
        self._handoff = Handoff()
        self._scores: dict[str, dict[str, Tensor]] = {}
        self._p_values: dict[str, Tensor] = {}
        self._run: Run | None = None
        self._trained_on: TrainingData = TrainingData()

    @property
    def suite(self) -> DetectorSuite:
        """The fit for the weights that were last trained or evaluated."""
        self._receive()
        return self._keeper.suite or DetectorSuite(self._keeper.settings.detectors)

    @property
    def profile(self) -> CredibilityProfile:
        """The credibility profile of the reference data."""
        if (profile := self.suite.profile) is None:
            raise NotFittedError("There is no profile. It comes with a `fit` that has features.")
        return profile

    @property
    def scores(self) -> dict[str, dict[str, Tensor]]:
        """`scores[dataset][detector]` from the last run: one a row, in dataset order."""
        self._receive()
        return self._scores

    @property
    def p_values(self) -> dict[str, Tensor]:
        """`p_values[dataset]` of the combined score, likewise."""
        self._receive()
        return self._p_values

    @property
    def is_scoring(self) -> bool:
        """Whether `batch_scores` works now. In training it follows `every_n_epochs`."""
        return self._run is not None and self._run.evaluation is not None

    def batch_scores(self) -> dict[str, Tensor]:
        """`{detector: [B]}` for the present batch, inside a step and after its forward pass."""
        if self._run is None or self._run.evaluation is None:
            raise NotFittedError(
                "`batch_scores` needs a fit for the present weights, and a validation, test or "
                "predict step. During `fit`, set `every_n_epochs=1` or ask `is_scoring` first."
            )
        return self._run.evaluation.batch_scores()

    def table(self) -> dict[str, Any]:
        """The last run's rows as columns for `pandas.DataFrame`.

        They are `dataset`, `row`, each detector and, once calibrated, `p_value` and `is_ood`.
        """
        if not self.scores:
            raise NotFittedError("There are no scores. Run `validate`, `test` or `predict` first.")
        return display.columns(self.scores, self.p_values, self.suite.alpha)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if is_a(trainer.strategy, *_SHARDED):
            raise ValueError(
                f"OODCallback does not support {type(trainer.strategy).__name__}. Train without "
                "it, then run `trainer.test` under DDP with `reference_data=`."
            )
        self._receive()
        self._take_place(trainer)
        if stage == "fit":
            self._keeper.start_training()
        self._run = Run(trainer, self._keeper, self._trained_on, self._publish)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        with self._running() as run:
            run.inherited = best_paths(trainer)

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._run is not None and not self._run.rehearsed:
            with self._running() as run:
                run.check_training_batch(batch)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        # Not `on_train_end`: there EMA and SWA may not have set their weights, the last checkpoint
        # may not be written, and a run that resumes at its last epoch never arrives.
        with self._running() as run:
            run.finish_training()

    def _start_batch(
        self,
        trainer: Any,
        pl_module: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int | None = None,
    ) -> None:
        with self._running() as run:
            run.start_batch(batch, dataloader_idx)

    def _end_batch(
        self,
        trainer: Any,
        pl_module: Any,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        with self._running() as run:
            run.end_batch()

    def _end_epoch(self, trainer: Any, pl_module: Any) -> None:
        with self._running() as run:
            run.end_epoch()

    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _start_batch
    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _end_batch
    on_validation_epoch_end = on_test_epoch_end = on_predict_epoch_end = _end_epoch

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        # Only where to look. A fit would be large, and stale whenever the weights are swapped.
        if folders := self._keeper.folders:
            saved = checkpoint.setdefault("lightning_ood", {"version": 1, "folders": {}})
            saved["folders"][self._keeper.settings.name] = list(folders)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        folders = checkpoint.get("lightning_ood", {}).get("folders", {})
        self._keeper.remember(*folders.get(self._keeper.settings.name, []))

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._run is not None:
            self._run.close()
        self._run = None

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._run is None:
            return
        with self._running() as run:
            self._run = None
            run.finish()
        self._keeper.free_device()
        if self._handoff.is_spawned and trainer.local_rank == 0:
            results = list(self._scores.items()), list(self._p_values.items())
            self._handoff.send({"keeper": self._keeper.state(), "results": results})

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_run": None}

    @contextmanager
    def _running(self) -> Iterator[Run]:
        assert self._run is not None
        with ranks.alone(self._run.trainer.world_size == 1):
            yield self._run

    def _take_place(self, trainer: Any) -> None:
        """Appear once among the Trainer's callbacks, under a name of our own."""
        trainer.callbacks = list({id(each): each for each in trainer.callbacks}.values())
        earlier = trainer.callbacks[: trainer.callbacks.index(self)]
        taken = [each._keeper.settings.name for each in earlier if isinstance(each, OODCallback)]
        settings = self._keeper.settings
        if settings.name in taken:
            self._keeper.settings = replace(settings, name=f"{settings.name}{len(taken) + 1}")

    def _publish(self, report: Report) -> None:
        self._scores, self._p_values = report.scores, report.p_values

    def _receive(self) -> None:
        if sent := self._handoff.receive():
            self._keeper.restore(sent["keeper"])
            self._scores, self._p_values = map(dict, sent["results"])
