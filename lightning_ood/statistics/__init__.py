"""Summaries of rows that stay bounded in size and merge exactly."""

from lightning_ood.statistics.base import Statistic
from lightning_ood.statistics.columns import ForEachView
from lightning_ood.statistics.moments import Moments
from lightning_ood.statistics.sampling import FeatureBank

__all__ = ["FeatureBank", "ForEachView", "Moments", "Statistic"]
