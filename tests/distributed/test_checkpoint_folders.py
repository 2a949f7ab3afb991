"""What sharded strategies leave on disk, and those that are refused, in one process."""

import pickle
from argparse import Namespace
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.distributed import checkpoint

from lightning_ood import GuardedModel, OODCallback, distributed
from lightning_ood.fits import checkpoints
from lightning_ood.fits.checkpoints import weights_at, weights_through
from tests.support import CHECKED, TRAIN, VAL, Model, fit, loader


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("key", ["state_dict", "model"], ids=["FSDP2", "FSDP1"])
def test_a_distributed_checkpoint_gives_its_weights_alone(key):
    weights = Model().state_dict()
    checkpoint.save({key: weights, "optimizer_0": {"step": torch.ones(1)}}, checkpoint_id="a.ckpt")
    torch.testing.assert_close(
        dict(weights_at("a.ckpt", is_own=True)), dict(weights), rtol=0, atol=0
    )


def test_its_metadata_runs_no_code():
    class Touching:
        def __reduce__(self):
            return Path.touch, (Path("ran"),)

    Path("a.ckpt").mkdir()
    Path("a.ckpt/.metadata").write_bytes(pickle.dumps(Touching()))
    with pytest.raises(AttributeError):
        weights_at("a.ckpt", is_own=True)
    assert not Path("ran").exists()


class Trusting:
    """A `CheckpointIO` as they were before Lightning 2.6."""

    calls = 0

    def load_checkpoint(self, path):
        self.calls += 1
        return torch.load(path, weights_only=False)


@pytest.mark.parametrize("is_own", [False, True])
def test_a_plugin_that_builds_any_object_gets_only_this_runs_files(is_own, monkeypatch):
    monkeypatch.setattr(checkpoints, "LOADS_SAFELY", True)
    weights = Model().state_dict()
    torch.save({"state_dict": weights, "config": Namespace()}, "a.ckpt")
    found = weights_through(plugin := Trusting(), "a.ckpt", is_own)
    torch.testing.assert_close(found, dict(weights), rtol=0, atol=0)
    assert plugin.calls == is_own


def test_an_old_torch_reads_no_other_runs_file(monkeypatch):
    monkeypatch.setattr(checkpoints, "LOADS_SAFELY", False)
    torch.save(Model().state_dict(), "a.ckpt")
    with pytest.raises(RuntimeError, match=r"needs torch 2\.10"):
        weights_through(TorchCheckpointIO(), "a.ckpt", is_own=False)


def test_a_folder_laid_out_as_deepspeeds():
    weights = Model().state_dict()
    Path("a.ckpt/checkpoint").mkdir(parents=True)
    torch.save(
        {"module": weights, "config": Path()}, "a.ckpt/checkpoint/mp_rank_00_model_states.pt"
    )
    torch.testing.assert_close(weights_at("a.ckpt", is_own=True), dict(weights), rtol=0, atol=0)


@pytest.mark.parametrize(("mode", "is_last"), [("max", True), ("min", False)])
def test_only_a_checkpoint_with_other_weights_is_sent(mode, is_last, monkeypatch):
    sent, send = [], distributed.tensor_from_first
    monkeypatch.setattr(distributed, "tensor_from_first", lambda x: sent.append(x) or send(x))
    _, model = fit(OODCallback(CHECKED), ModelCheckpoint(monitor="epoch", mode=mode))
    assert len(sent) == (0 if is_last else len(model.state_dict()))


class XLAStrategy(SingleDeviceStrategy):
    """The real ones need their libraries."""


class DeepSpeedStrategy(SingleDeviceStrategy):
    zero_stage_3 = True


@pytest.mark.parametrize("strategy", [XLAStrategy, DeepSpeedStrategy])
def test_xla_and_stage_3_are_refused_before_training(strategy):
    with pytest.raises(ValueError, match="neither DeepSpeed's stage 3 nor XLA"):
        fit(OODCallback(), strategy=strategy())


def test_a_guard_refuses_stage_3s_parameters():
    model = Model()
    model.net[0].weight.ds_id = 0
    with pytest.raises(ValueError, match="stage 3"):
        GuardedModel.fit(model, loader(*TRAIN), loader(*VAL))
