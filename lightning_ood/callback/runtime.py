"""The engine's runtime under a Trainer, and small helpers that read a Trainer."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from lightning.pytorch import Callback, LightningDataModule, Trainer

from lightning_ood.checks import is_a
from lightning_ood.engine.runtime import Runtime, mesh_of
from lightning_ood.model.shards import Shards, shards_of


class TrainerRuntime(Runtime):
    """Runs the model as the Trainer would in validation."""

    def __init__(self, trainer: Trainer) -> None:
        strategy = trainer.strategy
        if getattr(strategy, "zero_stage_3", False) or is_a(strategy, "XLAStrategy"):
            raise ValueError(
                "OODCallback supports neither DeepSpeed's stage 3 nor XLA. Use FSDP or DeepSpeed's "
                "stage 2; or train without it, then test under DDP with `reference_data=`."
            )
        self.trainer, self.model = trainer, trainer.lightning_module
        self.plugin = trainer.precision_plugin

    @cached_property
    def shards(self) -> Shards | None:  # type: ignore[override]
        """How the weights are sharded. Read this only after the strategy has set the model up."""
        strategy = self.trainer.strategy
        return shards_of(
            self.model if strategy.model is None else strategy.model, mesh_of(strategy)
        )

    @property
    def model_device(self) -> torch.device:
        return self.trainer.strategy.root_device

    @property
    def shows_progress(self) -> bool:
        bar = self.trainer.progress_bar_callback
        return getattr(bar, "is_enabled", False) and self.trainer.is_global_zero

    @property
    def owners(self) -> list[Any]:
        return [self.model, datamodule_of(self.trainer)]

    def transfer(self, batch: Any, index: int = 0) -> Any:
        if self.signals:
            raise InterruptedError("A signal has stopped the pass.")
        datamodule, hook = datamodule_of(self.trainer), "on_before_batch_transfer"
        owner = datamodule if overrides(datamodule, hook) else self.model
        batch = getattr(owner, hook)(self.convert(batch), index)
        return self.trainer.strategy.batch_to_device(batch, dataloader_idx=index)

    @contextmanager
    def undisturbed(self) -> Iterator[None]:
        state, stage = self.trainer.state, self.trainer.state.stage
        if self.trainer.training:  # Transfer hooks may augment while `training` is true.
            self.trainer.validating = True
        try:
            with super().undisturbed():
                yield
        finally:
            state.stage = stage


def overrides(owner: object, hook: str) -> bool:
    """Whether `owner` has this method, other than as the default of either Lightning package."""
    defining = next((kind for kind in type(owner).__mro__ if hook in vars(kind)), None)
    return defining is not None and defining.__name__ != "DataHooks"


def checkpoint_folders(trainer: Trainer) -> list[str]:
    folders = (getattr(each, "dirpath", None) for each in trainer.checkpoint_callbacks)
    return [str(folder) for folder in folders if folder]


# Lightning sets these public attributes from outside the class, where a type checker does not look.


def callbacks_of(trainer: Trainer) -> list[Callback]:
    return trainer.callbacks  # type: ignore[attr-defined]


def datamodule_of(trainer: Trainer) -> LightningDataModule | None:
    return trainer.datamodule  # type: ignore[attr-defined]


def fast_dev_run(trainer: Trainer) -> int:
    return int(trainer.fast_dev_run)  # type: ignore[attr-defined]
