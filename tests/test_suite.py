import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch

from lightning_ood import DetectorSuite, NotFittedError
from lightning_ood.detectors import KNN, MSP
from tests.support import CENTRES, FAR, TEST, TRAIN, VAL, blobs

HEAD = CENTRES / 4, torch.zeros(3)


@pytest.fixture
def suite():
    return DetectorSuite().fit(*TRAIN, head=HEAD).calibrate(VAL[0])


def test_p_values_follow_the_conformal_formula(suite):
    for name, scores in suite.score(TEST[0]).items():
        above = (suite.score(VAL[0])[name] >= scores[:, None]).sum(1)
        assert suite.p_value(TEST[0], name).equal((1 + above).double() / 102)
    assert suite.is_ood(TEST[0], alpha=0.3).equal(suite.p_value(TEST[0]) <= 0.3)
    assert suite.is_ood(FAR[:1]).tolist() == [True]
    assert suite.drift_p_value(FAR) < 1e-6 < 0.01 < suite.drift_p_value(TEST[0])


@pytest.mark.parametrize("detectors", [None, [MSP(fit_temperature=True), "knn"]])
def test_false_alarm_rate_holds_with_little_calibration_data(detectors):
    fitted = DetectorSuite(detectors, alpha=0.1).fit(*blobs(60, 0), head=HEAD)
    rates = [
        fitted.to("cpu")
        .calibrate(*blobs(38 if detectors else 19, seed))
        .is_ood(blobs(100, -seed)[0])
        .float()
        .mean()
        for seed in range(1, 301)
    ]
    assert np.mean(rates) == pytest.approx(0.1, abs=0.012)


def test_calibration_changes_no_score(suite):
    before = suite.score(TEST[0])
    torch.testing.assert_close(suite.calibrate(FAR).score(TEST[0]), before, rtol=0, atol=0)


def test_calibration_fits_a_temperature():
    logits = 2 * torch.randn(4000, 5)
    labels = torch.distributions.Categorical(logits=logits).sample()
    suite = DetectorSuite([MSP(fit_temperature=True)]).fit(logits=4 * logits)
    with pytest.raises(ValueError, match="labels"):
        suite.calibrate(logits=4 * logits)
    suite.calibrate(labels=labels, logits=4 * logits)
    assert suite.detectors["msp"].temperature == pytest.approx(4, rel=0.1)
    assert len(suite.calibration["msp"]) == 2000


@pytest.mark.parametrize(
    ("features", "labels"),
    [
        (lambda x: x.numpy(), lambda y: y.numpy().astype(np.uint8)),
        (lambda x: x.double(), lambda y: y.float()[:, None]),
        (lambda x: pd.DataFrame(x.numpy()), lambda y: (y * 100 - 7).tolist()),
        (lambda x: x.clone().requires_grad_(), lambda y: torch.eye(3)[y] * 0.7 + 0.1),
    ],
)
def test_other_forms_of_input_give_the_same_scores(suite, features, labels):
    other = DetectorSuite().fit(features(TRAIN[0]), labels(TRAIN[1]), head=HEAD)
    torch.testing.assert_close(other.score(features(FAR)), suite.score(FAR), rtol=1e-3, atol=1e-4)


def test_float64_keeps_its_digits():
    near = DetectorSuite(["mahalanobis", "kde"]).fit(*TRAIN).score(FAR)
    distant = DetectorSuite(["mahalanobis", "kde"]).fit(TRAIN[0].double() + 1e9, TRAIN[1])
    for name in ("mahalanobis", "kde"):
        torch.testing.assert_close(
            distant.score(FAR.double() + 1e9)[name], near[name], rtol=1e-2, atol=0
        )


@pytest.mark.parametrize("head", [HEAD, None])
@pytest.mark.parametrize("labelled", [True, False])
def test_streaming_equals_one_fit_even_from_a_reused_buffer(head, labelled):
    streamed, buffer = DetectorSuite(), torch.empty(29, 8)
    for x, y in zip(TRAIN[0].split(29), TRAIN[1].split(29), strict=True):
        streamed.update(buffer.copy_(x), y if labelled else None)
    whole = DetectorSuite().fit(TRAIN[0], TRAIN[1] if labelled else None, head=head)
    torch.testing.assert_close(streamed.fit(head=head).score(FAR), whole.score(FAR))


def test_a_long_stream_that_needs_logits_asks_for_the_head():
    x, y = blobs(50_001, 0)
    with pytest.raises(ValueError, match="head="):
        DetectorSuite(["she"]).update(x, y)
    suite = DetectorSuite(["she"])
    suite.update(x, y, head=HEAD)
    assert len(suite.fit().detectors["she"].patterns) == 3


def test_modes_of_the_caller_change_nothing(suite):
    other = DetectorSuite()
    with torch.inference_mode(), torch.autocast("cpu"):
        other.update(TRAIN[0][:100], TRAIN[1][:100])
    other.update(TRAIN[0][100:], TRAIN[1][100:])
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu"):
            scores = other.fit(head=HEAD).score(FAR)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    torch.testing.assert_close(scores, suite.score(FAR))


