"""Statistics that a user writes."""

from dataclasses import dataclass

import pytest
import torch

from lightning_ood import DetectorSuite
from lightning_ood.detectors import Detector
from lightning_ood.statistics import Statistic


class Total(Statistic):
    def __init__(self, option):
        self.option, self.total, self.device = option, torch.zeros(()), None

    def update(self, rows):
        x = rows.features
        self.total += (self.option(x) if callable(self.option) else x * self.option).sum()

    def merge(self, other):
        self.total += other.total
        self.device = other.device

    def to(self, device):
        self.device = device
        return super().to(device)


@dataclass(eq=False)
class TotalWithField(Total):
    option: object

    def __post_init__(self):
        Total.__init__(self, self.option)


class Keeper(Detector):
    def __init__(self, name, make):
        super().__init__(name=name)
        self.make = make

    def statistics(self):
        return {"statistic": self.make()}

    def fit(self, statistic):
        self.total, self.merged_from = statistic.total.clone(), statistic.device

    def score(self, rows):
        return rows.features.sum(1)


@pytest.mark.parametrize("kind", [Total, TotalWithField])
@pytest.mark.parametrize("option", [float, torch.tensor, lambda factor: lambda x: x * factor])
def test_two_of_a_kind_with_other_options_are_kept_apart(kind, option):
    detectors = [Keeper(str(n), lambda n=n: kind(option(n))) for n in (2, 3)]
    suite = DetectorSuite(detectors).fit(torch.ones(50, 2))
    assert [each.total for each in suite.detectors.values()] == [200, 300]


def test_a_merged_statistic_is_first_moved_to_this_suites_device():
    suites = [DetectorSuite([Keeper("own", lambda: Total(1))]) for _ in range(2)]
    for suite in suites:
        suite.update(torch.ones(50, 2))
    suites[0].merge(suites[1])
    assert suites[0].fit().detectors["own"].merged_from == torch.device("cpu")
    assert suites[1].fit().detectors["own"].merged_from is None
