"""Each guess about a batch or an output is checked against what the user's own step does."""

from copy import deepcopy

import lightning as L
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss, normalize, one_hot
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader
from torchmetrics.functional.classification import multiclass_f1_score

from lightning_ood import DetectorSuite, GuardedModel, OODCallback
from lightning_ood import functional as F
from tests.networks import Wrapper, assert_close, network, plain, run
from tests.support import FAR, TEST, TRAIN, VAL, Model, blobs, fit, hooks_on, loader, trainer


@pytest.mark.parametrize(
    "run_model",
    [
        lambda m, x: (m(x / 5) + m(-x / 5)) / 2,
        lambda m, x: m(torch.cat([x, -x]) / 5)[: len(x)],
        lambda m, x: torch.compile(m.net, backend="eager")(x / 5),
    ],
)
def test_a_step_that_prepares_its_input_is_noticed_however_it_runs_the_model(run_model):
    class Normalising(Model):
        def loss(self, batch):
            return cross_entropy(run_model(self, batch[0]), batch[1])

    fitter, model = trainer(OODCallback()), Normalising()
    with pytest.raises(ValueError, match="other inputs"):
        fitter.fit(model, loader(*TRAIN), loader(*VAL))
    assert fitter.global_step == 0
    assert not hooks_on(model)


class Averaging(Model):
    """It trains one network, and validates a slow average of it."""

    def __init__(self):
        super().__init__()
        self.ema = AveragedModel(self.net, avg_fn=lambda old, new, _: 0.9 * old + 0.1 * new)

    def on_train_batch_end(self, *_):
        self.ema.update_parameters(self.net)

    def validation_step(self, batch):
        self.log("loss", cross_entropy(self.ema(batch[0]), batch[1]))

    def test_step(self, batch):
        self.ema.module(batch[0])


@pytest.mark.parametrize("sanity_steps", [0, 2])
def test_the_weights_that_are_validated_are_the_ones_guarded(sanity_steps):
    ood = OODCallback(["energy", "knn"])
    _, model = fit(ood, model=Averaging(), num_sanity_val_steps=sanity_steps)
    expected = model.eval().ema(TEST[0])
    assert not torch.allclose(expected, model(TEST[0]), atol=0.1)
    output, p_value, _ = GuardedModel(model, ood.suite)(TEST[0])
    assert output.equal(expected)
    trainer(later := OODCallback()).test(model, loader(*TEST))
    assert_close(later.scores["id"]["energy"], -expected.logsumexp(1))
    assert_close(later.p_values["id"], p_value)


def test_a_copy_that_shows_only_after_the_fit_is_named():
    data = {"reference_data": loader(*TRAIN), "calibration_data": loader(*VAL)}
    model = Averaging().eval()
    nn.init.normal_(model.ema.module[-1].weight)
    suite = GuardedModel.fit(model, *data.values()).suite
    with pytest.raises(ValueError, match=r"The step runs 'ema\.module'"):
        trainer(OODCallback(suite=suite)).test(model, loader(*TEST))
    for forward in None, lambda module, batch: module.ema.module(batch[0]):
        trainer(ood := OODCallback(**data, forward=forward)).test(model, loader(*TEST))
        assert GuardedModel(model, ood.suite)(FAR).output.equal(model.ema(FAR))


class ArcFace(Model):
    def __init__(self):
        super().__init__(nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 6)))
        self.centres = nn.Parameter(torch.randn(3, 6))

    def forward(self, x, y=None):
        cosines = normalize(self.net(x)) @ normalize(self.centres).T
        return 10 * (cosines if y is None else cosines - 0.5 * one_hot(y, 3))

    def loss(self, batch):
        return cross_entropy(self(*batch), batch[1])

    def test_step(self, batch):
        self.loss(batch)


def test_labels_that_the_step_gives_the_model_reach_no_score():
    ood = OODCallback(["energy", "knn"], layer="net")
    fitter, model = fit(ood, model=ArcFace())
    fitter.test(model, loader(*TEST))
    assert_close(ood.scores["id"]["energy"], -model(TEST[0]).logsumexp(1))


