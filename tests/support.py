"""Small models, data and Trainers for the tests."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_ood import DetectorSuite

ROOT = Path(__file__).parents[1]
CENTRES = 3 * torch.randn(3, 8, generator=torch.Generator().manual_seed(1))


def blobs(rows, seed):
    """Three Gaussian classes in eight dimensions."""
    generator = torch.Generator().manual_seed(seed)
    y = torch.randint(3, (rows,), generator=generator)
    return CENTRES[y] + torch.randn(rows, 8, generator=generator), y


def far(rows, seed=9):
    return 4 * torch.randn(rows, 8, generator=torch.Generator().manual_seed(seed))


def loader(*tensors, batch_size=32, **options):
    return DataLoader(TensorDataset(*tensors), batch_size, **options)


TRAIN, VAL, TEST, FAR = blobs(203, 2), blobs(101, 3), blobs(77, 4), far(53)
HEAD = CENTRES / 4, torch.zeros(3)


class Steps:
    """The steps of a plain classifier, for either Lightning package."""

    def __init__(self, net=None):
        super().__init__()
        torch.manual_seed(0)
        self.net = net or nn.Sequential(
            nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 3)
        )

    def forward(self, x):
        return self.net(x)

    def loss(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1], ignore_index=-1)

    def training_step(self, batch):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("loss", self.loss(batch), sync_dist=True, batch_size=1)

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        self(batch[0])

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return self(batch[0])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.02)

    @torch.no_grad()
    def features(self, x):
        return self.eval().net[:-1](x)


class Model(Steps, L.LightningModule):
    pass


class Data(L.LightningDataModule):
    def setup(self, stage):
        if stage == "fit":
            self.train, self.val = TensorDataset(*TRAIN), TensorDataset(*VAL)
        if stage == "test":
            self.far = loader(FAR)

    def train_dataloader(self):
        return DataLoader(self.train, 32, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val, 32)

    def test_dataloader(self):
        return loader(*TEST)

    def far_dataloader(self):
        return self.far


def trainer(*callbacks, package=L, **options):
    defaults = {
        "max_epochs": 2,
        "accelerator": "cpu",
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return package.Trainer(callbacks=list(callbacks), **(defaults | options))


def fit(*callbacks, model=None, **options):
    """Train on the blobs. Returns the Trainer and the model."""
    model = Model() if model is None else model
    fitter = trainer(*callbacks, **options)
    fitter.fit(model, loader(*TRAIN, shuffle=True), loader(*VAL))
    return fitter, model


def by_hand(model, detectors=None, train=TRAIN, val=VAL, **options):
    """The suite that the callback should arrive at, made without Lightning."""
    suite = DetectorSuite(detectors or CHECKED, **options)
    suite.fit(model.features(train[0]), train[1], head=model.net[-1])
    return suite.calibrate(model.features(val[0]))


CHECKED = ["mahalanobis++", "knn", "energy"]


def assert_scores_match(found, model, x, suite=None, names=CHECKED, tolerance=2e-3):
    expected = (suite or by_hand(model)).score(model.features(x))
    for name in names:
        torch.testing.assert_close(found[name], expected[name], rtol=tolerance, atol=tolerance)


class OnAppleGPU(torch.Tensor):
    """Says that it is there, and has no float64 until it is moved."""

    @property
    def device(self):
        return torch.device("mps")

    def to(self, *target):
        assert target == (torch.device("cpu"),)
        return self.as_subclass(torch.Tensor)

    def double(self):
        raise TypeError("MPS has no float64")


def hooks_on(model):
    return sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules())


def python(*arguments, **options):
    """Start Python with this checkout on its path."""
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, *map(str, arguments)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT} | options
    return subprocess.Popen(command, env=environment, text=True, **options)


def finished(*processes, timeout=300):
    """Their output, once all have succeeded."""
    try:
        outputs = [process.communicate(timeout=timeout)[0] for process in processes]
    finally:
        for process in processes:
            process.terminate()
    assert not any(process.returncode for process in processes), "\n".join(outputs)[-9000:]
    return "\n".join(outputs)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
