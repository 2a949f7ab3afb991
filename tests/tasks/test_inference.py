"""A task that one batch leaves open is not guessed at."""

import pytest
import torch

from tests.networks import network, plain, run


@pytest.mark.parametrize(
    ("outputs", "targets"),
    [
        (3, lambda x, y: ()),
        (1, lambda x, y: (y,)),
        (1, lambda x, y: (x[:, 0].sigmoid(),)),
        (3, lambda x, y: (x[:, :3].sigmoid(),)),
        (2, lambda x, y: (x[:, 0],)),
    ],
)
def test_an_unclear_task_leaves_the_output_out(outputs, targets):
    with pytest.warns(UserWarning, match="task="):
        ood, logged = run(network(plain, outputs), targets)
    assert ood.suite.task == "generic"
    assert "id/combined/aurc" not in logged


def test_a_task_that_later_batches_contradict_is_asked_for():
    def targets(x, y):
        return (torch.eye(3)[y].index_fill(0, torch.tensor([60]), 1),)

    with pytest.raises(ValueError, match="task="):
        run(network(plain), targets)


def test_a_mask_is_not_taken_for_the_labels():
    with pytest.warns(UserWarning, match="does not know"):
        _, logged = run(network(plain, 8), lambda x, y: (torch.ones_like(x), y))
    assert "id/combined/aurc" not in logged
