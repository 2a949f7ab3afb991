"""What the suite takes, and what it refuses."""

import numpy as np
import pandas as pd
import pytest
import torch

from lightning_ood import DetectorSuite, NotFittedError
from lightning_ood.detectors import KNN
from tests.support import FAR, HEAD, TEST, TRAIN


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


def test_missing_steps_are_named(suite):
    with pytest.raises(NotFittedError, match="`fit`"):
        DetectorSuite().score(FAR)
    with pytest.raises(NotFittedError, match="`calibrate`"):
        suite.fit(*TRAIN).is_ood(FAR)


@pytest.mark.parametrize("as_view", [False, True])
def test_a_dataframes_columns_are_matched_by_name(as_view):
    def given(table):
        return (
            {"features": x[table.index], "views": {"input": table}}
            if as_view
            else {"features": table}
        )

    x = torch.randn(600, 4) * torch.tensor([1, 10, 100, 1000])
    table = pd.DataFrame(x.numpy(), columns=list("abcd"))
    turned = table[list("dacb")]
    plain = DetectorSuite().fit(**given(table[:400])).calibrate(**given(table[400:500]))
    suite = DetectorSuite()
    suite.update(**given(table[:200]))
    suite.fit(**given(turned[200:400])).calibrate(**given(turned[400:500])).save("suite")
    for each in (suite, DetectorSuite.load("suite")):
        assert each.p_value(**given(turned[500:])).equal(plain.p_value(**given(table[500:])))
        with pytest.raises(ValueError, match=r"lacks \['a'\] and adds \['e'\]"):
            each.score(**given(table.rename(columns={"a": "e"})))


def test_suites_with_their_columns_in_other_orders_do_not_merge():
    table, suites = pd.DataFrame(np.eye(2), columns=["a", "b"]), [DetectorSuite(), DetectorSuite()]
    suites[0].update(table)
    suites[1].update(table[["b", "a"]])
    with pytest.raises(ValueError, match="same order"):
        suites[0].merge(suites[1])
