"""Where the figures, the web page and the fit go, and what the console shows."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger, WandbLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from lightning_ood import OODCallback
from lightning_ood.detectors import CATALOGUE
from tests.support import FAR, TEST, TRAIN, VAL, Model, blobs, fit, loader, trainer

PLAIN = {"flagged", "scores", "roc", "id/risk_coverage"}


def images(x, *labels):
    return loader(x.view(-1, 1, 2, 4), *labels)


def run(logger, name="far", **options):
    """Tests an image classifier."""
    layers = nn.Conv2d(1, 4, 1), nn.Flatten(), nn.Linear(32, 16), nn.ReLU(), nn.Linear(16, 3)
    data = {"reference_data": images(*TRAIN), "calibration_data": images(*VAL)}
    ood = OODCallback(ood_data={name: images(FAR)}, **data, **options)
    trainer(ood, logger=logger).test(Model(nn.Sequential(*layers)), images(*blobs(19, 0)))


def names_in(folder, suffix):
    found = Path(folder).rglob(f"*{suffix}")
    return {str(path.relative_to(folder)).removesuffix(suffix) for path in found}


def test_figures_reach_tensorboard_and_names_stay_text():
    name, loggers = r"_a $\b$ [c]", [CSVLogger("csv"), TensorBoardLogger("board")]
    run(loggers, name)
    tags = EventAccumulator(loggers[1].log_dir).Reload().Tags()
    expected = PLAIN | {f"{name}/most_ood", "id/most_ood"}
    assert set(tags["images"]) == {f"ood_test/{tag}" for tag in expected}
    assert f"ood_test/{name}/combined/auroc" in tags["scalars"]
    assert f"ood_test/{name}/flagged" in pd.read_csv(Path(loggers[0].log_dir, "metrics.csv"))
    assert not names_in(".", ".png")


def test_without_such_a_logger_they_are_files_that_stay_beside_the_logs(capsys):
    run(logger := CSVLogger("csv"), "../../../猫")
    folder = Path(logger.log_dir, "ood_test")
    assert len(names_in(".", ".png")) == len(names_in(folder, ".png")) == len(PLAIN) + 2
    assert names_in(folder, ".png") > PLAIN
    assert "../../../猫" in (folder / "report.html").read_text()
    assert str(folder / "report.html") in capsys.readouterr().out


def test_without_any_logger_nothing_is_drawn():
    run(False)
    assert not names_in(".", ".png") | names_in(".", ".html")


def test_weights_for_the_features_bring_the_credibility_figures():
    fit(OODCallback(feature_importance="head"), logger=CSVLogger("csv", "", ""))
    assert names_in("csv", ".png") >= {"ood_train/creds_heatmap", "ood_val/id/creds_curves"}


def test_a_local_mlflow_gets_everything(mlflow):
    run(mlflow)
    folder = mlflow.experiment.download_artifacts(mlflow.run_id, "ood_test")
    assert names_in(folder, ".png") == PLAIN | {"far/most_ood", "id/most_ood"}
    assert names_in(folder, ".html") == {"report"}


def test_each_checkpoint_in_mlflow_can_be_tested_from_its_own_folder(mlflow):
    first = ModelCheckpoint("run", "first", monitor="epoch")
    fit(ood := OODCallback(), first, logger=mlflow)
    folder = mlflow.experiment.download_artifacts(mlflow.run_id, "first")
    trainer(ood).test(Model(), loader(*TEST), ckpt_path=first.best_model_path)
    shutil.rmtree("run")
    trainer(later := OODCallback()).test(Model(), loader(*TEST), ckpt_path=f"{folder}/first.ckpt")
    torch.testing.assert_close(later.p_values, ood.p_values)


@pytest.fixture
def wandb(monkeypatch, tmp_path):
    for name in ("DATA_DIR", "CACHE_DIR", "CONFIG_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path / name))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    module = pytest.importorskip("wandb")
    yield WandbLogger(mode="offline", log_model=True)
    module.finish()
    module.teardown()


@pytest.mark.parametrize("upload", [False, True])
def test_wandb_gets_the_inputs_only_on_request(wandb, upload):
    run(wandb, upload_inputs=upload)
    media = Path(wandb.experiment.dir, "media")
    sent = {name.rsplit("_", 2)[0] for name in names_in(media / "images" / "ood_test", ".png")}
    inputs = {"far/most_ood", "id/most_ood"}
    assert sent == (PLAIN | inputs if upload else PLAIN)
    assert len(names_in(media, ".html")) == upload
    beside = Path(wandb.name, wandb.version, "ood_test")
    assert names_in(beside, ".png") == (set() if upload else inputs)
    assert (beside / "report.html").exists()


def test_wandb_stores_the_fit_with_the_checkpoint(wandb):
    fitter, model = fit(ood := OODCallback(), logger=wandb)
    fitter.test(model, loader(*TEST))
    staged = [path for path in Path("DATA_DIR").rglob("*") if path.is_file()]
    (saved,) = (path for path in staged if b'"format":"lightning_ood"' in path.read_bytes())
    trainer(later := OODCallback(suite=saved)).test(model, loader(*TEST))
    torch.testing.assert_close(later.p_values, ood.p_values)


@pytest.mark.parametrize("detectors", [None, sorted(set(CATALOGUE) - {"mutual_information"})])
def test_the_result_fits_one_screen_and_every_key_is_still_returned(detectors, capsys):
    long = "corrupted at severity number "
    ood = OODCallback(detectors, ood_data={"far": FAR, f"{long}1": FAR / 2, f"{long}2": FAR / 3})
    fitter, model = fit(ood)
    capsys.readouterr()
    (logged,) = fitter.test(model, loader(*TEST))
    output = capsys.readouterr().out
    assert len(output.splitlines()) <= 36
    assert [line.count("ood_test/") for line in output.splitlines()].count(1) == 2
    assert f"{long}2" in output
    assert set(logged) == {f"ood_test/{key}" for key in ood.report.metrics}
    assert f"ood_test/{long}1/knn/fpr95" in fitter.callback_metrics
    assert "_print_results" not in vars(fitter.test_loop)
