"""Translating keys for the readers that need it.

Lightning returns from `test` just what it sends to every logger, so this must happen at the reader.
"""

from contextlib import ExitStack

from lightning.pytorch import Trainer
from lightning_utilities.core.imports import RequirementCache

from lightning_ood.callback.runtime import is_a
from lightning_ood.engine.keys import Translating, for_mlflow, for_rich
from lightning_ood.private import RESULTS_PRINTER


def translate_keys(trainer: Trainer, name: str, undo: ExitStack) -> None:
    for logger in trainer.loggers:
        if is_a(logger, "MLFlowLogger"):
            Translating.install(logger, "log_metrics", for_mlflow, name, undo)
    if RequirementCache("rich>=10.2.2"):  # As Lightning decides whether to use it.
        for loop in trainer.validate_loop, trainer.test_loop:
            Translating.install(loop, RESULTS_PRINTER, for_rich, name, undo)
