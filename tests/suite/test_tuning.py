import numpy as np
import pytest
import torch
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from lightning_ood import DetectorSuite
from lightning_ood.detectors import KNN, MSP, Mahalanobis
from lightning_ood.rows import Rows
from lightning_ood.suite import Combiner, tuning
from lightning_ood.suite.suite import fit_of
from lightning_ood.suite.tuning import Nearness, tune
from tests.support import CENTRES, HEAD, blobs

# A step that no class takes, and that is small beside the ID rows' own spread.
UNSEEN = 2.5 * torch.linalg.svd(CENTRES).Vh[-1]


def noise(*shape, seed):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def draw(count, seed, kind="id"):
    """Near rows differ in their features alone, and shifted ones in their view alone."""
    features, labels = blobs(count, seed)
    stage = 3 + noise(count, 12, seed=seed + 1000)
    stage[:, 0] += 3 * (kind == "shifted")
    features = (features + UNSEEN * (kind == "near")) * (100 if kind == "broken" else 1)
    return Rows(features=features, views={"stage": stage}, labels=labels)


TRAIN, INSIDE, VAL, TEST = draw(600, 1), draw(300, 2), draw(500, 3), draw(1500, 4)
NEAR = draw(32, 5, "near")


def fitted(*detectors, **options):
    suite = DetectorSuite(detectors or None, **options)
    return fit_of(suite.fit(TRAIN.features, TRAIN.labels, head=HEAD, views=TRAIN.views))


def combined(fit, rows):
    return fit.score(fit.conform(rows))["combined"]


def area(inside, outside):
    scores = torch.cat([inside, outside])
    return 100 * roc_auc_score(np.arange(len(scores)) >= len(inside), scores)


def error(fit, kind):
    return 100 - area(combined(fit, TEST), combined(fit, draw(1000, 6, kind)))


def calibrated(fit):
    return fit.calibrated(fit.score(fit.conform(VAL)), VAL)


def flagged(fit, rows):
    return float((fit.p_value(combined(fit, rows)) <= 0.05).float().mean())


@pytest.fixture(scope="module")
def default():
    return fitted()


@pytest.fixture(scope="module")
def tuned(default):
    return tune(default, INSIDE, NEAR)


@pytest.mark.parametrize("count", [10, 32, 256])
@pytest.mark.parametrize(("kind", "other"), [("near", "shifted"), ("shifted", "near")])
def test_outliers_help_with_their_kind_and_cost_little_elsewhere(default, kind, other, count):
    fit = tune(default, INSIDE, draw(count, 7, kind))
    assert error(fit, kind) < (0.9 if count == 10 else 2 / 3) * error(default, kind)
    assert error(fit, other) < error(default, other) + 3


def test_id_rows_as_outliers_change_little(default):
    fits = [tune(default, INSIDE, draw(32, seed)) for seed in range(10, 20)]
    for kind in ("near", "shifted"):
        assert abs(np.mean([error(fit, kind) for fit in fits]) - error(default, kind)) < 1


def test_outliers_get_no_weight_for_being_near_themselves():
    inside, outliers = noise(300, 300, seed=1), noise(200, 300, seed=2)
    learned = Nearness().learn(inside, outliers)
    assert area(*(learned.score(Rows(features=each)) for each in (inside, outliers))) == 100
    assert 35 < area(*tuning._cross_fitted(inside, outliers)) < 65


def test_false_alarms_keep_their_rate_and_broken_rows_stay_flagged(tuned):
    fit = calibrated(tuned)
    assert 0.025 < flagged(fit, TEST) < 0.075
    assert flagged(fit, draw(200, 8, "broken")) == 1


def test_other_scores_stay_as_they_were(default, tuned):
    before, after = (fit.score(fit.conform(TEST)) for fit in (default, tuned))
    assert set(after) - set(before) == {"nearness", "nearness_stage"}
    assert {"novelty", "shift"} < set(before)
    assert all(after[name].equal(before[name]) for name in set(before) - {"combined"})


def test_rows_without_views_are_tuned_too(default, tuned):
    plain = calibrated(tuned).without_views()
    assert "nearness_stage" not in plain.detectors
    assert error(plain, "near") < 2 / 3 * error(default.without_views(), "near")
    assert 0.025 < flagged(plain, TEST) < 0.075


