"""A new task is one class, and nothing else in the package has to know of it."""

import pytest
import torch

from lightning_ood import functional as F
from lightning_ood.tasks import TASKS
from lightning_ood.tasks.regression import Regression
from tests.networks import network, plain, run
from tests.support import TEST

LEVELS = torch.tensor([0.1, 0.5, 0.9])


@pytest.fixture
def quantiles():
    class Quantiles(Regression):
        name = "quantiles"

        def matches(self, clues):
            return (clues.width, clues.outputs) == (1, len(LEVELS)) and not clues.whole

        def target_widths(self, outputs):
            return (1,)

        def loss(self, rows, targets):
            errors = targets.values - rows.means
            return torch.maximum(LEVELS * errors, (LEVELS - 1) * errors).mean(1)

    yield
    del TASKS["quantiles"]


@pytest.mark.usefixtures("quantiles")
def test_it_is_inferred_fitted_judged_and_served():
    model = network(plain)
    ood, logged = run(model, lambda x, y: (x[:, 0],))
    errors = TEST[0][:, :1] - model(TEST[0]).detach()
    pinball = (errors * (LEVELS - (errors < 0).float())).mean(1)
    assert ood.suite.task == "quantiles"
    expected = F.aurc(ood.scores["id"]["combined"], pinball).item()
    assert logged["id/combined/aurc"] == pytest.approx(expected, rel=1e-4)
