import numpy as np
import pytest
import torch
from sklearn import metrics

from lightning_ood import OODAUROC, FPRAtTPR, OODAveragePrecision
from lightning_ood import functional as F
from lightning_ood.functional.ranking import SortedScores


def sample(seed, scale=1.0, shift=0.0, decimals=1):
    rng = np.random.default_rng(seed)
    is_ood = rng.random(300) < 0.3
    return (rng.normal(size=300) + is_ood).round(decimals) * scale + shift, is_ood


def sklearn_fpr(scores, positives, tpr):
    fprs, tprs, _ = metrics.roc_curve(positives, scores, drop_intermediate=False)
    return fprs[np.argmax(tprs >= tpr)]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("scale", "shift"), [(1, 0), (1e-30, 0), (1e30, 0), (1e-3, 1e9), (-500, 20)]
)
def test_matches_scikit_learn_with_ties_on_any_range(seed, scale, shift):
    scores, is_ood = sample(seed, scale, shift, decimals=seed)
    assert F.auroc(scores, is_ood) == pytest.approx(metrics.roc_auc_score(is_ood, scores))
    for positive, s, y in (("ood", scores, is_ood), ("id", -scores, ~is_ood)):
        expected = metrics.average_precision_score(y, s)
        assert F.average_precision(scores, is_ood, positive) == pytest.approx(expected)
        for tpr in (0, 0.5, 0.95, 1):
            assert F.fpr_at_tpr(scores, is_ood, tpr, positive) == pytest.approx(
                sklearn_fpr(s, y, tpr)
            )


def test_one_sort_gives_all_three():
    scores, is_ood = sample(0)
    assert F.ranking_metrics(scores, is_ood) == {
        "auroc": F.auroc(scores, is_ood),
        "average_precision": F.average_precision(scores, is_ood),
        "fpr95": F.fpr_at_tpr(scores, is_ood),
    }


def test_roc_curve_encloses_the_auroc():
    scores, is_ood = map(torch.as_tensor, sample(1))
    fpr, tpr = SortedScores.split(scores, is_ood).ranking().roc_curve()
    assert torch.trapezoid(tpr, fpr) == pytest.approx(F.auroc(scores, is_ood))


def test_cases_that_broke_other_libraries():
    assert F.auroc([98, 99, 100, 101], [0, 0, 1, 1]) == 1
    metric = OODAUROC()
    for score, label in ((1.2, 1), (0.97, 0), (1.7, 1)):
        metric.update(torch.tensor([score]), torch.tensor([label]))
    assert metric.compute() == 1
    scores, is_ood = [*range(1, 21), 0, 0, *[100] * 18], [0] * 20 + [1] * 20
    assert F.fpr_at_tpr(scores, is_ood) == 1
    assert F.fpr_at_tpr(scores, is_ood, positive="id") == pytest.approx(0.1)
    assert F.aurc([1, 2, 3, 4], [0, 1, 0, 1]) == pytest.approx(1 / 3)


def test_other_forms_of_input():
    scores, is_ood = sample(0, decimals=0)
    expected = F.auroc(scores, is_ood)
    assert F.auroc(torch.tensor(scores).bfloat16(), is_ood.astype(float)) == expected
    assert F.auroc(scores[::-1, None], is_ood[::-1].astype(np.uint8)) == expected
    assert F.auroc(scores.astype(int) + 2**40, list(is_ood)) == expected
    assert F.auroc([-np.inf, 0, np.inf], [0, 0, 1]) == 1


def test_one_class_warns_and_gives_nan():
    with pytest.warns(UserWarning, match="both ID and OOD"):
        assert F.auroc([1.0, 2.0], [0, 0]).isnan()


@pytest.mark.parametrize(
    ("scores", "is_ood", "message"),
    [
        ([1, np.nan], [0, 1], "NaN"),
        ([1, 2], [0, 2], "binary"),
        ([1, 2], [-1, 1], "binary"),
        ([1, 2], [0, 0.5], "binary"),
        ([1, 2, 3], [0, 1], "one value for each"),
        ([], [], "empty"),
        (["a", "b"], [0, 1], "numbers"),
    ],
)
def test_bad_input(scores, is_ood, message):
    with pytest.raises(ValueError, match=message):
        F.auroc(scores, is_ood)


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1, 1000), (1e-20, 0), (1e-4, -1)])
def test_bounded_mode_is_within_its_bound_and_ignores_batching(scale, shift):
    is_ood = torch.rand(1_500_000) < 0.2
    scores = (torch.randn(len(is_ood)) + is_ood) * scale + shift
    whole, rising, other = (OODAUROC(bounded=True) for _ in range(3))
    whole.update(scores, is_ood)
    first, *rest = scores.argsort().split([1_100_000, 300_000, 100_000])
    rising.update(scores[first], is_ood[first])
    for part in rest:
        other.update(scores[part], is_ood[part])
    other.merge_state(rising)
    assert whole.compute() == other.compute()
    error = abs(whole.compute() - F.auroc(scores, is_ood))
    assert error <= min(1e-5, whole.error_bound() + 1e-12)
    assert sum(t.nbytes for part in whole.metric_state.values() for t in part) < 25e6


@pytest.mark.parametrize("positive", ["ood", "id"])
def test_bounded_precision_and_fpr(positive):
    scores, is_ood = sample(0, decimals=2)
    precision, fpr = OODAveragePrecision(positive, True), FPRAtTPR(0.9, positive, True)
    assert precision(scores, is_ood) == pytest.approx(F.average_precision(scores, is_ood, positive))
    assert fpr(scores, is_ood) == pytest.approx(F.fpr_at_tpr(scores, is_ood, 0.9, positive))