def test_neither_order_nor_repeats_nor_unscorable_rows_matter(default, tuned):
    unscorable = draw(3, 9)
    unscorable.features[0, 0], unscorable.features[1, 1] = torch.inf, torch.nan
    unscorable.views["stage"][2, 0] = torch.nan
    order = torch.randperm(40, generator=torch.Generator().manual_seed(0))
    fit = tune(default, INSIDE, Rows.cat([NEAR, NEAR[:5], unscorable])[order])
    torch.testing.assert_close(combined(fit, TEST), combined(tuned, TEST))
    assert combined(fit, unscorable).isposinf().all()


def test_the_callers_modes_do_not_matter(default, tuned):
    with torch.inference_mode(), torch.autocast("cpu"):
        fit = tune(default, INSIDE, draw(32, 5, "near"))
    assert combined(fit, TEST).equal(combined(tuned, TEST))


def test_gross_outliers_leave_the_rest_in_order(default):
    fit = tune(default, INSIDE, NEAR.replace(features=1e12 * NEAR.features))
    assert combined(fit, TEST).isfinite().all()
    assert error(fit, "shifted") < error(default, "shifted") + 1


@pytest.mark.parametrize(
    "outliers",
    [NEAR.replace(features=NEAR.features * torch.inf), NEAR[torch.zeros(20, dtype=torch.long)]],
    ids=["infinite", "copies"],
)
def test_outliers_that_teach_nothing_leave_the_fit_alone(default, outliers):
    with pytest.warns(UserWarning, match="Nothing was learned"):
        assert tune(default, INSIDE, outliers) is default


def test_refusals(default):
    with pytest.raises(ValueError, match="found 9 and 300"):
        tune(default, INSIDE, NEAR[:9])
    with pytest.raises(ValueError, match="found 32 and 9"):
        tune(default, INSIDE[:9], NEAR)
    with pytest.raises(ValueError, match="named 'nearness'"):
        tune(fitted(KNN(name="nearness")), INSIDE, NEAR)


class Largest(Combiner):
    def fit(self, detectors, scores):
        self.scales, self.centres = torch.std_mean(scores, 1, keepdim=True)

    def join(self, scores):
        standard = (scores - self.centres) / self.scales
        return {"combined": standard.amax(0), "least": standard.amin(0)}


@pytest.mark.parametrize(
    ("detectors", "combiner"),
    [
        (["energy"], "evidence"),
        ([Mahalanobis(view="stage")], "evidence"),
        (["knn", "msp"], "mean"),
        (["knn", Mahalanobis(view="stage")], Largest()),
    ],
)
def test_any_detectors_and_rule(detectors, combiner):
    before = fitted(*detectors, combiner=combiner)
    after = calibrated(tune(before, INSIDE, NEAR))
    assert error(after, "near") < 2 / 3 * error(before, "near")
    assert set(before.score(before.conform(TEST))) < set(after.calibration)


def test_a_detector_that_is_only_reported_or_only_for_the_tail_gets_no_weight():
    fit = fitted("msp", KNN(influence=0), Mahalanobis(tail_only=True))
    outliers = NEAR.replace(features=3 * NEAR.features)
    assert not {"knn", "mahalanobis"} & set(tune(fit, INSIDE, outliers).combiner.weights)


def test_a_fitted_temperature_keeps_what_was_learned():
    before = fitted(MSP(fit_temperature=True), "knn")
    after = calibrated(tune(before, INSIDE, NEAR))
    assert after.detectors["msp"].temperature != 1
    assert error(after, "near") < 2 / 3 * error(before, "near")


@pytest.mark.parametrize("detectors", [(), (Mahalanobis(view="stage"),)])
def test_the_rule_is_relearned_without_a_lost_view(detectors):
    fit = tune(fitted(*detectors), INSIDE, NEAR)
    kept = {name: each for name, each in fit.detectors.items() if each.view is None}
    scores = {name: fit.score(fit.conform(VAL))[name] for name in (*kept, "combined")}
    fit = fit._replace(detectors=kept, example=fit.example.replace(views={}))
    assert error(fit.calibrated(scores, None, relearn=True), "near") < 15


