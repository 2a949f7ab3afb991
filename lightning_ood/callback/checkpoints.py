"""Fitting the best checkpoint's weights too, while the training data is still at hand."""

import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pickle import UnpicklingError
from typing import Any

import torch

from lightning_ood.callback import store
from lightning_ood.callback.keeper import Keeper
from lightning_ood.callback.running import Runner
from lightning_ood.callback.sources import Sources
from lightning_ood.model.fingerprint import differences, fingerprint, weights
from lightning_ood.model.hooks import plain_name
from lightning_ood.statistics import ranks
from lightning_ood.suite import DetectorSuite


def best_paths(trainer: Any) -> dict[str, bool]:
    """Each checkpoint callback's best file, and whether a metric chose it."""
    return {
        str(callback.best_model_path): callback.monitor is not None
        for callback in trainer.checkpoint_callbacks
        if getattr(callback, "best_model_path", None)
    }


def fit_best(
    runner: Runner,
    sources: Sources,
    keeper: Keeper,
    last: DetectorSuite,
    inherited: Collection[str],
) -> None:
    """`inherited` are the files that an earlier run wrote, and a resumed checkpoint names."""
    folder = store.normalised(keeper.folder(runner.trainer))
    for path, is_monitored in ranks.from_rank(best_paths(runner.trainer)).items():
        if (saved := _saved_weights(runner.trainer, path, trusted=path not in inherited)) is None:
            continue
        with _holding(runner.module, saved):
            if differences(last.provenance["weights"], fingerprint(runner.module)):
                keeper.save(runner, keeper.fit(runner, sources).suite, path)
            elif is_monitored or store.folder_of(path) != folder:  # So it is always found there.
                keeper.save(runner, last, path)


def _saved_weights(trainer: Any, path: str, trusted: bool) -> dict[str, Any] | None:
    """Read by rank 0, which alone is sure to see the file. Hyperparameters may be any objects."""
    saved = None
    with ranks.together():
        if trainer.is_global_zero:
            try:
                content = trainer.strategy.checkpoint_io.load_checkpoint(
                    path, weights_only=not trusted
                )
                saved = {plain_name(name): value for name, value in content["state_dict"].items()}
            except (FileNotFoundError, UnpicklingError) as error:
                warnings.warn(f"No OOD fit was made for {path}: {error}", stacklevel=2)
    return ranks.from_rank(saved)


@contextmanager
def _holding(module: torch.nn.Module, values: dict[str, Any]) -> Iterator[None]:
    own = {name: tensor.detach().to("cpu", copy=True) for name, tensor in weights(module)}
    try:
        _assign(module, values)
        yield
    finally:
        _assign(module, own)


@torch.no_grad()
def _assign(module: torch.nn.Module, values: dict[str, Any]) -> None:
    for name, tensor in weights(module):
        if name in values and values[name].shape == tensor.shape:
            tensor.copy_(values[name])
