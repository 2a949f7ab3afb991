import pytest
import torch
from torch import nn

from lightning_ood import functional as F
from tests.networks import assert_close, network, plain, run
from tests.support import TEST


def test_soft_labels_count_as_their_argmax():
    model = network(plain)
    soft, _ = run(model, lambda x, y: (0.1 + 0.7 * torch.eye(3)[y],))
    torch.testing.assert_close(soft.scores, run(model)[0].scores)


def test_labels_that_index_no_logit_still_fit():
    model = network(plain)
    with pytest.warns(UserWarning, match="get_labels="):
        gaps, logged = run(model, lambda x, y: (10 * y + 10,))
    assert "id/combined/aurc" not in logged
    torch.testing.assert_close(gaps.scores, run(model)[0].scores)


@pytest.mark.parametrize("output", [lambda z: z, lambda z: z[:, 0].sigmoid()])
def test_binary(output):
    model = network(lambda m, x: output(plain(m, x)), 1)
    ood, logged = run(model, lambda x, y: ((y > 0).float(),), detectors=["msp", "nci"])
    logit = plain(model, TEST[0])[:, 0]
    assert_close(ood.scores["id"]["msp"], -logit.abs().sigmoid())
    wrong = (logit > 0) != (TEST[1] > 0)
    assert logged["id/combined/aurc"] == pytest.approx(
        F.aurc(ood.scores["id"]["combined"], wrong).item()
    )


def test_multilabel():
    model = network(plain)
    ood, logged = run(model, lambda x, y: ((x[:, :3] > 0).float(),))
    logits = model(TEST[0])
    assert_close(ood.scores["id"]["energy"], -nn.functional.softplus(logits).sum(1))
    hamming = ((logits > 0) != (TEST[0][:, :3] > 0)).float().mean(1)
    assert logged["id/combined/aurc"] == pytest.approx(
        F.aurc(ood.scores["id"]["combined"], hamming).item()
    )
    assert len(ood.profile.classes) == 1


def test_one_ignored_label_of_several_is_no_error_and_no_success():
    def labels(x, _):
        return ((x[:, :3] > 0).float().masked_fill(x[:, 3:6] > 4, -100),)

    model = network(plain)
    ood, logged = run(model, labels, task="multilabel")
    (given,) = labels(*TEST)
    wrong = ((model(TEST[0]) > 0) != (given == 1)) & (given != -100)
    expected = F.aurc(ood.scores["id"]["combined"], wrong.sum(1) / (given != -100).sum(1))
    assert (given == -100).any()
    assert logged["id/combined/aurc"] == pytest.approx(expected.item())


@pytest.mark.parametrize("link", [lambda logit: logit, torch.sigmoid])
def test_small_logits_are_not_taken_for_probabilities(link):
    model = network(lambda m, x: link(0.5 + 0.01 * plain(m, x)), 1)
    ood, _ = run(model, lambda x, y: (y > 0,), layer="body", detectors=["msp"])
    assert_close(ood.scores["id"]["msp"], -(0.5 + 0.01 * plain(model, TEST[0]))[:, 0].sigmoid())
