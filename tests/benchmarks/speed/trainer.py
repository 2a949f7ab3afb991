"""The callback and `GuardedModel`."""

import tempfile
from functools import partial
from itertools import chain

import lightning as L
import timm
import torch
import torchvision
from pytorch_ood import detector as peer
from pytorch_ood.metrics import OODMetrics
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_ood import GuardedModel, OODCallback
from lightning_ood.detectors import KNN
from tests.benchmarks.speed.timing import Timed, clock, close, compare

NETWORKS = [
    ("ResNet-18", torchvision.models.resnet18, 2048),
    ("ResNet-50", torchvision.models.resnet50, 384),
    ("ViT-S/16", partial(timm.create_model, "vit_small_patch16_224"), 384),
]


class Classifier(L.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def test_step(self, batch):
        self(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-4)


class Pace:
    """Scales each run to the speed that a network's convolutions and products had in the first.

    A shared processor's speed drifts by more than the few percent to be measured. Hooks and
    further passes still count in full. A GPU is left alone, as timing a layer would stall it.
    """

    def __init__(self, net, device):
        self.first, self.seconds, self.images = None, 0, 0
        if device == "cpu":
            layers = [each for each in net.modules() if isinstance(each, nn.Conv2d | nn.Linear)]
            for layer in layers[:-1]:
                layer.forward = partial(self._timed, layer.forward, layer is layers[0])

    def _timed(self, forward, is_first, x):
        started = clock()
        output = forward(x)
        self.seconds += clock() - started
        self.images += len(x) * is_first
        return output

    def run(self, call, *arguments):
        self.seconds, self.images, started = 0, 0, clock()
        result = call(*arguments)
        seconds, pace = clock() - started, self.seconds / self.images if self.images else 1
        self.first = self.first or pace
        return Timed(result, seconds * self.first / pace)


def images(rows, side, scale=1.0):
    data = TensorDataset(scale * torch.randn(rows, 3, side, side), torch.arange(rows) % 10)
    return DataLoader(data, 32)


def resnet():
    return Classifier(torchvision.models.resnet18(num_classes=10)).eval()


def run(device):
    """In a Trainer"""
    quiet = ("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing")
    with tempfile.TemporaryDirectory() as folder:
        options = {"accelerator": device, "devices": 1, "default_root_dir": folder, "max_epochs": 1}
        trainer = partial(L.Trainer, **options, **dict.fromkeys(quiet, False))
        _whole_job(trainer, device)
        for name, make, rows in NETWORKS:
            _beside_the_bare_model(trainer, device, name, Classifier(make(num_classes=10)), rows)
        _training_steps(trainer)


def _whole_job(trainer, device):
    model = resnet()
    train, inside, outside = images(4000, 64), images(1000, 64), images(1000, 64, 1.02)
    encoder, head = nn.Sequential(*list(model.net.children())[:-1], nn.Flatten()), model.net.fc

    def ours():
        detectors = ["mahalanobis", KNN(50), "vim", "energy"]
        callback = OODCallback(detectors, reference_data=train, ood_data={"ood": outside})
        (logged,) = trainer(callbacks=[callback]).test(model, inside, verbose=False)
        return logged["ood_test/ood/knn/auroc"]

    def theirs(cached):
        model.to(device)
        detectors = [
            peer.Mahalanobis(encoder).to(device),
            peer.ViM(encoder, 256, head.weight, head.bias).to(device),
            peer.KNN(encoder).to(device),
        ]
        data = [[(x.to(device), y) for x, y in loader] for loader in (train, inside, outside)]
        if cached:
            data = [
                [(torch.cat([encoder(x) for x, _ in part]), torch.cat([y for _, y in part]))]
                for part in data
            ]
            calls = [lambda z: peer.EnergyBased.score(head(z))]
            calls += [each.fit_features(*data[0][0]).predict_features for each in detectors]
        else:
            calls = [peer.EnergyBased(model), *(each.fit(train) for each in detectors)]
        for call in calls:
            metrics = OODMetrics()
            for part, label in ((data[1], 0), (data[2], -1)):
                for x, y in part:
                    metrics.update(call(x), torch.full_like(y, label))
            result = metrics.compute()
        return result["AUROC"]

    paced = Pace(model.net, device).run
    for cached, name, target in (
        (False, "pytorch-ood", 2),
        (True, "the same, cached by hand", None),
    ):
        compare(
            "The whole job: four detectors, 6,000 images of 64 px",
            partial(paced, ours),
            {name: partial(paced, theirs, cached)},
            partial(close, tolerance=1e-3),
            target,
        )


def _beside_the_bare_model(trainer, device, name, model, rows):
    data, paced = images(rows, 224), Pace(model.net, device).run

    def test(*callbacks, data=data):
        trainer(callbacks=list(callbacks)).test(model, data, verbose=False)

    def bare():
        for x, _ in chain(data, held_out):
            model(x.to(device))

    held_out = images(32, 224)
    fit = partial(GuardedModel.fit, model.eval().to(device), data, held_out)
    guarded = fit()
    compare(
        f"`trainer.test`, {name}, {rows:,} images of 224 px",
        partial(paced, test, OODCallback(suite=guarded.suite)),
        {"no callback": partial(paced, test)},
        target=1 / 1.05,
        seconds=20,
    )
    model.to(device)
    if name == "ResNet-18":
        compare(
            "`GuardedModel.fit` on them, and 32 to calibrate",
            partial(paced, fit),
            {"a bare forward pass": partial(paced, bare)},
            target=1 / 1.1,
            seconds=20,
        )


def _training_steps(trainer):
    class Stopwatch(L.Callback):
        """From the first step's end to the last's, as the callback works before and after."""

        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            if index in (0, 1000):
                times.append(clock())

    times, data = [], DataLoader(list(images(32, 2)) * 1001, batch_size=None)

    @torch.enable_grad()
    def train(*callbacks):
        model = Classifier(nn.Sequential(nn.Flatten(), nn.Linear(12, 10)))
        trainer(callbacks=[*callbacks, Stopwatch()]).fit(model, data)
        return Timed(None, (times[-1] - times[-2]) / 1000)

    class Idle(L.Callback):
        pass

    callback = OODCallback(reference_data=images(32, 2))
    compare(
        "A training step of one linear layer",
        partial(train, callback),
        {"an empty callback": partial(train, Idle())},
        seconds=0,
        least=25,
    )
