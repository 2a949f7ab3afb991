"""Every released format opens, and gives the scores that its release gave."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from lightning_ood import DetectorSuite, GuardedModel, OODCallback
from lightning_ood.detectors import CATALOGUE
from lightning_ood.suite import storage
from lightning_ood.suite.migrations import upgraded
from tests.saved.cases import CASES, QUERIES, by_hand_inputs
from tests.support import TEST, Model, loader, trainer

SAVED = Path(__file__).parent
PROFILED = SAVED / "v1" / "profiled"
VERSIONS = sorted(folder.name for folder in SAVED.glob("v?"))


def assert_as_frozen(found, folder):
    expected = load_file(folder / "expected.safetensors")
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("saved_again", [False, True])
def test_the_callback_finds_and_uses_the_fit_beside_a_checkpoint(version, name, saved_again):
    case, folder = CASES[name], Path(shutil.copytree(SAVED / version / name, "run"))
    path = folder / "best.ood.safetensors"
    if saved_again:
        DetectorSuite.load(path).save(path)
    ood, model, queries = OODCallback(case.detectors), case.model(), case.data(*QUERIES)
    trainer(ood).test(model, loader(*queries), ckpt_path=folder / "best.ckpt", verbose=False)
    assert_as_frozen(ood.scores["id"] | {"p_value": ood.p_values["id"]}, folder)
    guarded = GuardedModel(model, DetectorSuite.load(path))
    torch.testing.assert_close(guarded(queries[0]).p_value, ood.p_values["id"])


@pytest.mark.parametrize("version", VERSIONS)
def test_a_suite_fitted_by_hand_with_every_detector(version):
    folder, queries = SAVED / version / "by_hand", by_hand_inputs(QUERIES[0])
    suite = DetectorSuite.load(folder / "suite.safetensors")
    assert_as_frozen(suite.score(**queries) | {"p_value": suite.p_value(**queries)}, folder)
    assert suite.alpha == 0.1


def test_format_version_1_still_opens():
    """The files hold every detector that one model can have, and must never be regenerated."""
    expected = load_file(PROFILED / "expected.safetensors")
    model = Model()
    model.load_state_dict(load_file(PROFILED / "model.safetensors"))
    suite = DetectorSuite.load(PROFILED / "suite.safetensors")
    x = expected.pop("x")
    found = suite.score(model.features(x)) | {
        "p_value": GuardedModel(model, suite)(x).p_value,
        "vus": suite.profile.vus().per_class,
    }
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)
    assert set(suite.detectors) <= set(CATALOGUE)


def test_checkpoint_state_of_version_1_still_leads_to_its_fit():
    shutil.copy(PROFILED / "suite.safetensors", "ood.safetensors")
    checkpoint = {
        "state_dict": load_file(PROFILED / "model.safetensors"),
        "pytorch-lightning_version": "2.6.0",
        "callbacks": {},
        "lightning_ood": {"version": 1, "folders": {"ood": [str(Path.cwd())]}},
    }
    Path("moved").mkdir()
    torch.save(checkpoint, "moved/model.ckpt")
    (logged,) = trainer(OODCallback()).test(Model(), loader(*TEST), ckpt_path="moved/model.ckpt")
    assert logged["ood_test/id/flagged"] < 0.15


def test_version_1_names_lose_the_level_of_activation_checkpointing():
    path = next(
        each for each in (SAVED / "v1" / "classifier").rglob("*") if storage.metadata_of(each)
    )
    text = storage.metadata_of(path)["tree"]
    wrapped = text.replace('"net.', '"net._checkpoint_wrapped_module.')
    assert wrapped != text
    found, expected = (
        upgraded(json.loads(each, object_hook=lambda n: None if "$tensor" in n else n), 1)
        for each in (wrapped, text)
    )
    assert found["provenance"] == expected["provenance"]
