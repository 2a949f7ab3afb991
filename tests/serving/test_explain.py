import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_breast_cancer, load_diabetes, load_wine
from torch import nn
from torch.utils.data import TensorDataset

from lightning_ood import DetectorSuite, GuardedModel
from tests.serving.guards import guard_of, images
from tests.support import CENTRES, blobs


def table_guard(x):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(x.shape[1], 32), nn.ReLU(), nn.Linear(32, 2))
    order = np.random.default_rng(0).permutation(len(x))
    parts = np.split(order, [len(x) // 2, 3 * len(x) // 4])
    reference, held_out, test = (x.iloc[part] for part in parts)
    return GuardedModel.fit(network, reference, held_out, task="multiclass"), reference, test


def few_wide_rows(**_):
    """Fewer rows than columns, which are correlated."""
    generator = np.random.default_rng(0)
    x = generator.normal(size=(160, 5)) @ generator.normal(size=(5, 200))
    return pd.DataFrame(x + generator.normal(size=x.shape)).add_prefix("gene "), None


@pytest.mark.parametrize("load", [load_breast_cancer, load_diabetes, load_wine, few_wide_rows])
def test_names_the_column_that_was_moved(load):
    guard, reference, test = table_guard(load(return_X_y=True, as_frame=True)[0])
    guard.suite.save("suite.safetensors")
    guard = GuardedModel(guard.model, DetectorSuite.load("suite.safetensors"))
    generator = np.random.default_rng(1)
    chosen = generator.integers(test.shape[1], size=len(test))
    steps = 6 * generator.choice([-1, 1], (len(test), 1)) * np.eye(test.shape[1])[chosen]
    moved = test + steps * reference.std().to_numpy()
    found = pd.DataFrame(guard.explain(moved[moved.columns[::-1]]))
    assert (found["column"] == test.columns[chosen]).mean() > 0.9
    assert (found.loc[found["is_ood"], ["cause", "view"]] == ["shift", "input"]).all(
        axis=1
    ).mean() > 0.9


def test_names_the_column_in_a_table_with_heavy_tails(data):
    guard, reference, test = table_guard(
        pd.read_csv(data / "uci_wine_quality_red.csv").iloc[:, :-1]
    )
    chosen = np.arange(len(test)) % test.shape[1]
    moved = test + 6 * np.eye(test.shape[1])[chosen] * reference.std().to_numpy()
    assert (guard.explain(moved)["column"] == test.columns[chosen]).mean() > 0.95


def test_the_neighbour_is_an_index_in_the_reference_data():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))
    x, y = blobs(6000, 1)
    shuffled = torch.utils.data.DataLoader(TensorDataset(x, y), 100, shuffle=True)
    guard = GuardedModel.fit(network, shuffled, TensorDataset(*blobs(200, 2)))
    found = guard.explain(x[:500] + 1e-3)
    assert (found["neighbour"] == np.arange(500)).mean() == pytest.approx(4096 / 6000, abs=0.07)
    assert (y[found["neighbour"]] == y[:500]).float().mean() > 0.99
    assert found["column"].dtype == np.int64


def test_tells_broken_images_from_odd_features():
    guard, _ = guard_of("cnn")
    (x,) = images(50)
    blurred = nn.functional.avg_pool2d(x, 3, 1, 1)
    found, verdict = guard.explain(blurred), guard(blurred)
    assert list(found) == ["p_value", "is_ood", "cause", "view", "neighbour"]
    assert np.array_equal(found["p_value"], verdict.p_value)
    assert found["is_ood"].all()
    assert (found["cause"] == "shift").mean() > 0.9
    assert set(found["view"][found["cause"] == "shift"]) <= {"input", "0", "1"}


def test_a_suite_of_the_users_own_gives_what_it_can():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))
    features = [network[:2](blobs(200, seed)[0]) for seed in (1, 2)]
    suite = DetectorSuite(["knn"]).fit(features[0], head=network[2]).calibrate(features[1])
    found = GuardedModel(network, suite).explain(torch.cat([9 * CENTRES, CENTRES * torch.nan]))
    assert list(found) == ["p_value", "is_ood", "cause", "view"]
    assert {*zip(found["cause"], found["view"], strict=True)} == {("novelty", "features")}
