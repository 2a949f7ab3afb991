"""The kinds of model. Defining a subclass of `Task` registers it."""

from lightning_ood.tasks import (
    classification,
    embedding,
    generic,
    multilabel,
    regression,
    segmentation,
    tokens,
)
from lightning_ood.tasks.base import TASKS, Task, task_named

__all__ = [
    "TASKS",
    "Task",
    "classification",
    "embedding",
    "generic",
    "multilabel",
    "regression",
    "segmentation",
    "task_named",
    "tokens",
]
