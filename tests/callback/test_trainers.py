"""The ways in which people set up a Trainer."""

from pathlib import Path

import pytest
import pytorch_lightning
import torch
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.utilities import CombinedLoader

from lightning_ood import DetectorSuite, OODCallback
from tests.support import (
    CHECKED,
    FAR,
    TEST,
    Data,
    Model,
    Steps,
    assert_scores_match,
    fit,
    hooks_on,
    loader,
    trainer,
)


def test_a_cycling_combined_loader_counts_each_row_once():
    class Joint(Model):
        def test_step(self, batch):
            self(batch["id"][0])

    ood = OODCallback(CHECKED)
    fitter, model = fit(ood, model=Joint())
    fitter.test(
        model, CombinedLoader({"id": loader(*TEST), "far": loader(FAR[:9])}, "max_size_cycle")
    )
    assert_scores_match(ood.scores["far"], model, FAR[:9])


def test_fast_dev_run_and_batch_limits():
    ood = OODCallback(CHECKED, ood_data={"far": FAR})
    fitter, model = fit(ood, fast_dev_run=True)
    fitter.test(model, loader(*TEST))
    assert len(ood.suite.detectors["knn"].points) == len(ood.scores["id"]["knn"]) == 32
    assert not list(Path().rglob("*.safetensors"))
    fitter, model = fit(ood, limit_train_batches=0.5, limit_val_batches=2, limit_test_batches=2)
    fitter.test(model, loader(*TEST))
    assert len(ood.suite.detectors["knn"].points) == 96
    assert len(ood.suite.calibration["knn"]) == len(ood.scores["id"]["knn"]) == 64


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
def test_precision(precision):
    ood = OODCallback(CHECKED, ood_data={"far": FAR})
    fitter, model = fit(ood, precision=precision)
    fitter.test(model, loader(*TEST))
    assert_scores_match(
        ood.scores["id"], model.float(), TEST[0], names=["knn", "energy"], tolerance=0.03
    )


@pytest.mark.parametrize("whole", [False, True])
def test_compiled_models(whole):
    torch.compiler.reset()
    ood, model = OODCallback(CHECKED), Model()
    plain = Model(model.net)
    if whole:
        model = torch.compile(model, backend="eager")
    else:
        model.net = torch.compile(model.net, backend="eager")
    fitter, _ = fit(ood, model=model)
    for _ in range(2):
        fitter.test(model, loader(*TEST))
        assert_scores_match(ood.scores["id"], plain, TEST[0])
    trainer(again := OODCallback()).test(plain, loader(*TEST))
    assert_scores_match(again.scores["id"], plain, TEST[0])


def test_two_instances_and_one_instance_twice():
    first, second = OODCallback(["knn"]), OODCallback(["energy"], every_n_epochs=1)
    fitter, model = fit(first, second, first)
    (logged,) = fitter.test(model, [loader(*TEST), loader(FAR)])[:1]
    assert {"ood_test/1/knn/auroc", "ood2_test/1/energy/auroc"} <= logged.keys()
    assert_scores_match(first.scores["id"], model, TEST[0], names=["knn"])
    assert list(DetectorSuite.load("checkpoints/ood2.safetensors").detectors) == ["energy"]
    assert not hooks_on(model)


def test_trainer_of_the_standalone_package():
    class Standalone(Steps, pytorch_lightning.LightningModule):
        pass

    ood = OODCallback(CHECKED)
    fitter, model = fit(ood, model=Standalone(), package=pytorch_lightning)
    fitter.test(model, loader(*TEST))
    assert_scores_match(ood.scores["id"], model, TEST[0])


CONFIG = """
trainer:
  max_epochs: 1
  accelerator: cpu
  logger: false
  callbacks:
    - class_path: lightning_ood.OODCallback
      init_args:
        detectors: [energy, {class_path: lightning_ood.detectors.KNN, init_args: {k: 3}}]
        ood_data: {far: far_dataloader}
        calibration_data: val_dataloader
        feature_importance: uniform
        pool: mean
        alpha: 0.1
        dirpath: fits
"""


def test_lightning_cli(monkeypatch):
    monkeypatch.setattr("sys.argv", ["cli"])
    Path("run.yaml").write_text(CONFIG)
    cli = LightningCLI(Model, Data, args=["fit", "--config", "run.yaml"])
    suite = DetectorSuite.load("fits/ood.safetensors")
    assert (suite.alpha, suite.detectors["knn"].k) == (0.1, 3)
    assert "ood_val/far/energy/auroc" in cli.trainer.callback_metrics
    assert "class_path: lightning_ood.detectors.KNN" in Path("config.yaml").read_text()
