"""Users' own detectors that probe, train and keep modules. Run as a script, it is one rank."""

import os
from dataclasses import dataclass

import pytest
import torch
from torch import nn

from lightning_ood import DetectorSuite, GuardedModel, OODCallback
from lightning_ood.detectors import Detector, ProbingDetector
from lightning_ood.statistics import FeatureBank
from lightning_ood.testing import check_detector
from tests.support import (
    FAR,
    TEST,
    TRAIN,
    VAL,
    Model,
    finished,
    fit,
    free_port,
    loader,
    python,
    trainer,
)


@dataclass(eq=False)
class Autoencoder(Detector):
    noise: float = 0.0

    def statistics(self):
        return {"bank": FeatureBank(256)}

    def build(self):
        self.net = nn.Sequential(
            nn.Linear(self.width, 3), nn.Dropout(0.01), nn.Linear(3, self.width)
        )

    def fit(self, bank):
        z = bank.features()
        self.width = z.shape[1]
        self.build()
        optimizer = torch.optim.Adam(self.net.parameters(), 0.05)
        for _ in range(100):
            optimizer.zero_grad()
            (self.net(z + self.noise * int(os.getenv("RANK", 0))) - z).square().mean().backward()
            optimizer.step()

    def score(self, rows):
        return (self.net(rows.features) - rows.features).norm(dim=1)


def test_one_that_trains_a_module_meets_the_contract():
    check_detector(Autoencoder())


def test_it_trains_under_the_trainers_inference_mode_and_is_saved_without_code():
    _, model = fit()
    data = {"reference_data": loader(*TRAIN), "calibration_data": VAL[0], "ood_data": {"far": FAR}}
    ood = OODCallback([Autoencoder(view="net.0"), "knn"], **data)
    (logged,) = trainer(ood).test(model, loader(*TEST), verbose=False)
    assert logged["ood_test/far/autoencoder/auroc"] > 0.9
    ood.suite.save("own.safetensors")
    before = torch.get_rng_state()
    suite = DetectorSuite.load("own.safetensors", [Autoencoder])
    assert torch.get_rng_state().equal(before)
    torch.testing.assert_close(GuardedModel(model, suite)(FAR).p_value, ood.p_values["far"])
    elsewhere = suite.to("meta").detectors["autoencoder"]
    assert elsewhere.net[0].weight.is_meta
    assert suite.detectors["autoencoder"].net[0].weight.is_cpu


@dataclass(eq=False)
class Encoded(Detector):
    encoder: nn.Module

    def score(self, rows):
        return self.encoder(rows.features).norm(dim=1)


def test_a_module_that_is_an_option_gets_its_weights_from_the_file():
    suite = DetectorSuite([Encoded(encoder := nn.Linear(8, 2))]).fit(TRAIN[0])
    assert encoder.training
    suite.save("own.safetensors")
    loaded = DetectorSuite.load("own.safetensors", [Encoded(nn.Linear(8, 2))])
    torch.testing.assert_close(loaded.score(FAR)["encoded"], encoder(FAR).norm(dim=1))
    with pytest.raises(ValueError, match="pass an instance"):
        DetectorSuite.load("own.safetensors", [Encoded])


class Unbuilt(Encoded):
    def fit(self):
        self.further = nn.Linear(2, 2)


def test_a_module_that_could_not_be_loaded_shows_at_the_start():
    with pytest.raises(ValueError, match=r"`Unbuilt.further` is a module.*`build`"):
        fit(OODCallback([Unbuilt(nn.Linear(16, 2))]), model=(model := Model()))
    assert model.global_step == 0


class Several(ProbingDetector):
    needs = ("views",)

    def probe(self, run):
        return run.rows.views

    def score(self, rows):
        return rows.views["input"].sum(1) + rows.views["net.0"].sum(1)


class Sensitivity(ProbingDetector):
    needs = ("input", "gradients")

    def probe(self, run):
        return run.input_gradient(run.rows.means[:, 0] ** 2).norm(dim=1)


def test_probes_read_several_views_and_a_regressors_gradient():
    model, x = Model(), FAR.clone().requires_grad_()
    detectors = [Several(layers=["input", "net.0"]), Sensitivity()]
    guard = GuardedModel.fit(model, TRAIN[0], VAL[0], detectors, task="regression")
    found = guard.evaluate(FAR).scores["id"]
    torch.testing.assert_close(found["several"], x.sum(1) + model.net[0](x).sum(1))
    (slopes,) = torch.autograd.grad(model(x)[:, 0].square().sum(), x)
    torch.testing.assert_close(found["sensitivity"], slopes.norm(dim=1))


class Inferring(OODCallback):
    """In inference mode, as under NCCL. Lightning turns that off under gloo."""

    on_test_batch_start = torch.inference_mode()(OODCallback.on_test_batch_start)
    on_test_batch_end = torch.inference_mode()(OODCallback.on_test_batch_end)


def results(**options):
    names = ["odin", "adascale", "nac", "gram", "multi_mahalanobis", "openmax"]
    extra = {"extra_scores": {"size": lambda _, batch: batch[0].norm(dim=1)}}
    data = {"reference_data": loader(*TRAIN), "calibration_data": VAL[0]}
    ood = Inferring([*names, Autoencoder(noise=0.1)], **extra, **data)
    trainer(ood, **options).test(Model(), loader(*TEST), verbose=False)
    scores = {name: ood.scores["id"][name] for name in [*names, "autoencoder", "size"]}
    return scores, GuardedModel(Model(), ood.suite, **extra)(TEST[0]).p_value


def test_two_ranks_give_the_scores_of_one_and_the_same_fit():
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "--nproc-per-node=2"]
    finished(python("-m", "torch.distributed.run", *address, "-m", __name__))
    first, second = (torch.load(f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first[0], results()[0], rtol=1e-3, atol=1e-4)


if __name__ == "__main__":
    torch.save(results(devices=2, strategy="ddp"), f"{os.environ['RANK']}.pt")
