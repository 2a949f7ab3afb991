"""Which data plays which part."""

from itertools import cycle

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    SubsetRandomSampler,
    TensorDataset,
)

from lightning_ood import OODCallback
from tests.support import (
    CHECKED,
    FAR,
    TEST,
    TRAIN,
    VAL,
    Data,
    Model,
    assert_scores_match,
    fit,
    loader,
    trainer,
)


@pytest.mark.parametrize(
    ("loaders", "name"),
    [
        (lambda a, b: [a, b], "1"),
        (lambda a, b: {"clean": a, "far": b}, "far"),
        (lambda a, b: CombinedLoader({"clean": a, "far": b}, "sequential"), "far"),
    ],
)
@pytest.mark.parametrize("stage", ["test", "predict"])
def test_several_loaders(loaders, name, stage):
    ood = OODCallback(CHECKED)
    fitter, model = fit(ood)
    getattr(fitter, stage)(
        model, loaders(loader(*TEST, shuffle=True), loader(FAR, torch.full((53,), -1)))
    )
    assert list(ood.scores) == list(ood.p_values) == ["id", name]
    assert_scores_match(ood.scores["id"], model, TEST[0])
    assert_scores_match(ood.scores[name], model, FAR)


def test_ood_label_rows_are_reported_but_never_fitted_or_calibrated_on():
    def mixed(clean):
        return loader(torch.cat([FAR, clean[0]]), torch.cat([torch.full((53,), -1), clean[1]]))

    with pytest.raises(ValueError, match="ood_label="):
        trainer(OODCallback()).fit(
            Model(), loader(*(t.flip(0) for t in mixed(TRAIN).dataset.tensors))
        )
    ood, model = OODCallback(CHECKED, ood_label=-1), Model()
    fitter = trainer(ood)
    fitter.fit(model, mixed(TRAIN), mixed(VAL))
    (logged,) = fitter.test(model, mixed(TEST))
    assert_scores_match(ood.scores["id"], model, TEST[0])
    assert_scores_match(ood.scores["unknown"], model, FAR)
    assert len(ood.suite.calibration["knn"]) == 101
    assert logged["ood_test/unknown/knn/auroc"] > 0.8


def test_an_endless_sampler_does_not_hang():
    ood, model = OODCallback(CHECKED), Model()
    trainer(ood, max_steps=5).fit(model, loader(*TRAIN, sampler=cycle(range(203))))
    assert_scores_match(ood.suite.score(model.features(FAR)), model, FAR)


def test_datamodule_and_its_method_names():
    ood, model = OODCallback(CHECKED, ood_data={"far": "far_dataloader"}), Model()
    fitter = trainer(ood)
    fitter.fit(model, Data())
    fitter.test(model, Data())
    assert_scores_match(ood.scores["far"], model, FAR)


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"reference_data": "train_dataloader"},
        {"reference_data": TensorDataset(*TRAIN), "calibration_data": list(loader(*VAL))},
    ],
)
def test_a_test_only_job_fits_on_demand(given):
    ood, model, data = OODCallback(CHECKED, **given), Model(), Data()
    assert "ood_test/id/flagged" in trainer(ood).test(model, data)[0]
    assert_scores_match(ood.scores["id"], model, TEST[0])
    assert not hasattr(data, "train")


@pytest.mark.parametrize("batched", [False, True])
def test_a_sampler_that_selects_rows_is_respected(batched):
    both = TensorDataset(*map(torch.cat, zip(TRAIN, VAL, strict=True)))

    class Own(BatchSampler):
        pass

    train, val = (
        DataLoader(both, batch_sampler=Own(SubsetRandomSampler(rows), 32, False))
        if batched
        else DataLoader(both, 32, sampler=SubsetRandomSampler(rows), drop_last=True)
        for rows in (range(203), range(203, 304))
    )
    ood, model = OODCallback(CHECKED), Model()
    trainer(ood).fit(model, train, val)
    assert_scores_match(ood.scores["id"], model, VAL[0])


class Endless(IterableDataset):
    def __iter__(self):
        while True:
            label = torch.randint(3, ())
            yield TRAIN[0][TRAIN[1] == label].mean(0) + torch.randn(8), label


def test_endless_data_does_not_hang():
    ood, model = (
        OODCallback(CHECKED, ood_data={"more": DataLoader(Endless(), 50)}, max_stream_rows=400),
        Model(),
    )
    fitter = trainer(ood, max_steps=10, limit_val_batches=8, val_check_interval=5)
    with pytest.warns(UserWarning, match="max_stream_rows"):
        fitter.fit(model, DataLoader(Endless(), 25), DataLoader(Endless(), 25))
    assert len(ood.suite.detectors["knn"].points) == 250
    assert [len(ood.scores[name]["knn"]) for name in ("id", "more")] == [200, 400]
    assert ood.scores["id"]["knn"].min() > 0


@pytest.mark.parametrize("form", [np.asarray, pd.DataFrame])
def test_an_array_or_a_dataframe_as_ood_data(form):
    ood = OODCallback(CHECKED, ood_data={"far": form(FAR.double().numpy())})
    _, model = fit(ood)
    assert_scores_match(ood.scores["far"], model, FAR)


def test_a_dataframes_columns_are_matched_to_the_references():
    train, far = (pd.DataFrame(x.numpy(), columns=list("abcdefgh")) for x in (TRAIN[0], FAR))
    options = {"task": "multiclass", "reference_data": train}
    ood, model = OODCallback(["knn"], ood_data={"far": far.iloc[:, ::-1]}, **options), Model()
    trainer(ood).test(model, loader(*TEST))
    assert_scores_match(ood.scores["far"], model, FAR, names=["knn"])
    with pytest.raises(ValueError, match="each column of the reference"):
        trainer(OODCallback(ood_data={"far": far.iloc[:, 1:]}, **options)).test(
            model, loader(*TEST)
        )
