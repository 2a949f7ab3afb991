import numpy as np
import pytest

from lightning_ood import functional as F


def test_selective_risk_matches_its_definition():
    rng = np.random.default_rng(0)
    scores, loss = rng.normal(size=50), rng.random(50)
    totals, kept = loss[scores.argsort()].cumsum(), np.arange(1, 51)
    assert F.aurc(scores, loss) == pytest.approx((totals / kept).mean())
    assert F.augrc(scores, loss) == pytest.approx((totals / 50).mean())
    expected = kept / 50, totals / kept, np.sort(scores)
    np.testing.assert_allclose(np.stack(F.risk_coverage_curve(scores, loss)), expected)


def test_tied_rows_share_their_loss():
    assert F.aurc([1, 1, 2], [0, 1, 1]) == F.aurc([1, 1, 2], [1, 0, 1])
    assert F.aurc([1, 1, 2], [0, 1, 1]) == pytest.approx((1 / 2 + 1 / 2 + 2 / 3) / 3)


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ({"threshold": 2.5}, (2.5, 0.4, 0.5, 3)),
        ({"coverage": 0.5}, (3, 0.8, 0.25, 1)),
        ({"risk": 0.25}, (3, 0.8, 0.25, 1)),
        ({"risk": 0.1}, (1, 0.2, 0, 4)),
        ({"risk": -1}, (-np.inf, 0, np.nan, 5)),
    ],
)
def test_rejection_policy(target, expected):
    policy = F.rejection_policy([1, 2, 3, 3, 5], [0, 1, 0, 0, 1], **target)
    np.testing.assert_allclose([float(value) for value in policy], expected)


def test_rejection_policy_takes_one_target():
    with pytest.raises(ValueError, match="exactly one"):
        F.rejection_policy([1], [1], coverage=0.5, risk=0.1)
    with pytest.raises(ValueError, match="fraction"):
        F.rejection_policy([1], [1], coverage=80)
