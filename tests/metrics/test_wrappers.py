"""Our Metrics inside torchmetrics' wrappers."""

import pytest
import torch
from torchmetrics.wrappers import BootStrapper, Running

import lightning_ood as ood
from tests.metrics.cases import CASES, IS_OOD, ROWS, SCORES, X, Y, assert_result
from tests.support import TRAIN


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("method", ["update", "forward"])
def test_running_gives_the_result_on_its_window(name, method):
    case = CASES[name]
    running = Running(case.make(), window=2)
    for _ in range(2):
        for start in range(0, ROWS, 15):
            getattr(running, method)(*case.arguments(slice(start, start + 15)))
            assert_result(running.compute(), case, slice(max(start - 15, 0), start + 15))
        running.reset()


def test_running_counts_a_kept_reference_once():
    running = Running(ood.Credibility(), window=2)
    running.update(*TRAIN, reference=True)
    expected = ood.CredibilityProfile.fit(*TRAIN).evaluate(X, Y).score.overall
    for _ in range(2):
        for rows in torch.arange(ROWS).chunk(2):
            running.update(X[rows], Y[rows])
        torch.testing.assert_close(running.compute(), expected)
        running.reset()


@pytest.mark.parametrize("name", ["auroc", "bounded", "precision", "fpr", "aurc"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_bootstrapper_takes_quantiles_of_either_precision(name, dtype):
    case, levels = CASES[name], torch.tensor([0.02, 0.98], dtype=dtype)
    metric = BootStrapper(case.make(), 50, quantile=levels)
    metric.update(*case.arguments(slice(None)))
    low, high = metric.compute()["quantile"]
    assert low <= case.function(*case.arguments(slice(None))) <= high


def test_bootstrapper_refuses_what_it_must_not_resample():
    with pytest.raises(ValueError, match="`ids`"):
        BootStrapper(ood.OODAUROC()).update(SCORES, IS_OOD, torch.arange(ROWS))
    density = BootStrapper(ood.KernelDensityScore())
    with pytest.raises(ValueError, match="`x_reference`"):
        density.update(X, TRAIN[0])
    density.update(X, TRAIN[0].numpy())
