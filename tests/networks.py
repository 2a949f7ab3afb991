"""Networks written as one function, and a run of the callback on them."""

import lightning as L
import torch
from torch import nn

from lightning_ood import DetectorSuite, GuardedModel, OODCallback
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
