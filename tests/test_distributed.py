"""Real processes over gloo. `ranks_worker.py` holds the scenarios."""

from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch

from tests.metric_cases import CASES, ROWS, assert_result
from tests.support import TEST, VAL, Model, assert_scores_match, finished, free_port, python

# One worker takes them all, since they share each launch.
pytestmark = pytest.mark.xdist_group("distributed")


@cache
def launched(devices, nodes=1):
    """What each rank found, from one `torchrun` agent for each node."""
    with TemporaryDirectory() as folder:
        address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}", f"--nnodes={nodes}"]
        finished(
            *(
                python(
                    "-m",
                    "torch.distributed.run",
                    *address,
                    f"--node-rank={node}",
                    f"--nproc-per-node={devices}",
                    "-m",
                    "tests.ranks_worker",
                    devices,
                    nodes,
                    cwd=folder,
                )
                for node in range(nodes)
            )
        )
        paths = sorted(Path(folder).glob("*.pt"))
        assert len(paths) == devices * nodes
        return [torch.load(path, weights_only=False) for path in paths]


@pytest.fixture(scope="module", params=[(1, 2), (3, 1)], ids=["two nodes", "three ranks"])
def ranks(request):
    return launched(*request.param)


def others(ranks, name):
    return [found[name] for _, found in ranks]


def test_every_rank_has_the_scores_and_metrics_of_one_process(ranks):
    ((alone, _),) = launched(1)
    assert len(alone["five_rows"]["scores"]["id"]["combined"]) == 5
    for exact, _ in ranks:
        for name, expected in alone.items():
            torch.testing.assert_close(
                exact[name],
                expected,
                rtol=1e-3,
                atol=1e-3,
                msg=lambda text, name=name: f"{name}: {text}",
            )


def test_mixed_precision_and_batch_limits(ranks):
    expected = launched(1)[0][0]["uneven"]["scores"]["id"]["knn"]
    for mixed, limited in zip(others(ranks, "mixed"), others(ranks, "limited"), strict=True):
        torch.testing.assert_close(mixed["scores"]["id"]["knn"], expected, rtol=0, atol=0.02)
        torch.testing.assert_close(limited["scores"]["id"]["knn"], expected[: 8 * len(ranks)])


def test_a_single_device_trainer_ignores_an_open_process_group(ranks):
    expected = launched(1)[0][0]["uneven"]["scores"]["id"]
    torch.testing.assert_close(others(ranks, "one_device")[0], expected)


def test_each_rank_does_its_share(ranks):
    (alone,) = others(launched(1), "share")
    assert max(others(ranks, "share")) < alone / len(ranks) + 10


def test_training_is_unchanged_and_both_fits_use_the_saved_buffers(ranks):
    last, best = Model(), Model()
    last.load_state_dict(others(ranks, "training")[0]["weights"])
    best.load_state_dict(others(ranks, "training")[0]["best_weights"])
    assert not last.net[0].weight.equal(best.net[0].weight)
    for found in others(ranks, "training"):
        torch.testing.assert_close(found["weights"], found["plain"], rtol=0, atol=0)
        assert_scores_match(found["last"], last, VAL[0])
        assert_scores_match(found["best"], best, TEST[0])


@pytest.mark.parametrize("name", ["failure_in_a_pass", "failure_in_the_loop"])
def test_an_error_on_one_rank_reaches_all(ranks, name):
    assert all("only here" in message for message in others(ranks, name))


def test_every_metric_with_an_empty_rank(ranks):
    for found in others(ranks, "metrics"):
        for name, case in CASES.items():
            for result in found[name]:
                assert_result(result, case)
    assert others(ranks, "persistent") == [ROWS] * len(ranks)


SPAWN = """
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning_ood import OODCallback
from tests.support import *

if __name__ == "__main__":
    ood = OODCallback(CHECKED)
    fitter, model = fit(ood, ModelCheckpoint(monitor="epoch"), devices=2, strategy="ddp_spawn")
    assert_scores_match(ood.suite.score(model.features(FAR)), model, FAR)
    (logged,) = fitter.test(model, loader(*TEST), ckpt_path="best")
    model.load_state_dict(torch.load(fitter.checkpoint_callback.best_model_path)["state_dict"])
    assert_scores_match(ood.scores["id"], model, TEST[0])
    print("flagged", logged["ood_test/id/flagged"])
"""


def test_ddp_spawn_hands_its_results_back():
    Path("spawn.py").write_text(SPAWN)
    assert "flagged 0." in finished(python("spawn.py"))
