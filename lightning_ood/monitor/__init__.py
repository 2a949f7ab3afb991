"""Watching a stream of p-values for a lasting change."""

from lightning_ood.monitor.monitor import DriftMonitor

__all__ = ["DriftMonitor"]
