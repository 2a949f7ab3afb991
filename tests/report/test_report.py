"""What a report says beside each detector's AUROC: reasons, classes, groups and intervals."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import false_discovery_control
from sklearn.metrics import roc_auc_score
from torch.utils.data import TensorDataset

from lightning_ood import DetectorSuite, DriftMonitor, GuardedModel, NotFittedError, OODCallback
from lightning_ood.functional import auroc_interval
from tests.support import CENTRES, FAR, TEST, TRAIN, VAL, blobs, far, fit, loader, trainer

NEAR = TEST[0] + 1.0


@pytest.fixture
def model():
    return fit()[1].eval()


def guard_on(model, held_out=VAL, **options):
    return GuardedModel.fit(model, TensorDataset(*TRAIN), TensorDataset(*held_out), **options)


def test_the_table_has_each_rows_label_prediction_and_reasons(model):
    ood = OODCallback(ood_data={"far": FAR}, reference_data=loader(*TRAIN), calibration_data=VAL[0])
    trainer(ood).test(model, loader(*TEST), verbose=False)
    table = pd.DataFrame(ood.table())
    inside, outside = (table[table["dataset"] == name] for name in ("id", "far"))
    assert inside["label"].tolist() == TEST[1].tolist()
    assert outside["label"].isna().all()
    assert outside["prediction"].tolist() == model(FAR).argmax(1).tolist()
    expected = pd.DataFrame(GuardedModel(model, ood.suite).explain(FAR))
    pd.testing.assert_frame_equal(outside[expected.columns].reset_index(drop=True), expected)
    flagged = false_discovery_control(table["p_value"]) <= 0.2
    assert flagged.any()
    assert ood.table(fdr=0.2)["is_ood"].tolist() == flagged.tolist()


def lopsided(rows, seed):
    """One row in eleven is of class 2, which is more spread out."""
    generator = torch.Generator().manual_seed(seed)
    y = torch.multinomial(torch.tensor([5.0, 5, 1]), rows, True, generator=generator)
    return CENTRES[y] + torch.randn(rows, 8, generator=generator) * (1 + 0.2 * (y == 2))[:, None], y


@pytest.mark.parametrize("per_class", [False, True])
def test_false_alarms_are_reported_and_can_be_bounded_by_class(model, per_class):
    data = {
        "reference_data": loader(*lopsided(900, 1)),
        "calibration_data": loader(*lopsided(5000, 2)),
    }
    ood, (x, y) = OODCallback(per_class=per_class, **data), lopsided(5000, 3)
    (logged,) = trainer(ood).test(model, loader(x, y, batch_size=500), verbose=False)
    guard = GuardedModel(model, DetectorSuite.load("checkpoints/ood.safetensors"))
    output, p_value, is_ood = guard(x)
    rates = ood.flagged_by_class["id"]
    for label, rate in rates.items():
        assert rate == pytest.approx(is_ood[output.argmax(1) == label].numpy().mean(), abs=0.003)
        assert rate == pytest.approx(logged[f"ood_test/id/flagged_class_{label}"])
    assert rates[2] == pytest.approx(0.05, abs=0.025) if per_class else rates[2] > 0.15
    assert ("predicted as class 2" in str(ood.report)) != per_class
    (bars,) = ood.report.figures()["id/flagged_by_class"].axes[0].containers
    assert list(bars.datavalues) == pytest.approx(list(rates.values()))
    monitor = DriftMonitor(guard.suite)
    assert not monitor.update(p_value)
    assert monitor.update(guard(FAR).p_value)


def test_a_saved_fit_takes_a_new_promise_or_says_what_that_needs():
    _, model = fit(OODCallback())
    ood = OODCallback(per_class=True, confidence=0.9, calibration_data=blobs(900, 5)[0])
    trainer(ood).test(model, loader(*TEST), verbose=False)
    assert GuardedModel(model, ood.suite)(TEST[0]).is_ood.tolist() == ood.table()["is_ood"].tolist()
    with pytest.raises(NotFittedError, match="`per_class` needs held-out ID data"):
        trainer(OODCallback(per_class=True)).test(model, loader(*TEST))
    with pytest.raises(ValueError, match="Calibrate on 135 rows"):
        trainer(OODCallback(confidence=0.999)).test(model, loader(*TEST))


def test_per_class_without_classes_is_refused_before_training():
    with pytest.raises(ValueError, match="one predicted class"):
        fit(OODCallback(per_class=True, task="embedding"), max_epochs=-1)


def test_groups_have_means_and_sets_have_intervals(model):
    sets = {"near": {"a": NEAR, "b": TEST[0][:30] + 1.5}, "far": FAR}
    report = guard_on(model).evaluate(TensorDataset(*TEST), sets)
    assert list(report.scores) == ["id", "near/a", "near/b", "far"]
    for key in ("combined/auroc", "knn/fpr95", "flagged"):
        members = [report.metrics[f"near/{name}/{key}"] for name in "ab"]
        assert report.metrics[f"near/{key}"] == pytest.approx(np.mean(members))
    summary = pd.DataFrame(report.summary()).set_index(["dataset", "detector"])
    scores = torch.cat([report.scores[name]["knn"] for name in ("id", "near/a")])
    low, high = map(float, auroc_interval(scores, torch.arange(len(scores)) >= 77))
    row = summary.loc["near/a", "knn"]
    assert (row["group"], row["auroc_low"], row["auroc_high"]) == ("near", low, high)
    assert summary.loc["near", "knn"]["auroc"] == report.metrics["near/knn/auroc"]
    row = summary.loc["near/a", "combined"]
    assert f"{row['auroc']:.3f} ±{row['auroc'] - row['auroc_low']:.3f}" in str(report)
    with pytest.raises(ValueError, match="one level of groups"):
        OODCallback(ood_data={"all": sets})


def test_it_says_when_the_calibration_rows_are_far_from_independent(model):
    repeated = (each.repeat_interleave(8, 0) for each in VAL)
    assert "resemble their" not in str(guard_on(model).evaluate(TEST[0]))
    assert "The 808 calibration rows resemble" in str(guard_on(model, repeated).evaluate(TEST[0]))


def moved(rows, seed):
    """By too little for any one row to stand out."""
    return blobs(rows, seed)[0] + 2 * torch.eye(8)[0]


def test_tuning_helps_keeps_the_promise_and_never_counts_its_own_rows(model):
    known, fresh, test = moved(32, 5), moved(400, 6), TensorDataset(*blobs(2000, 7))
    plain = guard_on(model, blobs(1000, 8)).evaluate(test, {"moved": fresh})
    guard_on(model, blobs(1000, 8), tuning_data=known).suite.save("tuned.safetensors")
    guard = GuardedModel(model, DetectorSuite.load("tuned.safetensors"))
    with pytest.warns(UserWarning, match="were tuned on"):
        report = guard.evaluate(
            test, {"moved": torch.cat([known, fresh]), "same": known, "far": FAR}
        )
    area = report.metrics["moved/combined/auroc"]
    assert 1 - area < 0.67 * (1 - plain.metrics["moved/combined/auroc"])
    scores = torch.cat([report.scores["id"]["combined"], report.scores["moved"]["combined"][32:]])
    assert area == pytest.approx(roc_auc_score(torch.arange(2400) >= 2000, scores))
    assert not [key for key in report.metrics if key.startswith("same/") and "creds" not in key]
    assert report.table()["tuned_on"].sum() == 64
    assert len(guard.suite.calibration["combined"]) == 500
    assert report.metrics["id/flagged"] == pytest.approx(0.05, abs=0.025)
    assert report.metrics["far/flagged"] > 0.95
    exported = torch.export.export(guard, (fresh,)).module()
    torch.testing.assert_close(exported(fresh)[1], guard(fresh).p_value, atol=0.005, rtol=0)


def test_the_callback_tunes_at_the_end_of_training_or_a_saved_fit_later():
    options = {"tuning_data": far(20, 1), "calibration_data": loader(*VAL)}
    _, model = fit(tuned := OODCallback(**options, dirpath="tuned"), OODCallback(name="plain"))
    later, again = OODCallback(**options, name="plain"), OODCallback(**options, dirpath="tuned")
    for each in tuned, later, again:
        trainer(each).test(model, loader(*TEST), verbose=False)
        assert "nearness" in each.scores["id"]
        torch.testing.assert_close(each.p_values["id"], tuned.p_values["id"], atol=0.02, rtol=0)
    with pytest.raises(ValueError, match="10 or more outliers"):
        fit(OODCallback(tuning_data=far(9)), max_epochs=-1)
