"""The kinds of model. Defining a subclass of `Task` registers it."""

from lightning_ood.tasks import classification, embedding, multilabel, regression, segmentation
from lightning_ood.tasks.base import TASKS, Task, task_named

__all__ = [
    "TASKS",
    "Task",
    "classification",
    "embedding",
    "multilabel",
    "regression",
    "segmentation",
    "task_named",
]
