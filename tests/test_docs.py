"""Runs the Python in the README and the docs, each page from top to bottom."""

import re

import pytest
import torch

from tests import support
from tests.support import FAR, ROOT, TEST, TRAIN, VAL, Model, loader

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE = {
    page.name: re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S) for page in PAGES
}


def what_the_reader_has():
    model = Model()
    names = {"model": model, "train_loader": loader(*TRAIN), "val_loader": loader(*VAL)}
    names |= {"test_loader": loader(*TEST), "svhn_loader": loader(FAR), "x": TEST[0]}
    for split, (x, y) in {"train": TRAIN, "val": VAL, "test": TEST}.items():
        names |= {f"{split}_features": model.features(x), f"{split}_labels": y}
    return names | {"head": model.net[-1], "torch": torch, "__name__": support.__name__}


@pytest.mark.parametrize("page", [name for name, blocks in CODE.items() if blocks])
def test_code_runs(page):
    names = what_the_reader_has()
    before = set(names)
    for block in CODE[page]:
        exec(compile(block, page, "exec"), names)
    assert set(names) - before - {"__builtins__"}


def test_ci_runs_the_readmes_test_command():
    command = re.search(r"^pip install.*pytest.*$", (ROOT / "README.md").read_text(), re.M)[0]
    assert command in (ROOT / ".ci" / "run").read_text()
