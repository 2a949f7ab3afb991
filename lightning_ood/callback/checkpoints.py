"""Fitting the best checkpoint's weights too, while the training data is still at hand."""

from collections.abc import Iterator
from contextlib import contextmanager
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


def fit_best(runner: Runner, sources: Sources, keeper: Keeper, last: DetectorSuite) -> None:
    trainer = runner.trainer
    folder = store.folder_of(f"{keeper.folder(trainer)}/file")
    monitored = {
        str(callback.best_model_path): callback.monitor is not None
        for callback in trainer.checkpoint_callbacks
        if getattr(callback, "best_model_path", None)
    }
    for path, is_best in ranks.from_rank(monitored).items():
        with _loaded(runner, path):
            if differences(last.provenance["weights"], fingerprint(runner.module)):
                keeper.save(runner, keeper.fit(runner, sources).suite, path)
            elif is_best or store.folder_of(path) != folder:  # So that it is always found there.
                keeper.save(runner, last, path)


@contextmanager
def _loaded(runner: Runner, path: str) -> Iterator[None]:
    """With a checkpoint's weights in the model. Only rank 0 is sure to see the file."""
    state: dict[str, Any] = {}
    with ranks.together():
        if runner.trainer.is_global_zero:
            # This run wrote the file, and its hyperparameters may be any objects.
            io = runner.trainer.strategy.checkpoint_io
            state = io.load_checkpoint(path, weights_only=False)["state_dict"]
    saved = {plain_name(name): value for name, value in ranks.from_rank(state).items()}
    own = {name: tensor.detach().to("cpu", copy=True) for name, tensor in weights(runner.module)}
    try:
        _assign(runner, saved)
        yield
    finally:
        _assign(runner, own)


@torch.no_grad()
def _assign(runner: Runner, values: dict[str, Any]) -> None:
    for name, tensor in weights(runner.module):
        if name in values and values[name].shape == tensor.shape:
            tensor.copy_(values[name])
