"""One contract for every Metric. `test_distributed.py` runs it on real ranks."""

import pickle

import lightning as L
import matplotlib
import pytest
import torch
from lightning_utilities import apply_to_collection
from matplotlib import pyplot
from torchmetrics import MetricCollection

import lightning_ood as ood
from lightning_ood import functional as F
from tests.metrics.cases import CASES, COV, IS_OOD, MEAN, ROWS, SCORES, X, assert_result
from tests.support import loader, trainer

matplotlib.use("Agg")
HALVES = torch.arange(ROWS).chunk(2)


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]


def updated(case, *batches):
    metric = case.make()
    for rows in batches:
        metric.update(*case.arguments(rows))
    return metric


def test_every_exported_metric_is_under_contract():
    assert {type(case.make()).__name__ for case in CASES.values()} == set(ood.metrics.__all__)


@pytest.mark.parametrize("size", [1, 7, ROWS])
def test_update_ignores_batching_and_order(case, size):
    assert_result(updated(case, *torch.randperm(ROWS).split(size)).compute(), case)


def test_forward_gives_the_batch_and_keeps_the_whole(case):
    metric = case.make()
    for rows in HALVES:
        assert_result(metric(*case.arguments(rows)), case, rows)
    assert_result(metric.compute(), case)


def test_reset_and_compute_again(case):
    metric = updated(case, HALVES[0])
    metric.compute()
    metric.reset()
    metric.update(*case.arguments(HALVES[1]))
    assert_result(metric.compute(), case, HALVES[1])
    metric.update(*case.arguments(HALVES[0]))
    assert_result(metric.compute(), case)


def test_merge_state(case):
    total, first, second = case.make(), updated(case, HALVES[0]), updated(case, HALVES[1])
    for other in (first, case.make(), second.metric_state):
        total.merge_state(other)
    assert_result(total.compute(), case)
    assert_result(first.compute(), case, HALVES[0])
    with pytest.raises(ValueError, match="same options"):
        total.merge_state(ood.EntropyScore(bins=3))


def restored(metric, fresh):
    for each in (metric, fresh):
        each.persistent(True)
    fresh.load_state_dict(metric.state_dict())
    return fresh


@pytest.mark.parametrize(
    "copy", [lambda m, _: m.clone(), lambda m, _: pickle.loads(pickle.dumps(m)), restored]
)
def test_copies_are_independent(case, copy):
    metric = updated(case, HALVES[0])
    twin = copy(metric, case.make())
    twin.update(*case.arguments(HALVES[1]))
    assert_result(twin.compute(), case)
    assert_result(metric.compute(), case, HALVES[0])


def test_in_a_collection_with_update_and_forward_mixed(case):
    collection = MetricCollection({"a": case.make(), "b": case.make()})
    for _ in range(2):
        collection.reset()
        first, second, third = torch.arange(ROWS).chunk(3)
        collection.update(*case.arguments(first))
        collection(*case.arguments(second))
        collection.update(*case.arguments(third))
        for result in collection.compute().values():
            assert_result(result, case)


def test_casts_autocast_and_inference_mode_change_nothing(case):
    parent = torch.nn.ModuleList([case.make()])
    with torch.inference_mode(), torch.autocast("cpu"):
        parent[0].update(*case.arguments(HALVES[0]))
    parent.to(torch.bfloat16).half()
    parent[0].update(*case.arguments(HALVES[1]))
    with torch.autocast("cpu"):
        assert_result(parent[0].compute(), case)


def test_keeps_neither_a_graph_nor_the_callers_memory(case):
    arguments = apply_to_collection(
        case.arguments(slice(None)),
        torch.Tensor,
        lambda t: t.clone().requires_grad_(t.is_floating_point()),
    )
    metric = case.make()
    metric(*arguments)
    apply_to_collection(arguments, torch.Tensor, lambda t: t.detach().zero_())
    assert not any(t.requires_grad for part in metric.metric_state.values() for t in part)
    assert_result(metric.compute(), case)


