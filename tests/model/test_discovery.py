"""Finding the head and the features."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from lightning_ood import GuardedModel, OODCallback
from lightning_ood.model.trace import LinearCall
from tests.networks import Wrapper, assert_close, assert_features, body, network, plain, run
from tests.support import TEST, TRAIN, OnAppleGPU, trainer


@pytest.mark.parametrize(
    "output",
    [
        lambda logits, z: logits.softmax(1),
        lambda logits, z: logits.log_softmax(1),
        lambda logits, z: {"z": z, "logits": logits},
        lambda logits, z: (z, logits),
    ],
)
def test_the_head_is_the_one_whose_result_is_returned(output):
    def forward(m, x):
        z = m.body(x)
        logits = m.fc(z)
        m.projector(z)
        return output(logits, z)

    model = network(forward, projector=nn.Linear(12, 3))
    ood, _ = run(model, detectors=["knn", "energy"])
    assert_close(ood.scores["id"]["energy"], -plain(model, TEST[0]).logsumexp(1))


def test_a_head_whose_result_the_model_scales():
    model = Wrapper(lambda m, x: 16 * plain(m, x), body=body(), fc=nn.Linear(12, 3, bias=False))
    assert_features(run(model)[0], model.body)
    ood, _ = run(model, head="fc", detectors=["energy", "fdbd"])
    expected = -model(TEST[0]).logsumexp(1)
    assert_close(ood.scores["id"]["energy"], expected)
    assert_close(ood.suite.score(model.body(TEST[0]))["energy"], expected)


def test_two_averaged_heads_are_scored_by_the_real_logits():
    model = network(lambda m, x: (plain(m, x) + m.other(m.body(x))) / 2, other=nn.Linear(12, 3))
    for head in None, "fc":
        ood, _ = run(model, head=head, detectors=["energy"])
        assert_close(ood.scores["id"]["energy"], -model(TEST[0]).logsumexp(1))


def test_a_layer_is_copied_before_an_in_place_relu():
    model = Wrapper(plain, body=nn.Sequential(nn.Linear(8, 12), nn.ReLU(True)), fc=nn.Linear(12, 3))
    assert_features(run(model, layer="body.0")[0], model.body[0])


def test_shared_layers():
    model = Wrapper(lambda m, x: m.fc(m.fc(x).relu()), fc=nn.Linear(8, 8))
    assert_features(run(model)[0], lambda x: model.fc(x).relu())
    with pytest.raises(ValueError, match="ran 2 times"):
        run(model, layer="fc")


def test_mapping_batch_with_its_own_keys():
    class Keyed(Wrapper):
        def test_step(self, batch):
            self(batch["image"])

    model = Keyed(plain, body=body(), fc=nn.Linear(12, 3))
    train, test = (
        [{"id": n, "image": x, "label": y} for n, (x, y) in enumerate(zip(*part, strict=True))]
        for part in (TRAIN, TEST)
    )
    ood = OODCallback(reference_data=DataLoader(train, 32))
    assert "ood_test/id/combined/aurc" in trainer(ood).test(model, DataLoader(test, 32))[0]
    assert_features(ood, model.body)


def test_checkpointed_attention_is_not_taken_for_the_head():
    def encode(m, x):
        tokens = x.view(-1, 2, 4)
        return m.attention(tokens, tokens, tokens)[0].flatten(1)

    model = Wrapper(
        lambda m, x: m.fc(checkpoint(encode, m, x, use_reentrant=False)),
        attention=nn.MultiheadAttention(4, 2, batch_first=True),
        fc=nn.Linear(8, 3),
    )
    assert_features(run(model)[0], lambda x: encode(model, x))


def test_a_regressors_output_on_an_apple_gpu_is_compared_on_the_cpu():
    result = torch.randn(9, 2)
    call = LinearCall("fc", 0, result, result.as_subclass(OnAppleGPU))
    assert call.holds((3 * result[:, 1] + 4).as_subclass(OnAppleGPU), rescaled=True)


def test_labels_that_come_first_in_a_dict_are_still_kept_from_the_scores():
    class Conditioned(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = torch.nn.Linear(8, 3)

        def forward(self, batch):
            return self.fc(batch["x"] + batch["label"][:, None])

    data = [{"label": TRAIN[1], "x": TRAIN[0]}]
    with pytest.raises(ValueError, match="seems to be the labels"):
        GuardedModel.fit(Conditioned(), data, data)
