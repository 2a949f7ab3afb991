"""Which validation runs during training get a new fit."""

from typing import Any


def is_due(trainer: Any, every_n_epochs: int | None, last_epoch: int, prefix: str) -> bool:
    """Every n-th epoch, the first validation after one that had none, and any that is awaited."""
    if every_n_epochs is None:
        return False
    done = trainer.current_epoch + 1
    return (
        trainer.sanity_checking
        or done % every_n_epochs == 0
        or done // every_n_epochs > (last_epoch + 1) // every_n_epochs
        or any(_awaits(callback, trainer, prefix) for callback in trainer.callbacks)
    )


def _awaits(callback: Any, trainer: Any, prefix: str) -> bool:
    """Whether it would fail for lack of our metric, or credit these weights with an old value."""
    monitor = getattr(callback, "monitor", None)
    if not isinstance(monitor, str) or not monitor.startswith(prefix):
        return False
    period = getattr(callback, "every_n_epochs", 1)
    if not period or (trainer.current_epoch + 1) % period:
        return False
    old = trainer.callback_metrics.get(monitor)
    would_save = getattr(callback, "check_monitor_top_k", None)
    return old is None or bool(would_save and would_save(trainer, old))
