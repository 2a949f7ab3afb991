"""The Lightning callback. Nothing outside this package imports Lightning."""

from lightning_ood.callback.callback import OODCallback

__all__ = ["OODCallback"]