def test_nor_do_labels_that_forward_gives_it():
    with pytest.raises(ValueError, match="seems to be the labels"):
        fit(OODCallback(layer="net", forward=lambda m, batch: m(*batch)), model=ArcFace())


class Mixed(Model):
    """Its batches are (numbers, category, label)."""

    def __init__(self, uses_category):
        super().__init__()
        self.kinds, self.uses_category = nn.Embedding(3, 8), uses_category

    def forward(self, x, kind=None):
        return self.net(x if kind is None else x + self.kinds(kind))

    def loss(self, batch):
        return cross_entropy(self(*batch[: 1 + self.uses_category]), batch[2])

    def test_step(self, batch):
        self.loss(batch)


@pytest.mark.parametrize("uses_category", [False, True])
def test_the_labels_are_the_item_that_the_loss_takes(uses_category):
    train, val = (loader(x, torch.randint(3, y.shape), y) for x, y in (TRAIN, VAL))
    ood, model = OODCallback(), Mixed(uses_category)
    (fitter := trainer(ood)).fit(model, train, val)
    wrong = model.eval()(*val.dataset.tensors[: 1 + uses_category]).argmax(1) != VAL[1]
    expected = F.aurc(ood.scores["id"]["combined"], wrong).item()
    assert fitter.callback_metrics["ood_val/id/combined/aurc"] == pytest.approx(expected, abs=1e-6)


def test_further_items_beside_the_labels_are_no_trouble():
    class Weighted(Model):
        def loss(self, batch):
            return (cross_entropy(self(batch[0]), batch[1], reduction="none") * batch[2]).mean()

    fitter = trainer(OODCallback())
    fitter.fit(Weighted(), *(loader(x, y, torch.rand(len(y))) for x, y in (TRAIN, VAL)))
    assert "ood_val/id/combined/aurc" in fitter.callback_metrics


def test_nor_are_steps_that_only_keep_metrics_or_predictions():
    class Keeping(Model):
        def test_step(self, batch):
            x, y, index = batch
            kept[index] = logits = self(x)
            multiclass_f1_score(logits, y, 3)

    kept, data = torch.zeros(77, 3), loader(*TEST, torch.arange(77))
    (logged,) = trainer(OODCallback(reference_data=loader(*TRAIN))).test(Keeping(), data)
    assert "ood_test/id/combined/aurc" in logged


class Scaling(Model):
    def __init__(self, loss):
        super().__init__(nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1)))
        self.loss = lambda batch: loss(self(batch[0]).squeeze(1), batch[1])


def prices(data):
    return loader(data[0], 450 + 17 * data[0][:, 0])


@pytest.mark.parametrize(
    "loss",
    [
        lambda out, y: mse_loss(out, (y - 450) / 17),
        lambda out, y: mse_loss(450 + 17 * out, y),
        lambda out, y: (out - y.log()).square().mean(),
    ],
)
def test_targets_in_other_units_than_the_output_give_no_selective_risk(loss):
    fitter, model = trainer(OODCallback()), Scaling(loss)
    with pytest.warns(UserWarning, match="get_labels="):
        fitter.fit(model, prices(TRAIN), prices(VAL))
    assert "ood_val/id/combined/aurc" not in fitter.callback_metrics
    with pytest.warns(UserWarning, match="get_labels="):
        (logged,) = trainer(OODCallback()).test(model, prices(TEST))
    assert "ood_test/id/combined/aurc" not in logged


@pytest.mark.parametrize(
    ("loss", "get_labels"),
    [
        (mse_loss, None),
        (lambda out, y: -torch.distributions.Normal(out, 1).log_prob(y).mean(), None),
        (lambda out, y: mse_loss(out, (y - 450) / 17), lambda batch: (batch[1] - 450) / 17),
    ],
)
def test_targets_in_the_outputs_units_give_it(loss, get_labels):
    ood, model = OODCallback(get_labels=get_labels), Scaling(loss)
    (fitter := trainer(ood)).fit(model, prices(TRAIN), prices(VAL))
    targets = (get_labels or (lambda batch: batch[1]))(prices(VAL).dataset.tensors)
    expected = F.aurc(ood.scores["id"]["combined"], (model(VAL[0])[:, 0] - targets).square())
    assert fitter.callback_metrics["ood_val/id/combined/aurc"] == pytest.approx(
        expected.item(), rel=1e-4
    )


