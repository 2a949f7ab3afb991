"""Which of a Trainer's loaders serve to fit, to calibrate and to evaluate."""

from contextlib import suppress
from copy import copy
from dataclasses import replace
from typing import Any

from lightning.pytorch import Trainer

from lightning_ood.callback.runtime import datamodule_of, fast_dev_run, overrides
from lightning_ood.callback.state import State
from lightning_ood.checks import NotFittedError
from lightning_ood.credibility.naming import columns_of
from lightning_ood.data.loaders import batch_size_of
from lightning_ood.data.sources import (
    Labels,
    Source,
    as_loader,
    first_batched,
    flattened,
    named_loaders,
    require_distinct,
)
from lightning_ood.engine.options import Data
from lightning_ood.engine.outliers import require_tunable
from lightning_ood.rows import ID


class TrainerData:
    """The data that one call of the Trainer can reach at this moment.

    The sanity check fits on its own few batches, as Lightning discards its results.
    """

    def __init__(self, trainer: Trainer, state: State) -> None:
        assert trainer.state.fn is not None
        self.trainer, self.state, self.stage = trainer, state, trainer.state.fn.value
        self.train, self.val = state.trained_on.get(trainer, (None, None))
        if self.stage == "fit":
            self.train, self.val = trainer.train_dataloader, trainer.val_dataloaders
        elif self.stage == "validate" and self.val is None:
            self.val = trainer.val_dataloaders

    def evaluated(self) -> list[Source]:
        """The loaders that the Trainer evaluates in this stage."""
        prefix = self.stage if self.stage in ("test", "predict") else "val"
        loaders = named_loaders(getattr(self.trainer, f"{prefix}_dataloaders"))
        require_distinct(loaders, self.state.ood_data, self.state.options.ood_label)
        limit = getattr(self.trainer, f"limit_{prefix}_batches")
        if self.trainer.sanity_checking:
            limit = self.trainer.num_sanity_val_steps
        labels = [Labels.FOREIGN] * 2 if self.stage == "predict" else [Labels.ID, Labels.OTHER]
        return [
            Source(name, loader, labels[place > 0], limit, index=place)
            for place, (name, loader) in enumerate(loaders.items())
        ]

    def reference(self) -> Source | None:
        trainer = self.trainer
        if trainer.sanity_checking:
            return self.evaluated()[0]
        batches = trainer.global_step * trainer.accumulate_grad_batches * (self.stage == "fit")
        size = sum(batch_size_of(each) or 0 for each in flattened(self.train).values())
        rows = batches * size * trainer.world_size or None
        if (given := self.state.options.reference_data) is not None:
            return replace(self._given("reference_data", given), trained_rows=rows)
        loaders = named_loaders(self._or_hook(self.train, "train_dataloader"))
        if len(loaders) > 1:
            raise ValueError(
                f"There are {len(loaders)} training loaders, and not all need be ID. Pass the one "
                "to fit on as `reference_data=`."
            )
        if not loaders or not (limit := trainer.limit_train_batches):
            return None
        return Source(
            "the training data",
            loaders[ID],
            limit=limit,
            stream_limit=batches or None,
            trained_rows=rows,
        )

    def calibration(self) -> Source | None:
        if self.trainer.sanity_checking:
            return None
        if (given := self.state.options.calibration_data) is not None:
            return self._given("calibration_data", given)
        limit = self.trainer.limit_val_batches
        loaders = named_loaders(self._or_hook(self.val, "val_dataloader")) if limit else {}
        return Source("the validation data", loaders[ID], limit=limit) if loaders else None

    def tuning(self) -> Source | None:
        given = self.state.options.tuning_data
        if given is None or self.trainer.sanity_checking or fast_dev_run(self.trainer):
            return None
        source = self._given("tuning_data", given, Labels.FOREIGN)
        require_tunable(source, self.calibration() if self.stage == "fit" else source)
        return source

    def ood(self) -> list[Source]:
        if self.stage == "predict" or self.trainer.sanity_checking:
            return []
        named = self.state.ood_data.items()
        return [self._given(str(name), data, Labels.FOREIGN) for name, data in named]

    def _given(self, name: str, data: Data, labels: Labels = Labels.ID) -> Source:
        trainer = self.trainer
        if isinstance(data, str):
            if (owner := self._owner_of(data)) is None:
                raise ValueError(
                    f"{name!r} is {data!r}, but neither the DataModule nor the LightningModule "
                    "has a method of that name. Pass a loader or a dataset."
                )
            data = self._call(owner, data)
        own = [self.val, self.train, trainer.test_dataloaders, trainer.predict_dataloaders]
        columns = columns_of(self.state.options.reference_data)
        loader = as_loader(name, data, first_batched(own), trainer.lightning_module, columns)
        return Source(name, loader, labels, fast_dev_run(trainer) or None)

    def _owner_of(self, method: str) -> Any:
        owners = datamodule_of(self.trainer), self.trainer.lightning_module
        return next((owner for owner in owners if overrides(owner, method)), None)

    def _or_hook(self, loaders: Any, hook: str) -> Any:
        owner = self._owner_of(hook)
        absent = loaders is None and self.stage != "fit" and owner is not None
        return self._call(owner, hook) if absent else loaders

    def _call(self, owner: Any, method: str) -> Any:
        """Call a data method. Any `setup` of another stage runs on a copy of the DataModule."""
        with suppress(AttributeError, TypeError, KeyError, AssertionError):
            data = getattr(owner, method)()
            if all(getattr(each, "dataset", each) is not None for each in flattened(data).values()):
                return data
        if owner is self.trainer.lightning_module:  # Its `setup` could replace the weights.
            raise NotFittedError(
                f"`{method}` of the LightningModule gives no data in this stage. Pass the data "
                "itself, such as `reference_data=` and `calibration_data=`, or a saved `suite=`."
            )
        prepared = copy(owner)
        for_fit = method in ("train_dataloader", "val_dataloader") or self.stage == "test"
        prepared.setup("fit" if for_fit else "test")
        return getattr(prepared, method)()
