"""Which data plays which part."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from lightning_ood.callback.settings import ID, Data, Settings
from lightning_ood.checks import NotFittedError
from lightning_ood.model.batches import first_tensor


@dataclass(frozen=True)
class Source:
    """Batches, under the name by which results and errors call them."""

    name: str
    loader: Any
    limit: float | None = None
    """As Lightning's: a number of batches a rank, or a fraction of them."""
    stream_limit: int | None = None
    """A number of batches, for data that may be endless."""
    index: int = 0
    """The `dataloader_idx` for the transfer hooks."""


def named_loaders(loaders: Any) -> dict[str, Any]:
    """The Trainer's loaders in its own order. The first is `id`."""
    names = _flatten(loaders)
    if list(names).count(ID) and next(iter(names)) != ID:
        raise ValueError(f"The loader named {ID!r} must come first, found {list(names)}.")
    return {name if place else ID: loader for place, (name, loader) in enumerate(names.items())}


def _flatten(loaders: Any, name: str = "") -> dict[str, Any]:
    if isinstance(loaders, Mapping):
        parts = list(loaders.items())
    elif isinstance(loaders, list | tuple) and first_tensor(loaders[:1]) is None:
        parts = list(enumerate(loaders))
    else:  # A list that holds tensors is a list of batches.
        return {} if loaders is None else {name: loaders}
    flat = (_flatten(part, f"{name}/{key}" if name else str(key)) for key, part in parts)
    return {name: loader for each in flat for name, loader in each.items()}


def overrides(owner: Any, hook: str) -> bool:
    """For objects of either Lightning package."""
    defining = next((kind for kind in type(owner).__mro__ if hook in vars(kind)), None)
    return defining is not None and defining.__name__ != "DataHooks"


class TrainingData:
    """What a Trainer last trained on, which it forgets when it is next called."""

    def __init__(self) -> None:
        self._loaders: WeakKeyDictionary[Any, tuple[Any, Any]] = WeakKeyDictionary()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()

    def keep(self, trainer: Any) -> None:
        self._loaders[trainer] = trainer.train_dataloader, trainer.val_dataloaders

    def of(self, trainer: Any) -> tuple[Any, Any]:
        if trainer.state.fn.value == "fit":
            return trainer.train_dataloader, trainer.val_dataloaders
        return self._loaders.get(trainer, (None, None))


class Sources:
    """The data that one Trainer call can reach."""

    def __init__(self, trainer: Any, settings: Settings, trained_on: TrainingData) -> None:
        self.trainer, self.settings = trainer, settings
        self.stage = trainer.state.fn.value
        self.train, self.val = trained_on.of(trainer)
        if self.stage == "validate" and self.val is None:
            self.val = trainer.val_dataloaders

    def evaluated(self) -> list[Source]:
        """The loaders that the Trainer evaluates in this stage."""
        prefix = self.stage if self.stage in ("test", "predict") else "val"
        loaders = named_loaders(getattr(self.trainer, f"{prefix}_dataloaders"))
        self.settings.require_distinct(list(loaders))
        limit = getattr(self.trainer, f"limit_{prefix}_batches")
        if self.trainer.sanity_checking:
            limit = self.trainer.num_sanity_val_steps
        return [Source(*named, limit, index=place) for place, named in enumerate(loaders.items())]

    def reference(self) -> Source | None:
        if self.settings.reference_data is not None:
            return self._given("reference_data", self.settings.reference_data)
        loaders = named_loaders(self._or_hook(self.train, "train_dataloader"))
        if len(loaders) > 1:
            raise ValueError(
                f"There are {len(loaders)} training loaders, and not all need be ID. Pass the one "
                "to fit on as `reference_data=`."
            )
        trainer = self.trainer
        trained = (
            trainer.global_step * trainer.accumulate_grad_batches if self.stage == "fit" else 0
        )
        limit = trainer.limit_train_batches
        return (
            Source("the training data", loaders[ID], limit, trained or None)
            if loaders and limit
            else None
        )

    def calibration(self) -> Source | None:
        if self.settings.calibration_data is not None:
            return self._given("calibration_data", self.settings.calibration_data)
        limit = self.trainer.limit_val_batches
        loaders = named_loaders(self._or_hook(self.val, "val_dataloader")) if limit else {}
        return Source("the validation data", loaders[ID], limit) if loaders else None

    def ood(self) -> list[Source]:
        return [self._given(str(name), data) for name, data in self.settings.ood_data.items()]

    def _given(self, name: str, data: Data) -> Source:
        if isinstance(data, str):
            owner = self._owner_of(data)
            if owner is None:
                raise ValueError(
                    f"{name!r} is {data!r}, but neither the DataModule nor the LightningModule "
                    "has a method of that name. Pass a loader or a dataset."
                )
            data = self._call(owner, data)
        if isinstance(data, Iterator):
            raise ValueError(f"{name!r} can be read only once. Pass a loader, a dataset or a list.")
        if isinstance(data, Dataset | Tensor | np.ndarray) or _is_map(data):
            data = self._loader_for(data)
        return Source(name, data, int(self.trainer.fast_dev_run) or None)

    def _loader_for(self, dataset: Any) -> DataLoader:
        """Batched as the Trainer's own data is."""
        trainer = self.trainer
        known = [self.val, self.train, trainer.test_dataloaders, trainer.predict_dataloaders]
        like = next(
            (each for each in _flatten(known).values() if getattr(each, "batch_size", None)), None
        )
        if not isinstance(like, DataLoader):
            return DataLoader(dataset, 64)
        return DataLoader(
            dataset, like.batch_size, num_workers=like.num_workers, collate_fn=like.collate_fn
        )

    def _owner_of(self, method: str) -> Any:
        owners = (self.trainer.datamodule, self.trainer.lightning_module)
        return next((owner for owner in owners if overrides(owner, method)), None)

    def _or_hook(self, loaders: Any, hook: str) -> Any:
        owner = self._owner_of(hook)
        absent = loaders is None and self.stage != "fit" and owner is not None
        return self._call(owner, hook) if absent else loaders

    def _call(self, owner: Any, method: str) -> Any:
        """The method may need the `setup` of another stage, which then runs on a copy."""
        with suppress(AttributeError, TypeError, KeyError, AssertionError):
            data = getattr(owner, method)()
            if all(getattr(each, "dataset", each) is not None for each in _flatten(data).values()):
                return data
        if owner is not self.trainer.datamodule:  # Its `setup` could replace the weights.
            raise NotFittedError(
                f"`{method}` of the LightningModule gives no data in this stage. Pass the data "
                "itself, such as `reference_data=` and `calibration_data=`, or a saved `suite=`."
            )
        prepared = copy(owner)
        for_fit = method in ("train_dataloader", "val_dataloader") or self.stage == "test"
        prepared.setup("fit" if for_fit else "test")
        return getattr(prepared, method)()


def _is_map(data: Any) -> bool:
    """A dataset by its methods alone, as Hugging Face's are."""
    return hasattr(data, "__getitems__") or (
        hasattr(data, "__getitem__") and not hasattr(data, "__iter__")
    )
