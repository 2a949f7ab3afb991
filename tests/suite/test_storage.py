import errno
import json
import os
import time
from pathlib import Path

import pytest
import safetensors.torch
import torch

from lightning_ood import DetectorSuite
from lightning_ood.detectors import KNN
from lightning_ood.suite import storage
from tests.detectors.samples import NearestMean
from tests.support import FAR, TRAIN, VAL, python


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
    header = {"format": "lightning_ood", "version": "3", "tree": json.dumps({})}
    torch.save({}, "pickle")
    cases = [
        (b"", "truncated"),
        (content[:100], "truncated"),
        (content[:-10], "truncated"),
        (Path("pickle").read_bytes(), "not a safetensors file"),
        (safetensors.torch.save({"w": FAR}), "not written by this library"),
        (safetensors.torch.save({"w": FAR}, header), "version 3, newer"),
    ]
    for damaged, message in cases:
        Path("bad").write_bytes(damaged)
        with pytest.raises(ValueError, match=message):
            DetectorSuite.load("bad")


def test_damage_anywhere_is_noticed(suite):
    suite.save("good")
    content = Path("good").read_bytes()
    header = 8 + int.from_bytes(content[:8], "little")
    changed = [content.replace(b'alpha\\": 0.1', b'alpha\\": 0.2')]
    for start in (header, (header + len(content)) // 2, len(content) - 1):
        changed.append(content[:start] + bytes([content[start] ^ 1]) + content[start + 1 :])
    for damaged in changed:
        Path("bad").write_bytes(damaged)
        with pytest.raises(ValueError, match="checksum"):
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
    DetectorSuite(["knn"]).fit(*TRAIN).save("suite")
    assert os.listdir() == ["suite"]


@pytest.mark.parametrize("lacking", [["rename", "replace"], ["fsync"]])
def test_a_mount_that_lacks_a_call(suite, monkeypatch, lacking):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    for name in lacking:
        monkeypatch.setattr(os, name, refuse)
    suite.save("suite")
    suite.save("suite")
    assert os.listdir() == ["suite"]
    assert DetectorSuite.load("suite").alpha == 0.1


def test_tensors_are_stored_in_a_narrower_type_only_where_that_is_exact():
    halves = torch.randn(100_000).half().float()
    nearly = torch.cat([halves, torch.tensor([0.1])])
    counts = torch.arange(100_000)
    tree = {"twice": [halves, halves], "nearly": nearly, "counts": counts, "large": counts << 40}
    storage.write("tree.safetensors", tree)
    assert os.path.getsize("tree.safetensors") < 100_100 * (2 + 4 + 4 + 8)
    torch.testing.assert_close(storage.read("tree.safetensors"), tree, rtol=0, atol=0)
