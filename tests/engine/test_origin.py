"""A fit serves only the data and the options that made it."""

import lightning as L
import pytest
import torch

from lightning_ood import NotFittedError, OODCallback
from tests.support import CHECKED, TEST, Model, blobs, fit, loader, trainer


class Shifted(L.LightningDataModule):
    def __init__(self, offset=0.0, scale=1.0):
        super().__init__()
        self.offset, self.scale = offset, scale

    def part(self, seed):
        x, y = blobs(300, seed)
        return loader(x + self.offset, y)

    def train_dataloader(self):
        return self.part(0)

    def val_dataloader(self):
        return self.part(1)

    def test_dataloader(self):
        return self.part(2)

    def on_after_batch_transfer(self, batch, _):
        return [batch[0] * self.scale, batch[1]]


def evaluated(data, ood=None, **options):
    ood = ood or OODCallback(CHECKED, **options)
    (logged,) = trainer(ood).test(Model(), datamodule=data, verbose=False)
    return ood, logged


@pytest.mark.parametrize("other", [Shifted(offset=4), Shifted(scale=-3)])
@pytest.mark.parametrize("same_callback", [False, True])
def test_a_frozen_model_on_two_datamodules_in_turn(other, same_callback):
    first, _ = evaluated(Shifted())
    second, logged = evaluated(other, first if same_callback else None)
    assert logged["ood_test/id/flagged"] < 0.1
    torch.testing.assert_close(second.p_values, evaluated(other, dirpath="new")[0].p_values)


@pytest.mark.parametrize(
    "options",
    [
        [{"ood_label": 1}, {"ood_label": 2}],
        [{}, {"ood_label": 2}],
        [{"ood_label": 1}, {}],
        [{}, {"ignore_index": 2}],
        [{"forward": lambda m, b, factor=factor: m(b[0] * factor)} for factor in (1, 5)],
    ],
)
def test_other_options_get_a_fit_of_their_own(options):
    evaluated(Shifted(), **options[0])
    found, expected = (
        evaluated(Shifted(), **options[1], **place)[0] for place in ({}, {"dirpath": "new"})
    )
    torch.testing.assert_close(found.scores, expected.scores)


def test_the_same_data_and_options_reuse_the_fit():
    first, second = (evaluated(Shifted(), ood_label=1)[0] for _ in range(2))
    assert first.suite.provenance["time"] == second.suite.provenance["time"]


def test_a_fit_from_training_serves_a_new_ood_label_only_if_that_is_no_class():
    _, model = fit(OODCallback())
    labels = TEST[1].index_fill(0, torch.tensor([0]), -1)
    trainer(ood := OODCallback(ood_label=-1)).test(model, loader(TEST[0], labels))
    assert len(ood.scores["unknown"]["combined"]) == 1
    with pytest.raises(NotFittedError, match="same options"):
        trainer(OODCallback(ood_label=2)).test(model, loader(*TEST))
