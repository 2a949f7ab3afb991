"""Runs the Python in the README and the docs, each page from top to bottom.

The reference pages assume a model and its loaders. The tutorial and the guides assume nothing.
"""

import os
import re
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests import support
from tests.support import FAR, ROOT, TEST, TRAIN, VAL, Model, finished, loader, python

DOCS = ROOT / "docs"
SELF_CONTAINED = [DOCS / "tutorial.md", *sorted((DOCS / "guides").glob("*.md"))]
REFERENCE = [ROOT / "README.md", *sorted(set(DOCS.glob("*.md")) - set(SELF_CONTAINED))]
IMPORTED_AS = {"scikit-image": "skimage", "scikit-learn": "sklearn"}


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def what_the_reader_has():
    model = Model()
    names = {"model": model, "train_loader": loader(*TRAIN), "val_loader": loader(*VAL)}
    names |= {"test_loader": loader(*TEST), "svhn_loader": loader(FAR), "x": TEST[0]}
    for split, (x, y) in {"train": TRAIN, "val": VAL, "test": TEST}.items():
        names |= {f"{split}_features": model.features(x), f"{split}_labels": y}
    return names | {"head": model.net[-1], "torch": torch, "__name__": support.__name__}


@pytest.mark.parametrize("page", filter(blocks, REFERENCE), ids=lambda page: page.name)
def test_code_runs(page):
    names = what_the_reader_has()
    before = set(names)
    for block in blocks(page):
        exec(compile(block, page.name, "exec"), names)
    assert set(names) - before - {"__builtins__"}


def test_ci_runs_the_readmes_test_command():
    command = re.search(r"^pip install.*pytest.*$", (ROOT / "README.md").read_text(), re.M)[0]
    assert command in (ROOT / ".ci" / "run").read_text()


def script(name):
    """A page's blocks as one script. Skips unless what its pip command names is installed."""
    page = DOCS / f"{name}.md"
    for package in re.search(r"^pip install \. (.*)$", page.read_text("utf-8"), re.M)[1].split():
        if not find_spec(IMPORTED_AS.get(package, package)):
            pytest.skip(f"needs {package}")
    return "\n".join(blocks(page))


def follow(name, downloads=None):
    """The names that a page leaves behind, when it is run in an empty folder."""
    code = script(name)
    if downloads:
        from huggingface_hub import hf_hub_download

        assert downloads in code
        try:
            hf_hub_download(downloads, "model.safetensors")
        except Exception as error:
            pytest.skip(f"cannot download {downloads}: {error}")
    names = {"__name__": "__main__"}
    with mock.patch.dict(os.environ):  # `seed_everything` leaves its seed there.
        exec(compile(code, f"{name}.md", "exec"), names)
    return names


def flagged(report):
    return {name: report.metrics[f"{name}/flagged"] for name in report.p_values}


def test_every_self_contained_page_has_a_test():
    for page in SELF_CONTAINED:
        assert f"test_{page.stem.replace('-', '_')}" in globals()


def test_tutorial():
    page = follow("tutorial")
    share = flagged(page["ood"].report)
    assert share["id"] < 0.09
    assert 0.35 < share["new digits"] < 0.8
    assert min(share["blurred"], share["photo"]) > 0.95
    causes = page["flagged"].groupby("dataset")["cause"].agg(lambda each: each.mode()[0])
    assert (causes["new digits"], causes["blurred"]) == ("novelty", "shift")
    assert page["is_ood"][[0, 1, 3]].tolist() == [False, True, True]
    assert all(Path(name).stat().st_size for name in ("data.png", "missed.png", "report.html"))


def test_images():
    share = flagged(follow("guides/images", downloads="microsoft/resnet-18")["report"])
    assert share["id"] < 0.15
    assert min(share["grass"], share["blurred"], share["dark"]) > 0.8
    assert share["id"] < share["scratched"] < 1


def test_text():
    page = follow("guides/text", downloads="sentence-transformers/all-MiniLM-L6-v2")
    assert flagged(page["ood"].report)["id"] < 0.15
    assert page["ood"].report.metrics["threads/combined/auroc"] > 0.8
    assert page["team"][:3] == ["numbers", "network", "files"]
    assert page["p_value"][:3].min() > max(0.05, page["p_value"][3:].max())


def test_tables():
    page = follow("guides/tables")
    found = page["found"]
    assert found["flagged"][["id", "imputed"]].max() < 0.15
    assert found["flagged"][["wrong unit", "zeros"]].min() > 0.75
    assert found["most blamed"][["wrong unit", "zeros"]].tolist() == ["mean radius", "mean texture"]
    share = flagged(page["report"])
    assert share["id"] < 0.25 < 0.9 < min(share["stuck"], share["spike"])


def test_serving():
    page = follow("guides/serving")
    assert (page["exported"] == page["original"]).mean() > 0.995
    assert page["exported"].mean() < 0.03
    assert page["answer"](1 - page["frames"][0])["digit"] is None
    assert 600 <= page["restarted"].alarmed_at < 800
    assert abs(page["restarted"].change_began_at - 600) < 50


@pytest.mark.slow
def test_many_gpus():
    Path("train.py").write_text(script("guides/many-gpus"), "utf-8")
    output = finished(python("train.py"))
    assert "Starting with 2 processes" in output
    assert output.count("Rows scored: 271") == 1
    assert float(re.search(r"AUROC: (\S+)", output)[1]) > 0.9
    assert float(re.search(r"difference in a p-value: (\S+)", output)[1]) < 0.01


def test_research(capsys):
    page = follow("guides/research")
    assert "must score each row on its own" in capsys.readouterr().out
    assert page["auroc"].loc["angle", ["near", "far"]].min() > 0.75
    hardest = page["hardest"]
    assert hardest["auroc"].between(hardest["auroc_low"], hardest["auroc_high"]).all()
    comparison = page["comparisons"]["knn"]
    gap = hardest["auroc"]["angle"] - hardest["auroc"]["knn"]
    assert comparison.difference.item() == pytest.approx(gap, abs=1e-5)
    assert comparison.p_value < 0.01
