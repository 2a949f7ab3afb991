"""What the callback logs, and from which data."""

import warnings
from itertools import cycle
from pathlib import Path

import lightning as L
import pandas as pd
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.utilities import CombinedLoader
from sklearn.metrics import roc_auc_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    SubsetRandomSampler,
    TensorDataset,
)

from lightning_ood import CredibilityProfile, DetectorSuite, NotFittedError, OODCallback
from lightning_ood import functional as F
from lightning_ood.detectors import MSP
from tests.support import (
    CHECKED,
    FAR,
    TEST,
    TRAIN,
    VAL,
    Data,
    Model,
    Steps,
    assert_scores_match,
    blobs,
    by_hand,
    fit,
    hooks_on,
    loader,
    trainer,
)


def test_logs_what_the_suite_and_scikit_learn_give(capsys):
    ood = OODCallback(CHECKED, ood_data={"far": loader(FAR, shuffle=True)})
    fitter, model = fit(ood)
    (logged,) = fitter.test(model, loader(*TEST))
    assert_scores_match(ood.scores["id"], model, TEST[0])
    assert_scores_match(ood.scores["far"], model, FAR)
    assert_scores_match(ood.scores["far"], model, FAR, ood.suite, ["combined"])
    z, far, predicted = model.features(TEST[0]), model.features(FAR), model(TEST[0]).argmax(1)
    profile = CredibilityProfile.fit(model.features(TRAIN[0]), TRAIN[1], head=model.net[-1])
    scores = torch.cat([ood.scores[name]["knn"] for name in ("id", "far")])
    expected = {
        "far/knn/auroc": roc_auc_score([0] * 77 + [1] * 53, scores),
        "far/knn/fpr95": F.fpr_at_tpr(scores, [0] * 77 + [1] * 53),
        "far/flagged": ood.suite.is_ood(far).float().mean(),
        "id/flagged": ood.suite.is_ood(z).float().mean(),
        "id/drift_p_value": ood.suite.drift_p_value(z),
        "id/creds": profile.evaluate(z, predicted).score.overall,
        "id/creds_labelled": profile.evaluate(z, TEST[1]).score.overall,
        "far/creds": profile.evaluate(far, model(FAR).argmax(1)).score.overall,
        "id/combined/aurc": F.aurc(ood.scores["id"]["combined"], predicted != TEST[1]),
    }
    for key, value in expected.items():
        assert logged[f"ood_test/{key}"] == pytest.approx(float(value), abs=1e-4), key
    assert ood.p_values["far"].equal(ood.suite.p_value(far))
    assert f"{logged['ood_test/far/combined/auroc']:.3f} / " in capsys.readouterr().out
    frame = pd.DataFrame(ood.table())
    assert frame[frame.dataset == "far"].is_ood.mean() == pytest.approx(
        logged["ood_test/far/flagged"]
    )
    assert_scores_match(
        ood.scores["far"], model, FAR, DetectorSuite.load("checkpoints/ood.safetensors")
    )


def test_calibration_rows_are_never_reported_as_flagged():
    ood = OODCallback(ood_data={"far": FAR})
    fitter, model = fit(ood)
    assert {"ood_val/far/flagged", "ood_train/vus"} <= fitter.callback_metrics.keys()
    assert "ood_val/id/flagged" not in fitter.callback_metrics
    assert "ood_val/id/flagged" not in fitter.validate(model, loader(*VAL, batch_size=9))[0]
    assert "ood_val/id/flagged" in fitter.validate(model, loader(*TEST))[0]


@pytest.mark.parametrize("inner", [False, True])
def test_one_forward_pass_a_batch_however_many_detectors(inner):
    class Counting(Model):
        def test_step(self, batch):
            (self.net if inner else self)(batch[0])

    model, rows = Counting(), []
    model.net[0].register_forward_hook(
        lambda module, x, _: rows.append(0 if module.training else len(x[0]))
    )
    fitter, _ = fit(OODCallback(["msp", "knn", "vim", "react"]), model=model, limit_val_batches=0)
    assert len(TRAIN[0]) <= sum(rows) <= len(TRAIN[0]) + 5 * 32
    rows.clear()
    fitter.test(model, loader(*TEST))
    assert rows == [32, 32, 13]


