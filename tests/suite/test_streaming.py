import tracemalloc

import numpy as np
import pytest
import torch

from lightning_ood import DetectorSuite
from tests.support import FAR, HEAD, TRAIN, blobs


@pytest.mark.parametrize("head", [HEAD, None])
@pytest.mark.parametrize("labelled", [True, False])
def test_streaming_equals_one_fit_even_from_a_reused_buffer(head, labelled):
    streamed, buffer = DetectorSuite(), torch.empty(29, 8)
    for x, y in zip(TRAIN[0].split(29), TRAIN[1].split(29), strict=True):
        streamed.update(buffer.copy_(x), y if labelled else None)
    whole = DetectorSuite().fit(TRAIN[0], TRAIN[1] if labelled else None, head=head)
    torch.testing.assert_close(streamed.fit(head=head).score(FAR), whole.score(FAR))


def test_a_long_stream_that_needs_logits_asks_for_the_head():
    x, y = blobs(50_001, 0)
    with pytest.raises(ValueError, match="head="):
        DetectorSuite(["she"]).update(x, y)
    suite = DetectorSuite(["she"])
    suite.update(x, y, head=HEAD)
    assert len(suite.fit().detectors["she"].patterns) == 3


def test_a_bad_batch_or_fit_leaves_the_stream_whole():
    suite = DetectorSuite(["fdbd"])
    suite.update(*TRAIN)
    for bad in (lambda: suite.update(FAR[:, :5]), lambda: suite.update(FAR), suite.fit):
        with pytest.raises(ValueError, match=r"same arguments|needs head"):
            bad()
    expected = DetectorSuite(["fdbd"]).fit(*TRAIN, head=HEAD).score(FAR)
    torch.testing.assert_close(suite.fit(head=HEAD).score(FAR), expected)


def test_a_memory_map_is_scored_without_a_copy_of_it_all():
    rows = np.random.default_rng(0).random((80_000, 256), np.float32)
    np.save("rows.npy", rows)
    suite = DetectorSuite(["mahalanobis"]).fit(rows[:1000])
    tracemalloc.start()  # It sees NumPy's allocations, and a read-only array has to be copied.
    scores = suite.score(np.load("rows.npy", mmap_mode="r"))["mahalanobis"]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < rows.nbytes / 3
    torch.testing.assert_close(scores[::999], suite.score(rows[::999])["mahalanobis"])


def test_the_members_of_many_rows_stay_with_their_rows():
    members = torch.randn(3, 30_000, 50)
    suite = DetectorSuite(["mutual_information"]).fit(members=members[:, :10])
    found, expected = (suite.score(members=m)["combined"] for m in (members, members[:, ::999]))
    torch.testing.assert_close(found[::999], expected)
