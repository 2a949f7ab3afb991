"""What the callback logs and draws."""

import warnings

import pandas as pd
import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from sklearn.metrics import roc_auc_score

from lightning_ood import CredibilityProfile, DetectorSuite, OODCallback
from lightning_ood import functional as F
from lightning_ood.detectors import MSP
from tests.support import (
    CHECKED,
    FAR,
    TEST,
    TRAIN,
    VAL,
    Model,
    assert_scores_match,
    blobs,
    by_hand,
    fit,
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
    profile = CredibilityProfile.fit(*TRAIN)
    scores = torch.cat([ood.scores[name]["knn"] for name in ("id", "far")])
    expected = {
        "far/knn/auroc": roc_auc_score([0] * 77 + [1] * 53, scores),
        "far/knn/fpr95": F.fpr_at_tpr(scores, [0] * 77 + [1] * 53),
        "far/flagged": ood.suite.is_ood(far).float().mean(),
        "id/flagged": ood.suite.is_ood(z).float().mean(),
        "id/drift_p_value": ood.suite.drift_p_value(z),
        "id/creds": profile.evaluate(TEST[0], predicted).score.overall,
        "id/creds_labelled": profile.evaluate(TEST[0], TEST[1]).score.overall,
        "far/creds": profile.evaluate(FAR, model(FAR).argmax(1)).score.overall,
        "id/combined/aurc": F.aurc(ood.scores["id"]["combined"], predicted != TEST[1]),
    }
    for key, value in expected.items():
        assert logged[f"ood_test/{key}"] == pytest.approx(float(value), abs=1e-4), key
    assert ood.p_values["far"].equal(ood.suite.p_value(far))
    assert f"{logged['ood_test/far/combined/auroc']:.3f} ±" in capsys.readouterr().out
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


def test_without_enough_calibration_data_nothing_is_flagged():
    ood, model = OODCallback(), Model()
    fitter = trainer(ood)
    fitter.fit(model, loader(*TRAIN))
    assert "ood_test/id/flagged" not in fitter.test(model, loader(*TEST))[0]
    fitter = trainer(OODCallback(calibration_data=loader(*blobs(9, 0))))
    with pytest.warns(UserWarning, match="too few"):
        assert "ood_test/id/flagged" not in fitter.test(model, loader(*TEST))[0]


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


@pytest.mark.parametrize("importance", ["head", [1.0] * 16])
def test_weights_for_the_features_put_the_profile_on_the_features(importance):
    ood = OODCallback(feature_importance=importance)
    fitter, model = fit(ood)
    (logged,) = fitter.test(model, loader(*TEST))
    z, head = model.features(TRAIN[0]), model.net[-1]
    profile = CredibilityProfile.fit(z, TRAIN[1], importance, head=head)
    expected = profile.evaluate(model.features(TEST[0]), TEST[1]).score.overall
    assert logged["ood_test/id/creds_labelled"] == pytest.approx(float(expected), abs=1e-4)
