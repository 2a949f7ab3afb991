import pickle

import pytest
import torch

from lightning_ood import DetectorSuite


def test_state_does_not_depend_on_the_batches():
    x, labels = torch.randn(10_000, 5), torch.randint(3, (10_000,))
    suites = [DetectorSuite(), DetectorSuite()]
    for suite, batches in zip(suites, (10, 1000), strict=True):
        for part in torch.arange(len(x)).chunk(batches):
            suite.update(x[part], labels[part])
        suite.fit()
    assert len(pickle.dumps(suites[0])) == pytest.approx(len(pickle.dumps(suites[1])), rel=0.01)
    torch.testing.assert_close(*(suite.score(x[:50] + 1) for suite in suites))
