"""Which rows of the reference a fit reads."""

import tracemalloc
from collections import Counter

import pytest
import torch
from scipy import stats
from torch import nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    Subset,
    WeightedRandomSampler,
)

from lightning_ood import GuardedModel, NotHeldOutError, OODCallback
from lightning_ood.data.loaders import shared_indices
from lightning_ood.detectors import GMM, KNN
from lightning_ood.engine.sample import sample_size
from lightning_ood.rows import Rows
from lightning_ood.statistics import FeatureBank
from tests.statistics.filling import filled
from tests.support import CENTRES, VAL, Model, blobs, loader, trainer

ROWS, RARE = 6000, 7


class Numbered(Dataset):
    """Stored class by class, with `rare` rows of the last. It makes each row when asked."""

    def __init__(self, rows=ROWS, rare=None):
        self.rows, self.rare, self.loaded = rows, rare or rows // 3, 0

    def __len__(self):
        return self.rows

    def __getitem__(self, index):
        return [part[0] for part in self.__getitems__([index])]

    def __getitems__(self, indices):
        self.loaded += len(indices)
        indices, usual = torch.tensor([int(each) for each in indices]), self.rows - self.rare
        labels = (2 * indices // usual).clamp_max(2)
        return CENTRES[labels] + (indices[:, None] * torch.arange(1, 9)).sin(), labels, indices

    def loader(self, batch_size=256, **options):
        return DataLoader(self, batch_size, collate_fn=tuple, **options)


class Noting:
    """A `forward=` that notes the rows that it runs, but for those that probe the model."""

    def __init__(self):
        self.calls = []

    def __call__(self, model, batch):
        if len(batch) > 2:
            self.calls.append(batch[2].tolist())
        return model(batch[0])

    def rows(self):
        first = set(self.calls[0])
        return sorted(row for call in self.calls if set(call) != first for row in call)


def read(data, cap, model=None, **options):
    forward = Noting()
    options |= {"forward": forward, "max_reference_rows": cap, "get_labels": lambda batch: batch[1]}
    GuardedModel.fit(model or Model().net, data, loader(*VAL), ["mahalanobis"], **options)
    return forward.rows()


def test_the_sample_is_uniform_and_the_same_however_the_rows_are_batched():
    data = Numbered()
    rows = read(data.loader(), 1000)
    assert len(set(rows)) == len(rows) == 1000
    assert data.loaded < 2000
    assert stats.kstest(torch.tensor(rows) / ROWS, "uniform").pvalue > 0.01

    class Own(BatchSampler):
        pass

    for other in (
        data.loader(37, shuffle=True, drop_last=True),
        data.loader(sampler=WeightedRandomSampler(torch.rand(ROWS) + 0.1, 50)),
        data.loader(sampler=torch.randperm(ROWS)),
        data.loader(1, batch_sampler=Own(RandomSampler(data), 64, False)),
    ):
        assert read(other, 1000) == rows


def test_a_bank_holds_the_rows_that_it_would_after_a_whole_pass():
    data = loader(*blobs(ROWS, 0), batch_size=256)
    sampled, whole = (
        GuardedModel.fit(Model().net, data, VAL[0], [KNN(bank_size=300)], max_reference_rows=cap)
        for cap in (1000, "all")
    )
    torch.testing.assert_close(*(each.suite.detectors["knn"].points for each in (sampled, whole)))


@pytest.mark.parametrize("task", ["multiclass", "embedding"])
@pytest.mark.parametrize("keys", [int, str])
def test_a_rare_class_keeps_every_row_within_the_cap(task, keys):
    data = Numbered(rare=RARE).loader(sampler=[keys(index) for index in range(ROWS)])
    rows = read(data, 300, task=task)
    assert len(set(rows)) == len(rows) == 300
    assert rows[-RARE:] == [*range(ROWS - RARE, ROWS)]


def test_labelled_rows_are_sought_where_most_are_ignored():
    x, y = blobs(30_000, 0)
    data = loader(x, y.where(torch.arange(30_000) % 50 == 0, -100), batch_size=512)
    guard = GuardedModel.fit(Model().net, data, VAL[0], ["knn"], max_reference_rows=5000)
    assert len(guard.suite.detectors["knn"].points) == 600


def test_a_rare_class_is_not_taken_for_ood():
    x, y = blobs(30_000, 0)
    kept = (y != 2) | (y.eq(2).cumsum(0) <= 100)
    data, fresh = loader(x[kept], y[kept], batch_size=512), blobs(900, 1)
    guard = GuardedModel.fit(Model().net, data, VAL[0][VAL[1] != 2], max_reference_rows=3000)
    assert guard(fresh[0][fresh[1] == 2]).is_ood.float().mean() < 0.4


def test_a_bank_reserves_rows_for_each_class_however_they_arrive():
    labels = torch.cat([torch.arange(3000) % 2, torch.arange(2, 12).repeat(3)])
    rows = Rows(features=torch.stack([labels, torch.arange(3030)], 1).float(), labels=labels)
    for size, each in ((100, 3), (24, 1)):
        whole = filled(lambda size=size: FeatureBank(size), rows, shards=1, size=4000).features()
        counts = Counter(whole[:, 0].tolist())
        assert len(whole) == size
        assert min(counts[label] for label in range(12)) == each
        assert whole.equal(filled(lambda size=size: FeatureBank(size), rows).features())


class Stream(IterableDataset):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return iter(self.data.loader(20))


def test_batches_are_sampled_from_all_over_a_stream_and_a_rare_class_stays():
    rows = read(list(Numbered(rare=RARE).loader(20)), 1000)
    assert 900 < len(rows) <= 1040
    assert stats.kstest(torch.tensor(rows[::20]) / ROWS, "uniform").pvalue > 0.01
    assert rows[-RARE:] == [*range(ROWS - RARE, ROWS)]
    assert max(read(DataLoader(Stream(Numbered()), None), 1000)) == 999


def test_items_that_are_batches_count_by_their_rows():
    rows = read(DataLoader(list(Numbered(rare=RARE).loader(20)), None), 1000)
    assert 950 < len(rows) <= 1000
    assert rows[-1] == ROWS - 1


def closing_rows(data, steps, limit=1.0, **options):
    ood = OODCallback([KNN()], get_labels=lambda batch: batch[1], **options)
    trainer(ood, max_steps=steps, limit_train_batches=limit).fit(Model(), data, loader(*VAL))
    return ood.suite.detectors["knn"].points.shape[0]


@pytest.mark.parametrize(
    ("steps", "options", "rows"),
    [
        (2, {}, 4096),
        (10, {}, 5000),
        (10, {"reference_data": Numbered(9000).loader(100)}, 5000),
        (2, {"max_reference_rows": 5500}, 5500),
        (2, {"max_reference_rows": "all"}, ROWS),
    ],
)
def test_a_short_job_reads_as_many_rows_as_it_trained_on(steps, options, rows):
    assert closing_rows(Numbered().loader(500, shuffle=True), steps, **options) == rows


def test_the_default_size_follows_the_model_and_the_detectors():
    assert sample_size(64, 10, None, []) == 50_000
    assert sample_size(2048, 1000, 10**9, []) == 100_000
    assert sample_size(2048, 1000, 640, []) == 20_000
    assert sample_size(64, 10, None, [KNN(bank_size=80_000)]) == 80_000
    assert sample_size(512, 10, None, [GMM()]) == 32 * 512 * 10


@pytest.mark.parametrize(("limit", "rows"), [(1.0, 4096), (2, 512)])
def test_memory_does_not_follow_the_length(limit, rows):
    closing_rows(Numbered(100).loader(), 1)  # Imports take memory too.
    tracemalloc.start()
    try:
        assert closing_rows(Numbered(5_000_000).loader(), 2, limit) == rows
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


def test_a_length_that_stands_for_endless():
    assert len(read(Numbered(10**15).loader(), 500)) == 500


def test_a_copy_of_the_training_data_cannot_calibrate_though_few_of_its_rows_were_read():
    x, y = blobs(ROWS, 0)
    with pytest.warns(UserWarning, match="not held out"), pytest.raises(NotHeldOutError):
        GuardedModel.fit(nn.Linear(8, 3), loader(x, y), x[:1000].clone(), max_reference_rows=500)


def test_shared_rows_are_found_through_subsets():
    data = Numbered(100)
    inner = Subset(Subset(data, torch.arange(99, -1, -1)), [3, 50, 80, 96])
    assert shared_indices(DataLoader(inner), DataLoader(Subset(data, range(10, 60)))) == {1, 2}
