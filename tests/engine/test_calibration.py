"""Calibration checks its own premises."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

from lightning_ood import GuardedModel, OODCallback
from tests.support import TEST, TRAIN, Model, blobs, loader, trainer

FRESH = blobs(3000, 9)


def flagged(train, val, model=None, **options):
    fitter, model = trainer(OODCallback(["knn", "mahalanobis"]), **options), model or Model()
    fitter.fit(model, train, val)
    return fitter.test(model, loader(*FRESH), verbose=False)[0].get("ood_test/id/flagged")


def test_validation_rows_that_were_trained_on_do_not_calibrate():
    x, y = blobs(1800, 0)
    train, val = loader(x[:1200], y[:1200], shuffle=True), loader(x[600:], y[600:], batch_size=50)
    assert flagged(train, val) == pytest.approx(0.05, abs=0.02)


def test_with_no_others_nothing_is_flagged():
    with pytest.warns(UserWarning, match="held out"):
        assert flagged(loader(*TRAIN, shuffle=True), loader(*TRAIN)) is None


def test_nor_do_rows_of_one_augmented_dataset():
    class Jittered(Dataset):
        x, y = blobs(1800, 0)

        def __getitem__(self, index):
            return self.x[index] + 0.01 * torch.randn(8), self.y[index]

    both = Jittered()
    train, val = (DataLoader(Subset(both, rows), 32) for rows in (range(1200), range(600, 1800)))
    assert flagged(train, val) == pytest.approx(0.05, abs=0.02)


def test_nor_do_texts_that_are_padded_to_other_lengths():
    def batches(texts, size):
        return DataLoader(texts, size, collate_fn=lambda rows: pad_sequence(rows, True, 1))

    texts = [torch.randint(2, 99, (length,)) for length in torch.randint(5, 90, (400,))]
    model = nn.EmbeddingBag(99, 8, padding_idx=1)
    guard = GuardedModel.fit(model, batches(texts[:300], 32), batches(texts[200:], 7), ["knn"])
    assert len(guard.suite.calibration["knn"]) == 100


class Stream(IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)

    def __len__(self):
        return len(self.batches)


@pytest.mark.parametrize("form", [lambda each: each, lambda each: DataLoader(Stream(each), None)])
def test_a_limit_takes_a_sample_of_sorted_validation_data(form):
    def scaled(rows, seed):
        """One class is far tighter than the others."""
        x, y = blobs(rows, seed)
        order = y.argsort()
        return x.where(y[:, None] > 0, x / 9)[order], y[order]

    fitter, model = trainer(OODCallback(["knn"]), limit_val_batches=0.2), Model()
    val = form(loader(*scaled(5000, 1), batch_size=8))
    fitter.fit(model, loader(*scaled(500, 0), shuffle=True), val)
    (logged,) = fitter.test(model, loader(*scaled(3000, 2)), verbose=False)
    assert logged["ood_test/id/flagged"] == pytest.approx(0.05, abs=0.025)


@pytest.mark.filterwarnings("ignore:.*too few")
def test_too_few_rows_give_no_verdict():
    ood = OODCallback(reference_data=loader(*TRAIN), calibration_data=loader(*blobs(10, 0)))
    trainer(ood).test(Model(), loader(*TEST))
    assert "p_value" in ood.table()
    assert "is_ood" not in ood.table()