def test_figures_reach_tensorboard_and_names_stay_text():
    name = r"_a $\b$ [c]"
    model = Model(nn.Sequential(nn.Flatten(), nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3)))
    train, val = (loader(x.view(-1, 1, 2, 4), y) for x, y in (TRAIN, VAL))
    loggers = [CSVLogger("csv"), TensorBoardLogger("board")]
    fitter = trainer(
        OODCallback(ood_data={name: FAR.view(-1, 1, 2, 4)}),
        logger=loggers,
        enable_progress_bar=True,
    )
    fitter.fit(model, train, val)
    fitter.test(model, val)
    tags = EventAccumulator(loggers[1].log_dir).Reload().Tags()
    figures = [
        "scores",
        "roc",
        "id/risk_coverage",
        f"{name}/creds_curves",
        f"{name}/creds_features",
        f"{name}/most_ood",
    ]
    assert {"ood_train/creds_heatmap", *(f"ood_test/{tag}" for tag in figures)} <= set(
        tags["images"]
    )
    assert {"ood_train/vus", f"ood_val/{name}/combined/auroc"} <= set(tags["scalars"])
    assert f"ood_test/{name}/flagged" in pd.read_csv(Path(loggers[0].log_dir, "metrics.csv"))


@pytest.mark.parametrize(
    ("loaders", "name"),
    [
        (lambda a, b: [a, b], "1"),
        (lambda a, b: {"clean": a, "far": b}, "far"),
        (lambda a, b: CombinedLoader({"clean": a, "far": b}, "sequential"), "far"),
    ],
)
@pytest.mark.parametrize("stage", ["test", "predict"])
def test_several_loaders(loaders, name, stage):
    ood = OODCallback(CHECKED)
    fitter, model = fit(ood)
    getattr(fitter, stage)(
        model, loaders(loader(*TEST, shuffle=True), loader(FAR, torch.full((53,), -1)))
    )
    assert list(ood.scores) == list(ood.p_values) == ["id", name]
    assert_scores_match(ood.scores["id"], model, TEST[0])
    assert_scores_match(ood.scores[name], model, FAR)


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


def test_ood_label_rows_are_reported_but_never_fitted_or_calibrated_on():
    def mixed(clean):
        return loader(torch.cat([FAR, clean[0]]), torch.cat([torch.full((53,), -1), clean[1]]))

    with pytest.raises(ValueError, match="ood_label="):
        trainer(OODCallback()).fit(
            Model(), loader(*(t.flip(0) for t in mixed(TRAIN).dataset.tensors))
        )
    ood, model = OODCallback(CHECKED, ood_label=-1), Model()
    fitter = trainer(ood)
    fitter.fit(model, mixed(TRAIN), mixed(VAL))
    (logged,) = fitter.test(model, mixed(TEST))
    assert_scores_match(ood.scores["id"], model, TEST[0])
    assert_scores_match(ood.scores["unknown"], model, FAR)
    assert len(ood.suite.calibration["knn"]) == 101
    assert logged["ood_test/unknown/knn/auroc"] > 0.8


def test_a_step_that_takes_its_labels_out_of_the_batch():
    class Popping(Model):
        def test_step(self, batch):
            batch.pop().zero_()
            self(batch[0])

    ood = OODCallback(ood_label=-1)
    fitter, model = fit(ood, model=Popping())
    fitter.test(model, loader(TEST[0], TEST[1].index_fill(0, torch.tensor([4]), -1)))
    assert len(ood.scores["unknown"]["knn"]) == 1


def test_an_endless_sampler_does_not_hang():
    ood, model = OODCallback(CHECKED), Model()
    trainer(ood, max_steps=5).fit(model, loader(*TRAIN, sampler=cycle(range(203))))
    assert_scores_match(ood.suite.score(model.features(FAR)), model, FAR)


def test_datamodule_and_its_method_names():
    ood, model = OODCallback(CHECKED, ood_data={"far": "far_dataloader"}), Model()
    fitter = trainer(ood)
    fitter.fit(model, Data())
    fitter.test(model, Data())
    assert_scores_match(ood.scores["far"], model, FAR)


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"reference_data": "train_dataloader"},
        {"reference_data": TensorDataset(*TRAIN), "calibration_data": list(loader(*VAL))},
    ],
)
def test_a_test_only_job_fits_on_demand(given):
    ood, model, data = OODCallback(CHECKED, **given), Model(), Data()
    assert "ood_test/id/flagged" in trainer(ood).test(model, data)[0]
    assert_scores_match(ood.scores["id"], model, TEST[0])
    assert not hasattr(data, "train")


def test_batch_scores_in_every_step():
    class Reading(Model):
        def validation_step(self, batch):
            self(batch[0])
            seen.append(ood.batch_scores()["knn"])

    seen, ood = [], OODCallback(CHECKED, every_n_epochs=1)
    _, model = fit(ood, model=Reading())
    torch.testing.assert_close(
        torch.cat(seen[-4:]), by_hand(model).score(model.features(VAL[0]))["knn"], atol=1e-4, rtol=0
    )
    ood = OODCallback()
    with pytest.raises(NotFittedError, match="every_n_epochs=1"):
        fit(ood, model=Reading())


