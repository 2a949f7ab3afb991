"""What each release wrote, kept to show that later releases read it with the same scores.

    python -m tests.saved.cases tests/saved/vN

That freezes the present format in a new folder. A released folder must never be written again.
"""

import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from safetensors.torch import save_file
from torch import nn

from lightning_ood import DetectorSuite, OODCallback
from lightning_ood.detectors import CATALOGUE, KNN, MSP, FeatureNorm, Mahalanobis
from tests.support import FAR, TEST, TRAIN, VAL, Model, loader, trainer


class Regressor(Model):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.Sequential(nn.Linear(8, 12), nn.ReLU(), nn.Linear(12, 2)))

    def forward(self, x):
        mean, log_variance = self.net(x).unbind(1)
        return mean, log_variance.exp()

    def loss(self, batch):
        mean, variance = self(batch[0])
        return nn.functional.gaussian_nll_loss(mean, batch[1], variance)


class Ensemble(Model):
    def __init__(self):
        torch.manual_seed(0)
        members = (nn.Sequential(nn.Linear(8, 6), nn.ReLU(), nn.Linear(6, 3)) for _ in range(3))
        super().__init__(nn.ModuleList(members))

    def forward(self, x):
        return torch.stack([member(x) for member in self.net])

    def loss(self, batch):
        return sum(nn.functional.cross_entropy(logits, batch[1]) for logits in self(batch[0]))


class Segmenter(Model):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.Sequential(nn.Conv2d(2, 6, 1), nn.ReLU(), nn.Conv2d(6, 3, 1)))


def as_images(x, y):
    return x.view(-1, 2, 2, 2), y[:, None, None].expand(-1, 2, 2)


class Case(NamedTuple):
    model: Callable
    data: Callable = lambda x, y: (x, y)
    detectors: list | None = None


GIVEN = [
    Mahalanobis(0.1, influence=2),
    KNN(3),
    MSP(fit_temperature=True),
    FeatureNorm(tail_only=True),
    "energy",
]
CASES = {
    "classifier": Case(Model),
    "given": Case(Model, detectors=GIVEN),
    "regressor": Case(Regressor, lambda x, y: (x, x[:, 0] / 3)),
    "ensemble": Case(Ensemble),
    "segmenter": Case(Segmenter, as_images),
}
QUERIES = torch.cat([TEST[0][:12], FAR[:8]]), TEST[1][:20]


def by_hand_inputs(x):
    """Features, and an ensemble's logits made from them."""
    features = x.relu()
    return {"features": features, "members": torch.stack([features[:, :3], features[:, 3:6]])}


def _save(tensors, path):
    save_file({name: tensor.detach().clone() for name, tensor in tensors.items()}, path)


def _freeze_callback(case, folder):
    """The best checkpoint and its fit, and what a test of it gave."""
    train, val, test = (loader(*case.data(*part)) for part in (TRAIN, VAL, QUERIES))
    with TemporaryDirectory() as run:
        best = ModelCheckpoint(run, "best", monitor="epoch", save_weights_only=True)
        ood, model = OODCallback(case.detectors), case.model()
        fitter = trainer(ood, best)
        fitter.fit(model, train, val)
        fitter.test(model, test, ckpt_path="best", verbose=False)
        folder.mkdir(parents=True)
        for name in ("best.ckpt", "best.ood.safetensors"):
            shutil.copy(Path(run, name), folder)
    _save(ood.scores["id"] | {"p_value": ood.p_values["id"]}, folder / "expected.safetensors")


def _freeze_by_hand(folder):
    head = torch.eye(8)[:3] + torch.eye(8)[3:6], torch.zeros(3)
    suite = DetectorSuite(list(CATALOGUE), alpha=0.1)
    suite.fit(labels=TRAIN[1], head=(head[0] / 2, head[1]), **by_hand_inputs(TRAIN[0]))
    suite.calibrate(**by_hand_inputs(VAL[0])).save(folder / "suite.safetensors")
    queries = by_hand_inputs(QUERIES[0])
    found = suite.score(**queries) | {"p_value": suite.p_value(**queries)}
    _save(found, folder / "expected.safetensors")


if __name__ == "__main__":
    for name, case in CASES.items():
        _freeze_callback(case, Path(sys.argv[1], name))
    _freeze_by_hand(Path(sys.argv[1], "by_hand"))
