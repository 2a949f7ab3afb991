"""The same numbers on a GPU, and no waiting for it. Every test skips without one."""

from contextlib import contextmanager
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning_utilities import apply_to_collection

from lightning_ood import CredibilityProfile, DetectorSuite, GuardedModel, OODCallback
from lightning_ood.detectors import CATALOGUE
from tests.metrics.cases import CASES, ROWS, assert_result
from tests.support import (
    CENTRES,
    CHECKED,
    FAR,
    TEST,
    TRAIN,
    Model,
    assert_scores_match,
    by_hand,
    finished,
    fit,
    loader,
    python,
    trainer,
)

pytestmark = pytest.mark.cuda


def on(device, value):
    return apply_to_collection(value, torch.Tensor, lambda tensor: tensor.to(device))


@contextmanager
def reduced_precision():
    torch.set_float32_matmul_precision("high")
    try:
        with torch.autocast("cuda"):
            yield
    finally:
        torch.set_float32_matmul_precision("highest")


@contextmanager
def forbidding_syncs():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_every_detector_under_tf32_and_autocast():
    names, head = [name for name in CATALOGUE if name != "mutual_information"], (CENTRES, None)
    expected = DetectorSuite(names).fit(*TRAIN, head=head).score(FAR)
    with reduced_precision():
        found = DetectorSuite(names).fit(*on("cuda", TRAIN), head=head).score(FAR.cuda())
    torch.testing.assert_close(found, on("cuda", expected), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", CASES)
def test_metric_updates_never_wait(name):
    case, metric = CASES[name], CASES[name].make().cuda()
    first, second = (on("cuda", case.arguments(rows)) for rows in torch.arange(ROWS).chunk(2))
    # The covariance or reference rows are the same objects in each batch, and are factorised once.
    second = (second[0], *first[1:]) if name in ("mahalanobis", "density") else second
    metric.update(*first)
    with reduced_precision(), forbidding_syncs():
        metric.update(*second)
    assert_result(on("cpu", metric.compute()), case)


def test_bad_input_surfaces_at_compute():
    metric = CASES["auroc"].make().cuda()
    metric.update(torch.tensor([1.0, torch.nan]).cuda(), torch.tensor([0, 1]).cuda())
    with pytest.raises(ValueError, match="NaN"):
        metric.compute()


def test_credibility():
    expected, found = (
        CredibilityProfile.fit(*on(device, TRAIN)).evaluate(*on(device, TEST))
        for device in ("cpu", "cuda")
    )
    for read in (
        lambda r: r.score,
        lambda r: r.max_mean(),
        lambda r: r.auc_std(),
        lambda r: r.baseline,
    ):
        torch.testing.assert_close(read(found), on("cuda", read(expected)))


class Strict(L.Callback):
    """Forbids syncs from before the OOD callback's batch hooks until after them."""

    def __init__(self, mode):
        self.mode = mode

    def on_test_batch_start(self, trainer, module, batch, index):
        if index and self.mode == "error":
            torch.cuda.set_sync_debug_mode("error")

    def on_test_batch_end(self, *_):
        if self.mode == "default":
            torch.cuda.set_sync_debug_mode("default")


def test_callback_never_waits_between_batches():
    ood = OODCallback(CHECKED, ood_data={"far": FAR})
    fitter, model = fit(Strict("error"), ood, Strict("default"), accelerator="cuda", devices=1)
    fitter.test(model, loader(*TEST))
    assert_scores_match(ood.scores["id"], model, TEST[0])


def test_nor_for_segmentation():
    data = loader(torch.randn(100, 3, 8, 8), torch.randint(4, (100, 8, 8)))
    ood = OODCallback(reference_data=data)
    tester = trainer(Strict("error"), ood, Strict("default"), accelerator="cuda", devices=1)
    tester.test(Model(torch.nn.Conv2d(3, 4, 1)), data)
    assert len(ood.scores["id"]["combined"]) == 100


def test_guarded_model_follows_to_the_gpu():
    _, model = fit()
    guarded = GuardedModel(model, by_hand(model))
    expected = guarded(TEST[0]).p_value
    torch.testing.assert_close(
        guarded.cuda()(TEST[0].cuda()).p_value, expected.cuda(), atol=0.02, rtol=0
    )


NCCL = """
from lightning_ood import OODAUROC, OODCallback
from tests.support import *

ood = OODCallback(CHECKED)
fitter, model = fit(ood, accelerator="cuda", devices={devices}, strategy="ddp")
fitter.test(model, loader(*TEST))
assert_scores_match(ood.scores["id"], model, TEST[0])
metric = OODAUROC().to(fitter.strategy.root_device)
metric.update(torch.tensor([1.0, 2.0]).cuda(), torch.tensor([0, 1]).cuda())
print(torch.distributed.get_backend(), metric.compute().item())
torch.distributed.barrier()
torch.distributed.destroy_process_group()
"""


@pytest.mark.parametrize("devices", [1, 2])
def test_nccl(devices):
    if torch.cuda.device_count() < devices:
        pytest.skip("needs two GPUs")
    Path("nccl.py").write_text(NCCL.format(devices=devices))
    assert "nccl 1.0" in finished(python("nccl.py"))


def test_noise_that_is_made_on_the_gpu_repeats_from_pass_to_pass():
    def noisy(module, batch):
        return module(batch[0] + torch.randn_like(batch[0]))

    model, state = Model().cuda(), torch.cuda.get_rng_state()
    guard = GuardedModel.fit(model, loader(*TRAIN), loader(*TEST), forward=noisy)
    assert torch.cuda.get_rng_state().equal(state)
    first = guard.evaluate(loader(FAR)).scores
    torch.randn(9, device="cuda")
    torch.testing.assert_close(guard.evaluate(loader(FAR)).scores, first)


SHARDED = """
import torch.distributed as dist
from lightning.pytorch import strategies
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning_ood import GuardedModel, OODCallback
from tests.distributed.sharded import Block, Module, whole
from tests.support import *


def runner(*callbacks):
    return trainer(*callbacks, accelerator="cuda", devices=2, strategy=strategies.{strategy})


best, ood = ModelCheckpoint("run", monitor="epoch"), OODCallback()
runner(ood, best).fit(Module(), loader(*TRAIN), loader(*VAL))
tester = runner(later := OODCallback())
tester.test(Module(), loader(*TEST), ckpt_path=best.best_model_path)
model = Module()
if isinstance(tester.strategy, strategies.DeepSpeedStrategy):
    model.load_state_dict(tester.lightning_module.state_dict())
else:
    model.load_state_dict(whole(tester.strategy.model))
expected = GuardedModel(model, later.suite).evaluate(loader(*TEST)).scores
torch.testing.assert_close(later.scores, expected, rtol=1e-2, atol=1e-2)
print(dist.get_backend(), "agrees")
dist.barrier()
dist.destroy_process_group()
"""


@pytest.mark.parametrize(
    "strategy",
    [
        "FSDPStrategy(auto_wrap_policy={Block})",
        "FSDPStrategy(auto_wrap_policy={Block}, state_dict_type='sharded', cpu_offload=True)",
        "ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)",
        "ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2)",
        "DeepSpeedStrategy(stage=1)",
        "DeepSpeedStrategy(stage=2)",
    ],
)
def test_the_best_sharded_checkpoints_fit_serves_the_plain_model(strategy):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    if "DeepSpeed" in strategy:
        pytest.importorskip("deepspeed")
    Path("sharded.py").write_text(SHARDED.format(strategy=strategy))
    assert "nccl agrees" in finished(python("sharded.py"))
