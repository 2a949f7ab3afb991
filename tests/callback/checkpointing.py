"""A best checkpoint that is not the last."""

from lightning.pytorch.callbacks import (
    ModelCheckpoint,
)


def earliest(**options):
    """Keeps the first epoch as the best, so that it differs from the last."""
    return ModelCheckpoint(monitor="epoch", mode="min", **options)