def test_real_logits_outrank_the_head():
    logits = 16 * TRAIN[0] @ HEAD[0].T
    scaled = DetectorSuite(["energy"]).fit(TRAIN[0], head=HEAD, logits=logits)
    torch.testing.assert_close(scaled.score(TRAIN[0])["energy"], -logits.logsumexp(1))
    other = DetectorSuite(["energy"]).fit(TRAIN[0], head=HEAD, logits=logits.tanh())
    with pytest.raises(ValueError, match="logits="):
        other.score(TRAIN[0])


def test_a_confident_negative_is_not_ood():
    names = ["msp", "energy", "max_logit", "entropy", "gen"]
    suite = DetectorSuite(names).fit(logits=torch.randn(50))
    for negative, unsure, positive in suite.score(logits=[-9.0, 0.0, 9.0]).values():
        assert negative == pytest.approx(positive)
        assert negative < unsure


def test_neither_the_head_nor_a_detector_is_shared_with_the_user():
    head, knn = torch.nn.Linear(8, 3), KNN()
    suite = DetectorSuite([knn, "energy"]).fit(*TRAIN, head=head)
    before = suite.score(FAR)
    torch.nn.init.zeros_(head.weight)
    DetectorSuite([knn]).fit(FAR)
    torch.testing.assert_close(suite.score(FAR), before)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s.score(FAR[:, :5]), "width"),
        (lambda s: s.score(FAR[0]), r"row\[None\]"),
        (lambda s: s.calibrate(FAR * torch.nan), "NaN"),
        (lambda s: s.fit(FAR[:0]), "empty"),
        (lambda s: s.fit(), "no rows"),
        (lambda s: s.fit(FAR, TRAIN[1]), "each of the 53 rows"),
        (lambda s: s.fit(FAR, FAR[:, 0]), "whole class numbers"),
        (lambda s: s.fit(FAR, head=torch.nn.Linear(5, 3)), "takes 5 features"),
        (lambda s: s.fit(FAR, head=torch.nn.ReLU()), "nn.Linear"),
        (lambda s: s.fit(FAR, logits=TRAIN[0]), "same number of rows"),
        (lambda s: s.p_value(FAR, "kn"), "Did you mean 'knn'"),
        (lambda s: s.is_ood(FAR, alpha=0.001), "101 calibration rows"),
        (lambda s: s.is_ood(FAR, alpha=5), "fraction"),
        (lambda s: DetectorSuite(["mahalonobis"]), "Did you mean 'mahalanobis'"),
        (lambda s: DetectorSuite(["knn", KNN(5)]), "name="),
    ],
)
def test_bad_input_is_named_and_changes_nothing(suite, call, message):
    before = suite.p_value(TEST[0])
    with pytest.raises(ValueError, match=message):
        call(suite)
    assert suite.p_value(TEST[0]).equal(before)


def test_a_bad_batch_or_fit_leaves_the_stream_whole():
    suite = DetectorSuite(["fdbd"])
    suite.update(*TRAIN)
    for bad in (lambda: suite.update(FAR[:, :5]), lambda: suite.update(FAR), suite.fit):
        with pytest.raises(ValueError, match=r"same arguments|needs head"):
            bad()
    expected = DetectorSuite(["fdbd"]).fit(*TRAIN, head=HEAD).score(FAR)
    torch.testing.assert_close(suite.fit(head=HEAD).score(FAR), expected)


def test_missing_steps_are_named(suite):
    with pytest.raises(NotFittedError, match="`fit`"):
        DetectorSuite().score(FAR)
    with pytest.raises(NotFittedError, match="`calibrate`"):
        suite.fit(*TRAIN).is_ood(FAR)


def test_a_memory_map_is_scored_without_a_copy_of_it_all():
    rows = np.random.default_rng(0).random((80_000, 256), np.float32)
    np.save("rows.npy", rows)
    suite = DetectorSuite(["mahalanobis"]).fit(rows[:1000])
    tracemalloc.start()  # It sees NumPy's allocations, and a read-only array has to be copied.
    scores = suite.score(np.load("rows.npy", mmap_mode="r"))["mahalanobis"]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < rows.nbytes / 3
    torch.testing.assert_close(scores[::999], suite.score(rows[::999])["mahalanobis"])


def test_the_members_of_many_rows_stay_with_their_rows():
    members = torch.randn(3, 30_000, 50)
    suite = DetectorSuite(["mutual_information"]).fit(members=members[:, :10])
    found, expected = (suite.score(members=m)["combined"] for m in (members, members[:, ::999]))
    torch.testing.assert_close(found[::999], expected)


def test_one_detectors_p_value_runs_no_other(suite):
    expected = suite.p_value_of(suite.score(TEST[0])["gen"], "gen")
    del suite.detectors["knn"].points
    assert suite.p_value(TEST[0], "gen").equal(expected)
