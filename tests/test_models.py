"""Every kind of model, through a real Trainer."""

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from scipy import stats
from sklearn.metrics import roc_auc_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from lightning_ood import DetectorSuite, GuardedModel, OODCallback
from lightning_ood import functional as F
from tests.support import FAR, TEST, TRAIN, VAL, loader, trainer


class Wrapper(L.LightningModule):
    """`function(self, x)` over the given layers."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, x):
        return self.function(self, x)

    def test_step(self, batch):
        self(batch[0])


def body():
    return nn.Sequential(nn.Linear(8, 12), nn.ReLU())


def network(function, outputs=3, **layers):
    return Wrapper(function, body=body(), fc=nn.Linear(12, outputs), **layers)


def plain(m, x):
    return m.fc(m.body(x))


def run(model, targets=lambda x, y: (y,), inputs=lambda x: x, **options):
    """Fit on demand and test. Returns the callback and what it logged."""
    train, val, test = (loader(inputs(x), *targets(x, y)) for x, y in (TRAIN, VAL, TEST))
    ood = OODCallback(
        reference_data=train, calibration_data=val, ood_data={"far": inputs(FAR)}, **options
    )
    (logged,) = trainer(ood).test(model, test, verbose=False)
    p_value = GuardedModel(model, ood.suite, pool=options.get("pool"))(inputs(TEST[0])).p_value
    if not options.get("mc_dropout"):
        torch.testing.assert_close(p_value, ood.p_values["id"], rtol=0, atol=0.011)
    return ood, {key.removeprefix("ood_test/"): value for key, value in logged.items()}


@torch.no_grad()
def assert_features(ood, features, inputs=lambda x: x):
    expected = DetectorSuite(["knn"]).fit(features(inputs(TRAIN[0])))
    found = ood.scores["id"]["knn"]
    torch.testing.assert_close(
        found, expected.score(features(inputs(TEST[0])))["knn"], atol=1e-4, rtol=0
    )


def assert_close(found, expected):
    torch.testing.assert_close(found, expected.detach(), atol=1e-4, rtol=1e-4)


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
    with pytest.raises(ValueError, match=r"\['body.0', 'fc'\].*head="):
        run(model)
    ood, _ = run(model, head="fc", detectors=["energy", "fdbd"])
    expected = -model(TEST[0]).logsumexp(1)
    assert_close(ood.scores["id"]["energy"], expected)
    assert_close(ood.suite.score(model.body(TEST[0]))["energy"], expected)


def test_two_averaged_heads_are_not_guessed_at():
    model = network(lambda m, x: (plain(m, x) + m.other(m.body(x))) / 2, other=nn.Linear(12, 3))
    with pytest.raises(ValueError, match="head="):
        run(model)
    ood, _ = run(model, head="fc", detectors=["energy"])
    assert_close(ood.scores["id"]["energy"], -model(TEST[0]).logsumexp(1))


def test_a_layer_is_copied_before_an_in_place_relu():
    model = Wrapper(plain, body=nn.Sequential(nn.Linear(8, 12), nn.ReLU(True)), fc=nn.Linear(12, 3))
    assert_features(run(model, layer="body.0")[0], model.body[0])


def test_shared_layers():
    model = Wrapper(lambda m, x: m.fc(m.fc(x).relu()), fc=nn.Linear(8, 8))
    assert_features(run(model)[0], lambda x: model.fc(x).relu())
    with pytest.raises(ValueError, match="ran 2 times"):
        run(model, layer="fc")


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


def test_point_regression_with_rescaled_outputs():
    model = network(lambda m, x: 400 + 20 * plain(m, x)[:, 0], 1)
    ood, logged = run(model, lambda x, y: (400 + x[:, :1],))
    errors = (model(TEST[0]) - 400 - TEST[0][:, 0]).square()
    assert logged["id/combined/aurc"] == pytest.approx(
        F.aurc(ood.scores["id"]["combined"], errors).item(), rel=1e-4
    )
    assert logged["far/combined/auroc"] > 0.9
    assert len(ood.profile.classes) == 1


@pytest.mark.parametrize(
    "output",
    [
        lambda mean, log_var: (mean, log_var.exp()),
        lambda mean, log_var: {"mean": mean, "log_var": log_var},
        lambda mean, log_var: torch.distributions.Normal(mean, (log_var / 2).exp()),
    ],
)
def test_regression_with_a_variance(output):
    model = network(lambda m, x: output(*plain(m, x).unbind(1)), 2)
    _, logged = run(model, lambda x, y: (x[:, 0],))
    mean, log_var = plain(model, TEST[0]).detach().numpy().T
    normal = stats.norm(mean, np.exp(log_var / 2))
    assert logged["id/entropy"] == pytest.approx(normal.entropy().mean(), rel=1e-4)
    typicality = abs((-normal.logpdf(TEST[0][:, 0]) - normal.entropy()).mean())
    assert logged["id/typicality"] == pytest.approx(typicality, rel=1e-4)
    assert {"far/entropy", "far/entropy/auroc"} <= logged.keys()


def test_an_output_that_forward_reshapes_is_served_only_with_that_step():
    def adapt(output):
        return output[:, 0], output[:, 1].exp()

    model, data = network(plain, 2), loader(TRAIN[0], TRAIN[0][:, 0])
    ood = OODCallback(
        ["entropy"],
        reference_data=data,
        calibration_data=data,
        forward=lambda m, batch: adapt(m(batch[0])),
    )
    trainer(ood).test(model, loader(TEST[0], TEST[0][:, 0]))
    with pytest.raises(ValueError, match="adapt="):
        GuardedModel(model, ood.suite)
    assert_close(GuardedModel(model, ood.suite, adapt=adapt)(TEST[0]).p_value, ood.p_values["id"])


def test_a_log_variance_is_not_taken_for_a_variance():
    model = network(lambda m, x: plain(m, x).unbind(1), 2)
    model.fc.bias.data += 100
    with pytest.raises(ValueError, match="not a variance"):
        run(model, lambda x, y: (x[:, 0],))


@pytest.mark.parametrize(
    ("combine", "options"),
    [
        (lambda logits: logits, {}),
        (lambda logits: logits.softmax(2).mean(0), {"head": "members.*.1"}),
    ],
)
def test_deep_ensemble(combine, options):
    members = nn.ModuleList(nn.Sequential(body(), nn.Linear(12, 3)) for _ in range(4))
    model = Wrapper(
        lambda m, x: combine(torch.stack([each(x) for each in m.members])), members=members
    )
    ood, _ = run(model, **options)
    expected = F.ensemble_uncertainty(logits=torch.stack([each(TEST[0]) for each in members]))
    assert_close(ood.scores["id"]["mutual_information"], expected.epistemic)
    assert_features(ood, lambda x: torch.cat([each[0](x) for each in members], 1))


def test_ensemble_of_regressors():
    members = nn.ModuleList(nn.Sequential(body(), nn.Linear(12, 1)) for _ in range(3))
    model = Wrapper(
        lambda m, x: torch.stack([each(x)[:, 0] for each in m.members]), members=members
    )
    ood, _ = run(model, lambda x, y: (x[:, 0],))
    assert_close(ood.scores["id"]["mutual_information"], model(TEST[0]).var(0, correction=0))


def test_an_averaged_ensemble_is_judged_on_the_output_that_it_returns():
    members = nn.ModuleList(nn.Sequential(body(), nn.Linear(12, 1)) for _ in range(3))
    model = Wrapper(lambda m, x: 9 * sum(each(x) for each in m.members), members=members)
    ood, logged = run(model, lambda x, y: (x[:, :1],), head="members.*.1")
    expected = F.aurc(ood.scores["id"]["combined"], (model(TEST[0]) - TEST[0][:, :1]).square())
    assert logged["id/combined/aurc"] == pytest.approx(expected.item(), rel=1e-4)
    assert "mutual_information" in ood.scores["id"]


@pytest.mark.parametrize("link", [lambda logit: logit, torch.sigmoid])
def test_small_logits_are_not_taken_for_probabilities(link):
    model = network(lambda m, x: link(0.5 + 0.01 * plain(m, x)), 1)
    ood, _ = run(model, lambda x, y: (y > 0,), layer="body", detectors=["msp"])
    assert_close(ood.scores["id"]["msp"], -(0.5 + 0.01 * plain(model, TEST[0]))[:, 0].sigmoid())


def test_mc_dropout():
    model = network(lambda m, x: m.fc(m.dropout(m.body(x))), dropout=nn.Dropout())
    ood, _ = run(model, mc_dropout=200)
    assert_features(ood, model.body)
    draws = torch.stack([model.train()(TEST[0]) for _ in range(2000)])
    ratio = ood.scores["id"]["mutual_information"] / F.ensemble_uncertainty(logits=draws).epistemic
    assert ratio.mean() == pytest.approx(1, abs=0.05)
    assert len(ood.scores["id"]["mutual_information"].unique()) == 77


def test_encoder_without_labels_or_head():
    model = Wrapper(lambda m, x: m.body(x), body=body())
    ood, logged = run(model, lambda x, y: ())
    assert_features(ood, model.body)
    assert logged["far/combined/auroc"] > 0.9 > logged["far/creds"]
    projected = network(plain, 6)
    assert_features(run(projected, lambda x, y: (x,), task="embedding")[0], projected)
    autoencoder = network(plain, 8)
    assert_features(run(autoencoder, lambda x, y: (), layer="body")[0], autoencoder.body)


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
def test_an_unclear_task_is_asked_for(outputs, targets):
    with pytest.raises(ValueError, match="task="):
        run(network(plain, outputs), targets)


def test_a_task_that_later_batches_contradict_is_asked_for():
    def targets(x, y):
        return (torch.eye(3)[y].index_fill(0, torch.tensor([60]), 1),)

    with pytest.raises(ValueError, match="task="):
        run(network(plain), targets)


def test_a_mask_is_not_taken_for_the_labels():
    with pytest.raises(ValueError, match="get_labels="):
        run(network(plain, 8), lambda x, y: (torch.ones_like(x), y))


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


@pytest.mark.parametrize("stride", [1, 2])
def test_segmentation(stride):
    def images(count, anomalies):
        x, y = torch.randn(count, 3, 8, 8), torch.randint(4, (count, 8, 8))
        y[:, 0] = 255
        x[:anomalies, :, 4:], y[:anomalies, 4:] = 0.1 * x[:anomalies, :, 4:], 9
        return x, y

    model = Wrapper(lambda m, x: {"out": m.conv(x)}, conv=nn.Conv2d(3, 4, 1, stride))
    (x, y), flat, board = images(20, 7), 0.3 * torch.randn(5, 3, 8, 8), TensorBoardLogger("board")
    data = {"reference_data": loader(*images(40, 40)), "calibration_data": loader(*images(30, 5))}
    ood = OODCallback(ood_label=9, ood_data={"flat": flat}, **data)
    (logged,) = trainer(ood, logger=board).test(model, loader(x, y, batch_size=6))
    scores = -nn.functional.interpolate(model(x)["out"], 8, mode="bilinear").amax(1).detach()
    expected = roc_auc_score(y[y != 255] == 9, scores[y != 255])
    assert logged["ood_test/unknown/max_logit/auroc"] == pytest.approx(expected, abs=1e-4)
    inside, outside = scores[y < 4], -model(flat)["out"].amax(1).flatten().detach()
    expected = roc_auc_score([0] * len(inside) + [1] * len(outside), torch.cat([inside, outside]))
    assert logged["ood_test/flat/max_logit/auroc"] == pytest.approx(expected, abs=1e-4)
    assert len(ood.suite.calibration["combined"]) == 25
    assert ood.suite.score(logits=model(x)["out"])["combined"].shape == (
        20,
        8 // stride,
        8 // stride,
    )
    assert_close(GuardedModel(model, ood.suite)(x).p_value, ood.p_values["id"])
    assert "ood_test/id/score_maps" in EventAccumulator(board.log_dir).Reload().Tags()["images"]


def test_a_pixel_of_no_class_is_named():
    x, y = torch.randn(20, 3, 8, 8), torch.randint(4, (20, 8, 8))
    model = Wrapper(lambda m, x: m.conv(x), conv=nn.Conv2d(3, 4, 1))
    y[17, 2, 3] = 7
    with pytest.raises(ValueError, match="one reads as 7"):
        trainer(OODCallback(reference_data=loader(x[:9], y[:9]))).test(model, loader(x, y))


class Twice(Wrapper):
    """Its step gives no usable recording, so the callback runs the model itself."""

    def test_step(self, batch):
        self(batch[0]) + self(-batch[0])


@pytest.mark.parametrize("kind", ["plain", "twice", "dropout"])
def test_no_value_is_read_between_batches(kind):
    """On a GPU each read would be a wait."""

    class Marked(OODCallback):
        def on_test_batch_start(self, trainer, module, batch, index):
            if index == 1:
                profiler.start()
            super().on_test_batch_start(trainer, module, batch, index)

        def on_test_epoch_end(self, *arguments):
            profiler.stop()
            super().on_test_epoch_end(*arguments)

    layers = {"body": body().extend([nn.BatchNorm1d(12), nn.Dropout()]), "fc": nn.Linear(12, 3)}
    model, data = (Twice if kind == "twice" else Wrapper)(plain, **layers), loader(*TRAIN)
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
    trainer(Marked(reference_data=data, mc_dropout=3 * (kind == "dropout"))).test(model, data)
    ran = {event.name for event in profiler.events() if not event.cpu_parent}
    assert "aten::clone" in ran
    assert not ran & {"aten::item", "aten::is_nonzero", "aten::equal", "aten::nonzero"}


def test_passes_of_our_own_leave_every_kind_of_buffer_as_it_was():
    def counting(m, x):
        m.calls += 1
        m.total = m.total + len(x)
        return plain(m, (m.mixing @ x.T).T * m.ones)

    model = Twice(counting, body=body(), fc=nn.Linear(12, 3))
    for name in ("calls", "total"):
        model.register_buffer(name, torch.zeros(()), persistent=False)
    model.register_buffer("mixing", torch.eye(8).to_sparse())
    model.register_buffer("ones", torch.ones(1).expand(8))
    trainer(OODCallback(reference_data=loader(*TRAIN))).test(model, loader(*TEST))
    assert (model.calls, model.total) == (2 * len(loader(*TEST)), 2 * len(TEST[0]))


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
