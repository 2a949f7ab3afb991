"""Maps, sequences and their padding."""

import lightning as L
import pytest
import torch
from scipy.ndimage import gaussian_filter
from torch import nn
from torch.utils.data import DataLoader

from lightning_ood import DetectorSuite, GuardedModel, OODCallback
from lightning_ood.model.pooling import describe_image
from tests.networks import Wrapper, assert_close, assert_features, body, run
from tests.support import trainer


@pytest.mark.parametrize(
    ("layer", "shape", "pooled"),
    [
        (nn.Conv2d(2, 5, 1), (2, 2, 2), lambda maps: maps.mean((2, 3))),
        (nn.Conv1d(2, 5, 1), (2, 4), lambda maps: maps.mean(2)),
        (nn.Linear(2, 5), (2, 2, 2), lambda maps: maps.mean((1, 2))),
        (nn.LSTM(2, 5, batch_first=True), (4, 2), lambda output: output[0].mean(1)),
    ],
)
def test_maps_and_sequences_are_pooled_over_the_right_axes(layer, shape, pooled):
    def inputs(x):
        return x.view(-1, *shape)

    model = Wrapper(lambda m, x: 2 * pooled(m.layer(x))[:, :3], layer=layer)
    assert_features(run(model, inputs=inputs, layer="layer")[0], lambda x: pooled(layer(x)), inputs)


@pytest.mark.parametrize(("pool", "token"), [("first", 0), (lambda tokens: tokens[:, -1], -1)])
def test_other_pooling(pool, token):
    model = Wrapper(
        lambda m, x: m.fc(m.tokens(x.view(-1, 4, 2)).amax(1)),
        tokens=nn.Linear(2, 5),
        fc=nn.Linear(5, 3),
    )
    ood, _ = run(model, layer="tokens", pool=pool)
    assert_features(ood, lambda x: model.tokens(x.view(-1, 4, 2))[:, token])


@pytest.mark.parametrize("layer", [None, "model.distilbert"])
def test_hugging_face_classifier_ignores_padding(layer):
    from transformers import DistilBertConfig, DistilBertForSequenceClassification

    class Text(L.LightningModule):
        def __init__(self):
            super().__init__()
            sizes = {"vocab_size": 50, "dim": 16, "n_layers": 1, "n_heads": 2, "hidden_dim": 16}
            self.model = DistilBertForSequenceClassification(
                DistilBertConfig(num_labels=3, **sizes)
            )

        def forward(self, **inputs):
            return self.model(**inputs)

        def test_step(self, batch):
            return self.model(**batch).loss

    def collate(rows):
        ids = nn.utils.rnn.pad_sequence(rows, batch_first=True)
        return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids[:, 0] % 3}

    model, found = Text(), []
    texts = [torch.randint(1, 50, (length,)) for length in torch.randint(2, 12, (120,))]
    for size in (1, 16):
        train, test = (
            DataLoader(part, size, collate_fn=collate) for part in (texts[:90], texts[90:])
        )
        ood = OODCallback(
            ["knn", "energy"], reference_data=train, calibration_data=test, layer=layer
        )
        trainer(ood).test(model, test, verbose=False)
        found.append(ood.scores["id"])
    batch = collate(texts[90:])
    for name in ("knn", "energy"):
        assert_close(found[0][name], found[1][name])
    assert_close(found[1]["energy"], -model.eval()(**batch).logits.logsumexp(1))
    assert_close(GuardedModel(model, ood.suite)(**batch).p_value, ood.p_values["id"])


@pytest.mark.parametrize(
    ("name", "marks_real"),
    [("attention_mask", True), ("src_key_padding_mask", False), ("mask", True), ("mask", False)],
)
def test_a_mask_of_either_kind_keeps_padding_out(name, marks_real):
    model = Wrapper(lambda m, x: m.body(x), body=body())
    tokens = torch.randn(60, 5, 8)
    real = torch.arange(5) < torch.randint(1, 6, (60, 1))
    data = DataLoader(
        [{"x": x, name: each == marks_real} for x, each in zip(tokens, real, strict=True)], 16
    )
    model.test_step = lambda batch: model(batch["x"])
    ood = OODCallback(["mahalanobis"], reference_data=data)
    trainer(ood).test(model, data, verbose=False)
    pooled = (model(tokens) * real[..., None]).sum(1) / real.sum(1, keepdim=True)
    assert_close(
        ood.scores["id"]["mahalanobis"],
        DetectorSuite(["mahalanobis"]).fit(pooled).score(pooled)["mahalanobis"],
    )


def test_the_bands_of_a_large_image_show_the_texture_of_all_of_it():
    noise = torch.randn(4, 3, 225, 160, generator=torch.Generator().manual_seed(0))
    images = torch.tensor(gaussian_filter(noise, (0, 0, 1, 0.5))) + torch.arange(3.0)[:, None, None]
    grey = images.mean(1)
    steps = [grey.diff(order, axis).flatten(1) for axis in (1, 2) for order in (1, 2, 3)]
    sizes = [grey.flatten(1).std(1), *(each.square().mean(1).sqrt() for each in steps)]
    sizes += [each.abs().mean(1) for each in steps]
    expected = torch.cat([images.mean((2, 3)), torch.stack(sizes, 1).log()], 1)
    torch.testing.assert_close(describe_image(images), expected, atol=0.06, rtol=0)