def test_nan_is_refused_and_changes_nothing(case):
    metric = updated(case, slice(None))
    bad = apply_to_collection(case.arguments(slice(5)), torch.Tensor, lambda t: t * torch.nan)
    for call in (metric.update, metric):
        with pytest.raises(ValueError, match="NaN"):
            call(*bad)
    assert_result(metric.compute(), case)


def test_plot(case):
    figure, axes = updated(case, slice(None)).plot()
    assert axes.lines
    pyplot.close(figure)


@pytest.mark.parametrize("precision", ["32-true", "bf16-true", "bf16-mixed"])
def test_logs_from_a_real_trainer(precision):
    scalars = {name: case for name, case in CASES.items() if name not in ("curve", "policy")}

    class Logging(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.metrics = torch.nn.ModuleDict(
                {name: case.make() for name, case in scalars.items()}
            )

        def validation_step(self, batch):
            for name, metric in self.metrics.items():
                metric.update(*scalars[name].arguments(batch[0]))
                self.log(name, metric)

    model = Logging()
    for rows in (HALVES[0], torch.arange(ROWS)):
        (logged,) = trainer(precision=precision).validate(
            model, loader(rows, batch_size=7), verbose=False
        )
        for name, case in scalars.items():
            assert_result(torch.tensor(logged[name]), case, rows)


@pytest.mark.parametrize(
    "name", ["auroc", "bounded", "aurc", "typicality", "entropy", "credibility"]
)
def test_update_never_reads_a_value_back_from_an_accelerator(name):
    """Reading a value from the meta device raises, where a GPU would only stall."""
    case = CASES[name]
    metric = case.make().to("meta")
    for rows in HALVES:
        metric.update(
            *apply_to_collection(case.arguments(rows), torch.Tensor, lambda t: t.to("meta"))
        )
    assert any(t.is_meta for part in metric._state.values() for t in part)


def test_a_collection_shares_only_what_is_the_same():
    bins = MetricCollection({"a": ood.EntropyScore(2, False), "b": ood.EntropyScore(5, False)})
    for samples in (torch.ones(8, 3), X.T):
        bins.update(samples)
    assert bins.compute()["a"] < bins.compute()["b"]
    ranked = MetricCollection([ood.OODAUROC(), ood.OODAveragePrecision(), ood.FPRAtTPR()])
    for rows in HALVES:
        ranked.update(SCORES[rows], IS_OOD[rows])
        assert list(ranked.compute().values())[1] > 0
    assert len(ranked.compute_groups) == 1
    assert ranked.compute()["OODAUROC"] == F.auroc(SCORES, IS_OOD)


@pytest.mark.parametrize("name", ["auroc", "aurc", "curve"])
def test_row_ids_drop_repeats(name):
    case, metric = CASES[name], CASES[name].make()
    for rows in (*HALVES, torch.tensor([0, 1, 1])):
        metric.update(*case.arguments(rows), ids=rows)
    assert_result(metric.compute(), case)
    with pytest.raises(ValueError, match="every update"):
        metric.update(*case.arguments(HALVES[0]))


def test_row_ids_that_two_datasets_share_are_refused():
    metric = ood.OODAUROC()
    metric.update([1.0, 2.0], [0, 1], ids=[0, 0])
    with pytest.raises(ValueError, match="same id"):
        metric.compute()


def test_state_stays_short_over_many_batches():
    metric = ood.OODAUROC()
    for _ in range(1000):
        metric.update(SCORES, IS_OOD)
    assert len(metric.scores) <= 10


def test_a_covariance_is_factorised_once_until_it_changes():
    metric, cov = ood.MahalanobisDistance(), COV.clone()
    with torch.profiler.profile() as profile:
        for _ in range(3):
            before = metric(X, MEAN, cov.numpy())
    assert [event.name for event in profile.events()].count("aten::linalg_cholesky_ex") == 1
    assert metric(X, MEAN, cov.mul_(4).numpy()) == pytest.approx(before / 2)