def test_logits_alone_are_reweighed():
    def logits(count, seed, offset=0.0):
        return Rows(logits=noise(count, 5, seed=seed) + offset)

    suite = DetectorSuite(["energy", "msp", "entropy"]).fit(logits=logits(500, 1).logits)
    fits = fit_of(suite), tune(fit_of(suite), logits(300, 2), logits(32, 3, -1))
    before, after = (
        area(combined(f, logits(900, 4)), combined(f, logits(900, 5, -1))) for f in fits
    )
    assert after > before + 5


def test_an_unlabelled_table_in_any_units_with_a_constant_column():
    def scores(units):
        def table(rows):
            return Rows(features=torch.cat([rows.features * units, torch.ones(len(rows), 1)], 1))

        nearness = Nearness().learn(table(INSIDE).features, table(NEAR).features)
        fit = tune(fit_of(DetectorSuite().fit(table(TRAIN).features)), table(INSIDE), table(NEAR))
        assert area(combined(fit, table(TEST)), combined(fit, table(draw(500, 6, "near")))) > 85
        return nearness.score(table(TEST))

    torch.testing.assert_close(scores(torch.logspace(-3, 3, 8)), scores(1), atol=1e-4, rtol=0)


def test_segmentation_is_tuned_through_its_views():
    def maps(rows, seed):
        return noise(len(rows), 3, 4, 4, seed=seed)

    def rows_of(fit, rows, seed):
        return Rows(fit.example.task, logits=maps(rows, seed), views=rows.views)

    suite, shifted = DetectorSuite(task="segmentation"), draw(500, 6, "shifted")
    before = fit_of(suite.fit(logits=maps(TRAIN, 1), views=TRAIN.views))
    given = rows_of(before, INSIDE, 2), rows_of(before, shifted[:32], 3)
    after = tune(before, *given)
    areas = [
        area(combined(fit, rows_of(fit, TEST, 4)), combined(fit, rows_of(fit, shifted[32:], 5)))
        for fit in (before, after)
    ]
    assert areas[1] > areas[0] + 5
    assert after.fallback is before.fallback
    with pytest.raises(ValueError, match="each pixel"):
        tune(before.without_views(), *given)


def test_what_is_stored_is_bounded(default, monkeypatch):
    monkeypatch.setattr(tuning, "MOST_ROWS", 50)
    monkeypatch.setattr(tuning, "_MOST_COLUMNS", 5)
    fit = tune(default, INSIDE, draw(200, 7, "shifted"))
    nearness = fit.detectors["nearness_stage"]
    assert (nearness.whitening.shape, nearness.directions.shape) == ((5, 5), (50, 5))
    assert error(fit, "shifted") < error(default, "shifted")


def test_the_regression_reaches_its_optimum():
    inside = noise(4, 400, seed=1).double().abs()
    outliers = noise(4, 40, seed=2).double().abs() * torch.tensor([[1.5], [3], [1], [0.2]])
    weights, bias = tuning._regression(inside, outliers)
    weights, inside, outliers = np.array(weights), inside.numpy(), outliers.numpy()
    alarms, misses = expit(weights @ inside + bias), expit(-weights @ outliers - bias)
    slopes = ((inside * alarms).mean(1) - (outliers * misses).mean(1)) * 400 * 40 / 440
    slopes += tuning._RIDGE * (weights - [0.5, 0, 0, 0])
    slopes[1:] += tuning._LASSO * np.sqrt(400 * 40 / 440)
    assert (weights > 0).tolist() == [True, True, False, False]
    assert alarms.mean() == pytest.approx(misses.mean(), abs=1e-6)
    assert abs(slopes[:2]).max() < 1e-4 < slopes[2:].min()


def test_it_moves_between_devices(tuned):
    moved = tuned.to("meta")
    tensors = [*moved.combiner.rarity, moved.combiner.untuned.weights]
    assert all(each.is_meta for each in [*tensors, moved.detectors["nearness"].directions])
    assert tuned.combiner.untuned.weights.is_cpu


def test_it_exports_with_any_batch_size(tuned):
    class Scorer(torch.nn.Module):
        def forward(self, features, stage):
            return tuned.score(Rows(features=features, views={"stage": stage}))["combined"]

    batch = {0: torch.export.Dim.DYNAMIC}
    example = NEAR.features, NEAR.views["stage"]
    program = torch.export.export(Scorer(), example, dynamic_shapes=(batch, batch)).module()
    torch.testing.assert_close(program(TEST.features, TEST.views["stage"]), combined(tuned, TEST))
