import logging
import os
from pathlib import Path

import pytest
import torch

from lightning_ood.private import EXPORTS, LOADS_SAFELY, TRACES_MODULES

DATA = Path(
    os.environ.get("OOD_TEST_DATA", Path(__file__).parents[2] / "shared" / "data")
).resolve()

NO_EXPORT = "export needs torch 2.10"
LACKING = [
    (
        TRACES_MODULES,
        "a guard is one graph only from torch 2.11",
        [
            "test_a_compiled_graph_serves_only_its_own_suite_and_alpha",
            "test_code_runs[serving.md]",
            "test_compiles_as_one_graph_for_any_batch_size",
            "test_compiles_with_the_default_backend_and_a_tensor_that_is_no_buffer",
            "test_the_length_of_sequences_may_be_dynamic_too",
        ],
    ),
    (
        LOADS_SAFELY,
        "reading another run's checkpoint needs torch 2.10",
        [
            "test_a_best_checkpoint_from_before_a_resume",
            "test_an_inherited_best_checkpoint_with_objects_gets_its_fit",
            "test_superseded_fits_and_stale_drafts_go",
        ],
    ),
]
"""For each feature that an old torch lacks: whether this one has it, why not, and its tests."""

torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _isolated(request, tmp_path, monkeypatch):
    if request.node.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    name = request.node.name
    for is_present, reason, tests in LACKING:
        if not is_present and {name, name.partition("[")[0]} & set(tests):
            pytest.skip(reason)
    if not EXPORTS:
        # What a test checks before it exports is still checked.
        for exporter in ("torch.export.export", "torch.onnx.export"):
            monkeypatch.setattr(exporter, lambda *_, **__: pytest.skip(NO_EXPORT))
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    for name in ("lightning.pytorch", "pytorch_lightning"):
        logging.getLogger(name).setLevel(logging.WARNING)


@pytest.fixture(scope="session")
def data():
    if not DATA.is_dir():
        pytest.skip("needs the benchmark data, in the folder that OOD_TEST_DATA names")
    return DATA