def test_every_n_epochs_serves_checkpointing_and_early_stopping():
    class Epochs(L.Callback):
        def on_validation_batch_end(self, trainer, *_):
            if ood.is_scoring and not trainer.sanity_checking:
                scored.add(trainer.current_epoch)

    key, scored = "ood_val/far/combined/auroc", set()
    ood = OODCallback(ood_data={"far": FAR}, every_n_epochs=2)
    fit(ood, Epochs(), max_epochs=5)
    assert scored == {1, 3}
    best, stopping = (
        ModelCheckpoint(monitor=key, mode="max"),
        EarlyStopping(key, 1, patience=3, mode="max"),
    )
    fitter, model = fit(ood, best, stopping, max_epochs=50)
    assert fitter.current_epoch == 4
    (logged,) = fitter.validate(model, loader(*VAL), ckpt_path="best")
    assert logged[key] == pytest.approx(best.best_model_score.item())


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


def test_without_enough_calibration_data_nothing_is_flagged():
    ood, model = OODCallback(), Model()
    fitter = trainer(ood)
    fitter.fit(model, loader(*TRAIN))
    assert "ood_test/id/flagged" not in fitter.test(model, loader(*TEST))[0]
    fitter = trainer(OODCallback(calibration_data=loader(*blobs(9, 0))))
    with pytest.warns(UserWarning, match="too few"):
        assert "ood_test/id/flagged" not in fitter.test(model, loader(*TEST))[0]


@pytest.mark.parametrize("batched", [False, True])
def test_a_sampler_that_selects_rows_is_respected(batched):
    both = TensorDataset(*map(torch.cat, zip(TRAIN, VAL, strict=True)))

    class Own(BatchSampler):
        pass

    train, val = (
        DataLoader(both, batch_sampler=Own(SubsetRandomSampler(rows), 32, False))
        if batched
        else DataLoader(both, 32, sampler=SubsetRandomSampler(rows), drop_last=True)
        for rows in (range(203), range(203, 304))
    )
    ood, model = OODCallback(CHECKED), Model()
    trainer(ood).fit(model, train, val)
    assert_scores_match(ood.scores["id"], model, VAL[0])


class Endless(IterableDataset):
    def __iter__(self):
        while True:
            label = torch.randint(3, ())
            yield TRAIN[0][TRAIN[1] == label].mean(0) + torch.randn(8), label


def test_endless_data_does_not_hang():
    ood, model = (
        OODCallback(CHECKED, ood_data={"more": DataLoader(Endless(), 50)}, max_stream_rows=400),
        Model(),
    )
    fitter = trainer(ood, max_steps=10, limit_val_batches=8, val_check_interval=5)
    with pytest.warns(UserWarning, match="max_stream_rows"):
        fitter.fit(model, DataLoader(Endless(), 25), DataLoader(Endless(), 25))
    assert len(ood.suite.detectors["knn"].points) == 250
    assert [len(ood.scores[name]["knn"]) for name in ("id", "more")] == [200, 400]
    assert ood.scores["id"]["knn"].min() > 0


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


def test_non_finite_rows_count_as_ood_and_never_enter_a_fit():
    broken = FAR.index_fill(0, torch.tensor([3]), torch.nan)
    ood = OODCallback(ood_data={"far": broken})
    with pytest.warns(UserWarning, match="1 rows of 'far'"):
        fitter, model = fit(ood)
    assert ood.p_values["far"][3] == 1 / 102
    assert fitter.callback_metrics["ood_val/far/creds"].isfinite()
    with pytest.raises(ValueError, match="NaN"):
        trainer(OODCallback(reference_data=loader(broken, TRAIN[1][:53]))).test(
            model, loader(*TEST)
        )


def test_temperature_is_fitted_during_calibration():
    ood = OODCallback([MSP(fit_temperature=True), "knn"])
    _, model = fit(ood)
    expected = by_hand(model, ["knn"]).calibration["knn"]
    assert ood.suite.detectors["msp"].temperature != 1
    assert len(ood.suite.calibration["knn"]) == len(expected) // 2
    assert_scores_match(ood.scores["id"], model, VAL[0], ood.suite, ["msp", "combined"])


def test_an_ordinary_run_warns_of_nothing():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fitter, model = fit(OODCallback(ood_data={"far": FAR}), logger=TensorBoardLogger("board"))
        fitter.test(model, loader(*TEST))
    assert not [
        str(w.message)
        for w in caught
        if "site-packages/lightning/" not in w.filename and "site-packages/torch/" not in w.filename
    ]
