"""An output that no task knows is no error."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, interpolate, mse_loss, normalize
from torch.utils.data import DataLoader

from lightning_ood import DetectorSuite, GuardedModel, OODCallback
from tests.modules import Stepping, mlp, train_and_test
from tests.networks import Wrapper, assert_close
from tests.support import FAR, TEST, TRAIN, VAL, loader, trainer

LEVELS = torch.tensor([0.1, 0.5, 0.9])


def pinball(predicted, targets):
    errors = targets[..., None] - predicted
    return torch.maximum(LEVELS * errors, (LEVELS - 1) * errors).mean()


def heads(*widths):
    return Wrapper(
        lambda m, x: tuple(head(m.trunk(x).relu()) for head in m.heads),
        trunk=nn.Linear(8, 16),
        heads=nn.ModuleList(nn.Linear(16, width) for width in widths),
    )


def mixture_loss(m, batch):
    weights, means, spreads = m.model(batch[0])
    each = torch.distributions.Normal(means, spreads.exp()).log_prob(batch[1][:, None])
    return -(weights.log_softmax(1) + each).logsumexp(1).mean()


def two_task_loss(m, batch):
    logits, number = m.model(batch[0])
    return cross_entropy(logits, batch[1]) + mse_loss(number[:, 0], batch[2])


def contrastive_loss(m, batch):
    first, second = (normalize(m.projector(m.encoder(view))) for view in batch)
    return cross_entropy(5 * first @ second.T, torch.arange(len(first)))


def as_series(x):
    return x.repeat(1, 2)[..., None]


KINDS = {
    "quantiles": lambda: (
        Stepping(lambda m, b: pinball(m.model(b[0]), b[1]), model=mlp(8, 3)),
        lambda x, y: (x, x[:, 0]),
    ),
    "quantiles of counts": lambda: (
        Stepping(lambda m, b: pinball(m.model(b[0]), b[1]), model=mlp(8, 3)),
        lambda x, y: (x, 10.0 * y),
    ),
    "mixture": lambda: (Stepping(mixture_loss, model=heads(3, 3, 3)), lambda x, y: (x, x[:, 0])),
    "two tasks": lambda: (Stepping(two_task_loss, model=heads(3, 1)), lambda x, y: (x, y, x[:, 0])),
    "autoencoder": lambda: (
        Stepping(
            lambda m, b: mse_loss(m.decoder(m.encoder(b[0])), b[0]),
            encoder=mlp(8, 3),
            decoder=mlp(3, 8),
        ),
        lambda x, y: (x, y),
    ),
    "contrastive": lambda: (
        Stepping(contrastive_loss, encoder=mlp(8, 12), projector=mlp(12, 6)),
        lambda x, y: (x, x + 0.3 * torch.randn_like(x)),
    ),
    "forecaster": lambda: (
        Stepping(
            lambda m, b: pinball(m.model(b[0]), b[1]),
            model=Wrapper(
                lambda m, x: m.fc(m.gru(x)[0][:, -1]).view(-1, 4, 3),
                gru=nn.GRU(1, 12, batch_first=True),
                fc=nn.Linear(12, 12),
            ),
        ),
        lambda x, y: (as_series(x), x[:, :4]),
    ),
}


def fitted(model, *data):
    with pytest.warns(UserWarning, match="does not know the model's output") as told:
        ood, logged = train_and_test(model, *data)
    (line,) = [str(each.message) for each in told if "lightning_ood" in str(each.message)]
    assert "\n" not in line
    assert "id/combined/aurc" not in logged
    return ood, logged


@pytest.mark.parametrize("kind", KINDS)
def test_each_input_is_scored_from_features_and_views(kind):
    model, items = KINDS[kind]()
    data = [loader(*items(*each)) for each in (TRAIN, VAL, TEST)]
    ood, logged = fitted(model, *data, items(FAR, torch.zeros(len(FAR)))[0])
    assert ood.suite.task == "generic"
    assert logged["far/combined/auroc"] > 0.95
    assert logged["far/novelty/auroc"] > 0.85
    assert logged["id/flagged"] < 0.15
    p_value = GuardedModel(model, ood.suite)(data[2].dataset.tensors[0]).p_value
    torch.testing.assert_close(p_value, ood.p_values["id"], rtol=0, atol=0.011)


def test_the_features_are_what_enters_the_last_layer():
    model, items = KINDS["quantiles"]()
    ood = OODCallback(["knn"], task="generic", reference_data=loader(*items(*TRAIN)))
    trainer(ood).test(model, loader(*items(*TEST)))
    train, test = (model.model[:2](x).detach() for x, _ in (TRAIN, TEST))
    assert_close(ood.scores["id"]["knn"], DetectorSuite(["knn"]).fit(train).score(test)["knn"])


def test_rows_with_the_ood_label_are_still_told_apart():
    model, items = KINDS["two tasks"]()
    ood = OODCallback(task="generic", reference_data=loader(*items(*TRAIN)), ood_label=-100)
    mixed = torch.cat([TEST[0], FAR]), torch.cat([TEST[1], torch.full([len(FAR)], -100)])
    (logged,) = trainer(ood).test(model, loader(*items(*mixed)))
    assert logged["ood_test/unknown/combined/auroc"] > 0.95


class Detector(nn.Module):
    """As torchvision's: a list of images in, and losses or a dict of boxes for each image out."""

    def __init__(self, channels):
        super().__init__()
        self.backbone = nn.Sequential(nn.Conv2d(channels, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3))
        self.boxes = nn.Linear(8, 4)

    def forward(self, images, targets=None):
        maps = self.backbone(torch.cat([interpolate(each[None], (8, 8)) for each in images]))
        boxes = self.boxes(maps.flatten(2).mT.flatten(0, 1)).view(len(images), -1, 4)
        if self.training:
            return {"loss": mse_loss(boxes[:, 0], torch.stack([x["boxes"][0] for x in targets]))}
        return [{"boxes": each[each[:, 0] > 0]} for each in boxes]


@pytest.mark.parametrize("channels", [1, 3])
def test_an_object_detector(channels):
    def loss(m, batch):
        images, targets = batch
        if not m.training:
            return float(len(m.model(images)))
        return m.model(list(images), [dict(each) for each in targets])["loss"]

    def images(count, noise):
        sizes = (8 + n % 5 for n in range(count))
        return [torch.rand(channels, 1, 1) + noise * torch.randn(channels, n, n) for n in sizes]

    def data(count):
        pairs = [(x, {"boxes": torch.rand(len(x[0]), 4)}) for x in images(count, 0.1)]
        return DataLoader(pairs, 16, collate_fn=lambda rows: tuple(zip(*rows, strict=True)))

    model, test = Stepping(loss, model=Detector(channels)), data(35)
    far = DataLoader(images(33, 0.5), 16, collate_fn=list)
    ood, logged = fitted(model, data(128), data(49), test, far)
    assert [len(ood.p_values[name]) for name in ("id", "far")] == [35, 33]
    assert logged["far/combined/auroc"] > 0.95
    p_value = GuardedModel(model, ood.suite)([image for image, _ in test.dataset]).p_value
    torch.testing.assert_close(p_value, ood.p_values["id"], rtol=0, atol=0.021)
