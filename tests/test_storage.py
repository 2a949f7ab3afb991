import json
import shutil
import time
from pathlib import Path

import pytest
import safetensors.torch
import torch

from lightning_ood import DetectorSuite, GuardedModel, OODCallback
from lightning_ood.detectors import CATALOGUE, KNN
from tests.support import FAR, TEST, TRAIN, VAL, Model, loader, python, trainer
from tests.test_detectors import NearestMean

SAVED = Path(__file__).parent / "saved"


@pytest.fixture
def suite():
    return DetectorSuite([KNN(3, name='a "/$name'), "kde"], alpha=0.1).fit(*TRAIN).calibrate(VAL[0])


@pytest.mark.parametrize(
    "path", ["new [folder]/suite.safetensors", "memory://bucket/suite.safetensors"]
)
def test_round_trip(suite, path):
    suite.save(path)
    suite.save(path)
    loaded = DetectorSuite.load(path)
    torch.testing.assert_close(loaded.score(FAR), suite.score(FAR), rtol=0, atol=0)
    assert loaded.is_ood(VAL[0]).equal(suite.is_ood(VAL[0]))
    assert list(loaded.fit(*VAL).detectors) == list(suite.detectors)


def test_format_version_1_still_opens():
    """The files hold every detector that one model can have, and must never be regenerated."""
    expected = safetensors.torch.load_file(SAVED / "v1-expected.safetensors")
    model = Model()
    model.load_state_dict(safetensors.torch.load_file(SAVED / "v1-model.safetensors"))
    suite = DetectorSuite.load(SAVED / "v1-suite.safetensors")
    x = expected.pop("x")
    found = suite.score(model.features(x)) | {
        "p_value": GuardedModel(model, suite)(x).p_value,
        "vus": suite.profile.vus().per_class,
    }
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)
    assert set(suite.detectors) <= set(CATALOGUE)


def test_checkpoint_state_of_version_1_still_leads_to_its_fit():
    shutil.copy(SAVED / "v1-suite.safetensors", "ood.safetensors")
    checkpoint = {
        "state_dict": safetensors.torch.load_file(SAVED / "v1-model.safetensors"),
        "pytorch-lightning_version": "2.6.0",
        "callbacks": {},
        "lightning_ood": {"version": 1, "folders": {"ood": [str(Path.cwd())]}},
    }
    Path("moved").mkdir()
    torch.save(checkpoint, "moved/model.ckpt")
    (logged,) = trainer(OODCallback()).test(Model(), loader(*TEST), ckpt_path="moved/model.ckpt")
    assert logged["ood_test/id/flagged"] < 0.15


def test_own_detector_is_passed_in_and_never_imported():
    suite = DetectorSuite([NearestMean(sign=2.0), "knn"]).fit(*TRAIN)
    suite.save("own")
    with pytest.raises(ValueError, match=r"NearestMean.*detectors="):
        DetectorSuite.load("own")
    torch.testing.assert_close(
        DetectorSuite.load("own", [NearestMean]).score(FAR), suite.score(FAR)
    )


def test_files_that_are_not_ours_are_named(suite):
    suite.save("good")
    content = Path("good").read_bytes()
    header = {"format": "lightning_ood", "version": "2", "tree": json.dumps({})}
    torch.save({}, "pickle")
    cases = [
        (b"", "truncated"),
        (content[:100], "truncated"),
        (content[:-10], "truncated"),
        (Path("pickle").read_bytes(), "not a safetensors file"),
        (safetensors.torch.save({"w": FAR}), "not written by this library"),
        (safetensors.torch.save({"w": FAR}, header), "version 2, newer"),
    ]
    for damaged, message in cases:
        Path("bad").write_bytes(damaged)
        with pytest.raises(ValueError, match=message):
            DetectorSuite.load("bad")


SAVER = """
import torch
from lightning_ood import DetectorSuite
suite = DetectorSuite(["knn"]).fit(torch.randn(20_000, 512))
while True:
    suite.save("suite")
"""


def test_killing_the_process_while_it_saves_leaves_the_earlier_file():
    process, deadline = python("-c", SAVER), time.monotonic() + 120
    while not (Path("suite").exists() and list(Path().glob("suite.*.tmp"))):
        assert time.monotonic() < deadline
    process.kill()
    process.communicate()
    assert DetectorSuite.load("suite").detectors["knn"].points.shape == (20_000, 512)
