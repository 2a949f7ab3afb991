"""Working after the last epoch without putting the weights or the job at risk."""

import signal
from collections.abc import Callable
from typing import Any

import lightning.pytorch.utilities.exceptions as unified
import pytorch_lightning.utilities.exceptions as standalone
from lightning.pytorch import Trainer, __version__

from lightning_ood import distributed
from lightning_ood.callback.runtime import TrainerRuntime, fast_dev_run
from lightning_ood.callback.state import State
from lightning_ood.engine.core import Engine
from lightning_ood.engine.runtime import Runtime
from lightning_ood.fits import checkpoints, files
from lightning_ood.private import checkpoint_of, signal_handlers_of
from lightning_ood.setbacks import forgiving, noting, uninterrupted


class SIGTERMException(unified.SIGTERMException, standalone.SIGTERMException):
    """Lightning's SIGTERM exception, which both of its packages can catch."""


def close_safely(trainer: Trainer, runtime: Runtime, folder: str, work: Callable[[], None]) -> None:
    """Keep the weights in a spare file until `work` succeeds, and handle signals as in training.

    Lightning's handlers save the model and wait for the other ranks. So a signal first stops the
    work at its next batch, which restores the final weights, and only then do all ranks handle it.
    """
    before = {number: signal.getsignal(number) for number in signal.valid_signals()}
    # A SIGTERM that came after the last batch, as in `on_train_end`, is still unhandled.
    missed = {signal.SIGTERM} if trainer.received_sigterm else set()
    with signal_handlers_of(trainer):
        handlers: dict[int, Any] = {
            n: now for n, earlier in before.items() if (now := signal.getsignal(n)) != earlier
        }
        with noting(handlers) as noted:
            runtime.signals = noted
            noted |= missed
            with uninterrupted():
                spare = None if fast_dev_run(trainer) else _save_weights(trainer, runtime, folder)
            failure = _attempt(work)
            while arrived := _on_any_rank(noted):
                if requeue := arrived - {signal.SIGTERM}:
                    handlers[min(requeue)](min(requeue), None)
                    signal.signal(min(requeue), signal.SIG_IGN)  # A job is requeued once.
                    noted -= requeue
                    _discard(spare)  # The requeued job has Lightning's checkpoint.
                    spare = None
                if signal.SIGTERM in arrived:
                    handlers[signal.SIGTERM](signal.SIGTERM, None)
                    raise SIGTERMException
                failure = failure and _attempt(work)
    if failure is None:
        _discard(spare)
    elif spare or fast_dev_run(trainer):
        if spare:
            failure.add_note(f"Training had finished, and its weights are saved in {spare}.")
        raise failure
    else:  # The weights are only in memory, so the caller must get the chance to save them.
        with forgiving("The OOD fit"):
            raise failure


def _on_any_rank(signals: set[int]) -> set[int]:
    distributed.meet()
    with distributed.everyone():
        return set().union(*distributed.gathered(set(signals)))


def _discard(spare: str | None) -> None:
    if spare and distributed.is_first():
        files.remove(spare)


def _attempt(work: Callable[[], None]) -> Exception | None:
    try:
        work()
    except Exception as error:
        return error
    return None


def _save_weights(trainer: Trainer, runtime: Runtime, folder: str) -> str | None:
    """Save a checkpoint that `fit` can resume from, or else bare weights. Returns its path."""
    if runtime.shards:  # Only the strategy can save a sharded model.
        path = distributed.from_rank(checkpoints.spare_path(folder))
        with forgiving("A spare copy of the trained weights"):
            trainer.save_checkpoint(path)
            return path
        return None

    def bare() -> dict[str, Any]:
        weights = trainer.lightning_module.state_dict()
        return {"state_dict": weights, "pytorch-lightning_version": __version__}

    return checkpoints.save_spare(folder, lambda: checkpoint_of(trainer), bare)


def pin_fit(trainer: Trainer, state: State) -> None:
    """Keep the fit for a checkpoint saved by hand to anywhere. If sharded, every rank must call."""
    with Engine(TrainerRuntime(trainer), state.options).in_step():
        if state.folders and trainer.is_global_zero:
            files.pin(state.folders[0], state.name, trainer.lightning_module)
