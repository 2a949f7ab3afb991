"""An evaluation's results, and the ways to show them: as text, as figures and as a web page."""

from lightning_ood.report.report import Report

__all__ = ["Report"]
