import pytest
import torch
from scipy import stats

from lightning_ood.rows import Rows
from lightning_ood.statistics import FeatureBank
from lightning_ood.statistics.sampling import row_hashes
from tests.statistics.filling import filled


@pytest.mark.parametrize("size", [100, 5000])
def test_bank_keeps_the_same_rows_however_they_arrive(size):
    rows = Rows(features=torch.randn(2000, 3).half().float())
    whole = filled(lambda: FeatureBank(size), rows, shards=1, size=2000).features()
    assert len(whole) == min(size, 2000)
    assert whole.equal(filled(lambda: FeatureBank(size), rows).features())


def test_bank_is_a_uniform_sample():
    bank = filled(
        lambda: FeatureBank(500), Rows(features=torch.arange(20_000.0)[:, None]), size=999
    )
    assert stats.kstest(bank.features()[:, 0] / 20_000, "uniform").pvalue > 0.01


def test_repeated_rows_cannot_crowd_the_bank():
    rows = Rows(features=(torch.arange(5000.0) % 40)[:, None])
    assert len(filled(lambda: FeatureBank(100), rows).features().unique()) == 40


@pytest.mark.parametrize("shape", [(7,), (8,), (130,), (3, 16, 16)])
@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint8, torch.bfloat16, torch.float32, torch.float64, torch.long]
)
def test_row_hashes_tell_rows_apart_in_any_batch_and_layout(shape, dtype):
    rows = torch.randint(2, (500, *shape)).to(dtype)
    hashes = row_hashes(rows)
    assert len(hashes.unique()) == len(rows.flatten(1).float().unique(dim=0))
    assert row_hashes(rows[1:2]).equal(hashes[1:2])
    assert row_hashes(rows.transpose(0, 1).contiguous().transpose(0, 1)).equal(hashes)
    assert row_hashes(rows[:0]).shape == (0,)