def test_classes_that_the_step_renumbers_give_no_selective_risk():
    class Reversing(Model):
        def loss(self, batch):
            return cross_entropy(self(batch[0]), 2 - batch[1])

    with pytest.warns(UserWarning, match="get_labels="):
        fitter, _ = fit(OODCallback(), model=Reversing())
    assert "ood_val/id/combined/aurc" not in fitter.callback_metrics


def test_an_embedding_is_not_taken_for_logits():
    class Contrastive(Model):
        def loss(self, batch):
            z, same = self(batch[0]), batch[1] == batch[1][:, None]
            distances = torch.cdist(z, z)
            return distances[same].mean() + (3 - distances[~same]).relu().mean()

    net = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 128))
    ood = OODCallback(ood_data={"far": FAR})
    fitter, model = fit(ood, model=Contrastive(net))
    assert ood.suite.task == "embedding"
    assert "ood_val/id/combined/aurc" not in fitter.callback_metrics
    assert fitter.callback_metrics["ood_val/far/combined/auroc"] > 0.9
    expected = DetectorSuite(["knn"]).fit(model(TRAIN[0])).score(model(FAR))
    assert_close(ood.scores["far"]["knn"], expected["knn"])


class Reading(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.letters = nn.EmbeddingBag(128, 6)

    def forward(self, texts):
        return torch.cat([self.letters(torch.tensor([list(text.encode())])) for text in texts])

    def test_step(self, batch):
        self(batch)


@pytest.mark.parametrize("form", [lambda texts: DataLoader(texts, 32), lambda texts: texts])
def test_each_text_gets_a_score(form):
    train, test, far = ([f"{word} number {n * n}" for n in range(96)] for word in "abX")
    ood = OODCallback(["knn"], reference_data=form(train), ood_data={"far": form(far)})
    trainer(ood).test(model := Reading(), DataLoader(test, 32))
    suite = DetectorSuite(["knn"]).fit(model(train))
    for name, texts in (("id", test), ("far", far)):
        assert_close(ood.scores[name]["knn"], suite.score(model(texts))["knn"])


def test_a_model_that_gives_other_rows_than_the_batch_has_is_refused():
    model = network(lambda m, x: plain(m, x.repeat(3, 1)))
    with pytest.raises(ValueError, match="96 rows for a batch of 32"):
        run(model, lambda x, y: (), task="multiclass")


@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize("batch_size", [1, 50])
def test_a_model_that_squeezes_a_single_row_away(outputs, batch_size):
    model = Wrapper(
        lambda m, x: m.fc(m.hidden(m.pool(m.conv(x.view(-1, 2, 2, 2))).squeeze())).squeeze(),
        conv=nn.Conv2d(2, 5, 1),
        pool=nn.AdaptiveAvgPool2d(1),
        hidden=nn.Sequential(nn.Linear(5, 6), nn.ReLU(), nn.Linear(6, 6)),
        fc=nn.Linear(6, outputs),
    )

    def data(count, seed):
        x, y = blobs(count, seed)
        return loader(x, y if outputs > 1 else 9 + x[:, 0], batch_size=batch_size)

    ood = OODCallback(reference_data=data(101, 0), calibration_data=data(51, 1))
    trainer(ood).test(model, test := data(51, 2))
    guard, x = GuardedModel(deepcopy(model), ood.suite), test.dataset.tensors[0]
    assert_close(guard(x).p_value, ood.p_values["id"])
    assert_close(guard(x[:1]).p_value, ood.p_values["id"][:1])


def test_dropout_that_never_runs_is_refused():
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.dropout = nn.Dropout(0.5)

        def forward(self, x):
            tokens, rate = x.view(-1, 2, 4), self.dropout.p * self.training
            attend = nn.functional.scaled_dot_product_attention
            return attend(tokens, tokens, tokens, dropout_p=rate).flatten(1)

    model = network(lambda m, x: plain(m, m.attention(x)), attention=Attention())
    with pytest.raises(ValueError, match="same result on every draw"):
        run(model, mc_dropout=20)
