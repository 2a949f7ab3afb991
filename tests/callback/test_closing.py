"""After the last epoch, nothing that the callback does costs the weights or the job."""

import os
import signal
import time
from pathlib import Path

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import TensorDataset

from lightning_ood import DetectorSuite, OODCallback
from tests.callback.checkpointing import earliest
from tests.support import CHECKED, FAR, TEST, Model, finished, fit, loader, python


def files():
    return sorted(path.name for path in Path().rglob("*") if path.is_file())


class Unreadable(TensorDataset):
    def __getitem__(self, index):
        if index == 50:
            raise OSError("cannot identify image file")
        return super().__getitem__(index)


@pytest.mark.parametrize("every_n_epochs", [None, 2])
def test_an_unreadable_ood_row_costs_only_its_own_report(every_n_epochs):
    data = {"bad": Unreadable(FAR), "far": FAR}
    ood = OODCallback(CHECKED, ood_data=data, every_n_epochs=every_n_epochs)
    with pytest.warns(UserWarning, match="cannot identify image file"):
        fitter, _ = fit(ood, earliest(filename="best"))
    assert "ood_val/far/combined/auroc" in fitter.callback_metrics
    assert files() == ["best.ckpt", "best.ood.safetensors", "ood.safetensors"]


def test_a_logger_that_raises_costs_only_its_own_log():
    class Offline(CSVLogger):
        def log_metrics(self, metrics, step=None):
            if "ood_train/vus" in metrics:
                raise ConnectionError("offline")

    with pytest.warns(UserWarning, match="offline"):
        fit(OODCallback(dirpath="fits"), logger=[Offline("a"), CSVLogger("b")])
    assert "ood_train/vus" in next(Path("b").rglob("metrics.csv")).read_text()
    assert DetectorSuite.load("fits/ood.safetensors").calibration


def failing_at_the_end(module, batch):
    if module.current_epoch == 2:
        raise RuntimeError("out of memory")
    return module(batch[0])


def test_the_spare_weights_need_no_picklable_trainer_and_overwrite_nothing():
    class Unpicklable(Model):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["function"] = lambda: None

    Path("trained.ckpt").write_text("mine")
    model = Unpicklable()
    with pytest.raises(RuntimeError, match="out of memory"):
        fit(OODCallback(forward=failing_at_the_end), model=model, enable_checkpointing=False)
    assert Path("trained.ckpt").read_text() == "mine"
    torch.testing.assert_close(torch.load("trained-v1.ckpt")["state_dict"], model.state_dict())


def test_fit_returns_if_the_weights_could_not_be_saved():
    class LosingTheDisk(Model):
        def on_train_end(self):
            Path("disk").rmdir() if Path("disk").exists() else None
            Path("disk").touch()

    ood = OODCallback(CHECKED, dirpath="disk")
    with pytest.warns(UserWarning, match="left out"):
        fit(ood, model=LosingTheDisk(), enable_checkpointing=False)
    assert ood.suite.calibration


def test_after_ctrl_c_in_training_the_same_trainer_still_tests():
    class Interrupted(Model):
        def on_train_epoch_end(self):
            raise KeyboardInterrupt

    ood, model, handler = OODCallback(CHECKED), Interrupted(), signal.getsignal(signal.SIGINT)
    with pytest.raises(SystemExit):
        fit(ood, model=model)
    signal.signal(signal.SIGINT, handler)
    assert "ood_test/id/flagged" in model.trainer.test(model, loader(*TEST))[0]


JOB = """
import os, signal, sys, time
from pathlib import Path
import torch
from lightning_ood import OODCallback
from tests.callback.checkpointing import earliest
from tests.support import CHECKED, Model, fit

class Waiting(Model):
    def on_train_end(self):
        if self.global_rank == 0:
            torch.save(self.state_dict(), "expected.weights")
        self.final = self.net[0].weight.detach().clone()

    def forward(self, x):
        # With a best checkpoint, the signal comes while the model holds that one's weights.
        closing = hasattr(self, "final") and (not BEST or not self.final.equal(self.net[0].weight))
        if closing and not Path("sent").exists():
            Path(f"{os.getpid()}.{self.global_rank}.waiting").touch()
            while not Path("sent").exists():
                time.sleep(0.02)
        return super().forward(x)

    def on_fit_end(self):
        print("finished")

signal.signal(signal.SIGINT, signal.default_int_handler)
BEST, DEVICES = sys.argv[1] == "best", int(sys.argv[2])
callbacks = [earliest()] if BEST else []
fit(OODCallback(CHECKED), *callbacks, model=Waiting(), enable_checkpointing=BEST, devices=DEVICES)
"""


def signalled(number, checkpointing, devices=1):
    """The output of a job whose first rank gets the signal in its closing pass."""
    Path("job.py").write_text(JOB)
    process, deadline = python("job.py", checkpointing, devices), time.monotonic() + 120
    try:
        while len(list(Path().glob("*.waiting"))) < devices:
            assert process.poll() is None, process.communicate()[0]
            assert time.monotonic() < deadline
            time.sleep(0.05)
        process.send_signal(number)
    finally:
        Path("sent").touch()
    try:
        return process.communicate(timeout=120)[0]
    finally:
        process.kill()


def assert_holds_the_final_weights(name):
    (path,) = Path().rglob(name)
    expected = torch.load("expected.weights")
    torch.testing.assert_close(torch.load(path)["state_dict"], expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("number", "checkpointing", "devices", "message"),
    [
        (signal.SIGINT, "off", 1, "graceful shutdown"),
        (signal.SIGTERM, "best", 1, "Received SIGTERM"),
        (signal.SIGTERM, "off", 2, "[rank: 1] Received SIGTERM"),
    ],
)
@pytest.mark.slow
def test_a_signal_ends_the_job_as_in_training(number, checkpointing, devices, message):
    output = signalled(number, checkpointing, devices)
    assert message in output
    assert "finished" not in output
    assert "Traceback" not in output
    assert_holds_the_final_weights("trained.ckpt")


def test_slurm_requeues_with_the_final_weights_and_the_next_job_fits(monkeypatch, tmp_path):
    scontrol = tmp_path / "scontrol"
    scontrol.write_text('#!/bin/sh\necho "$@" >> requeued\n')
    scontrol.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    job = {"NTASKS": 1, "JOB_NAME": "job", "JOB_ID": 7, "PROCID": 0, "LOCALID": 0, "NODEID": 0}
    for name, value in job.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert "finished" in signalled(signal.SIGUSR1, "best")
    assert Path("requeued").read_text() == "requeue 7\n"
    assert_holds_the_final_weights("hpc_ckpt_1.ckpt")
    assert "trained.ckpt" not in files()
    Path("checkpoints/ood.safetensors").unlink()
    fitter, _ = fit(OODCallback(CHECKED), earliest())
    assert fitter.ckpt_path.endswith("hpc_ckpt_1.ckpt")
    assert "ood.safetensors" in files()


FORKSERVER = """
from lightning.pytorch.strategies import DDPStrategy
from lightning_ood import OODCallback
from tests.support import *

if __name__ == "__main__":
    ood = OODCallback(CHECKED)
    _, model = fit(ood, devices=1, strategy=DDPStrategy(start_method="forkserver"))
    assert_scores_match(ood.suite.score(model.features(FAR)), model, FAR)
"""


@pytest.mark.slow
def test_forkserver_hands_its_fit_back():
    Path("job.py").write_text(FORKSERVER)
    finished(python("job.py"))
