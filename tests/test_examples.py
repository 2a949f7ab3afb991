import os
import re
import runpy
import sys
from unittest import mock

import pytest

from tests.support import ROOT, finished, python

EXAMPLES = ROOT / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs an example in this process, since a new one spends seconds on its imports."""

    def run(name, *arguments):
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        with mock.patch.dict(os.environ):  # `seed_everything` leaves its seed there.
            runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


def numbers(output, label):
    """Those on the last line that starts with `label`."""
    line = re.findall(rf"^\W*{label}(.*)$", output, re.MULTILINE)[-1]
    return [float(number) for number in re.findall(r"\d+\.\d+", line)]


def assert_detects(output, dataset, auroc, false_alarms):
    """Reads the printed report, whose lines start with the share flagged and then the AUROC."""
    assert numbers(output, f"{dataset} ")[1] > auroc
    assert numbers(output, "id ")[0] == false_alarms


@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_quickstart(devices):
    output = finished(python(EXAMPLES / "quickstart.py", "--devices", devices))
    assert_detects(output, "digits 6-9", auroc=0.9, false_alarms=pytest.approx(0.05, abs=0.04))
    assert not re.search(r"lightning_ood/\S+:\d+:", output)


def test_validation_logging(run):
    assert numbers(run("validation_logging"), "auroc")[0] > 0.9


@pytest.mark.slow
def test_mnist(run, data):
    output = run("mnist", "--data", data)
    assert_detects(output, "fashion", auroc=0.95, false_alarms=pytest.approx(0.05, abs=0.01))


@pytest.mark.slow
def test_creds_paper_is_reproduced(run, data):
    output = run("creds_paper", "--data", data, "--trees", 30)
    rows = re.findall(r"^\w+ +\d+% noise(.*)$", output, re.MULTILINE)
    assert len(rows) == 10
    for row in rows:
        pairs = re.findall(r"(\S+) \((\S+)\)", row)
        for (ours, paper), tolerance in zip(pairs, (0.012, 0.02, 0.02, 0.04, 0.04), strict=True):
            assert float(ours) == pytest.approx(float(paper), abs=tolerance)
    for name in ("mnist", "cifar10"):
        ours, paper = numbers(output, f"{name} +VUS")
        assert ours == pytest.approx(paper, abs=0.2)


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2])
def test_without_a_trainer(data, devices):
    output = finished(python(EXAMPLES / "without_trainer.py", "--data", data, "--devices", devices))
    assert_detects(output, "fashion", auroc=0.95, false_alarms=pytest.approx(0.05, abs=0.01))


@pytest.mark.slow
def test_training_recipes(run, data):
    output = run("training_recipes", "--data", data, "--seeds", 1, "--epochs", 8, "--rows", 400)
    for recipe in ("plain", "logit_norm", "outlier_exposure", "energy_margin", "spectral_cap"):
        accuracy, _, far, _ = numbers(output, rf"combined \| {recipe}")
        assert accuracy > 50
        assert far > 70
