"""Real processes over gloo. `scenarios.py` holds the scenarios."""

from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch

from tests.distributed.scenarios import EXACT
from tests.metrics.cases import CASES, ROWS, assert_result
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
                    "tests.distributed.scenarios",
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


def found_in(ranks, name):
    """What each rank found in one scenario. Its failure fails only the tests that ask for it."""
    found = [results[name] for results in ranks]
    for error in (each for each in found if isinstance(each, Exception)):
        raise error
    return found


def alone(name):
    return found_in(launched(1), name)[0]


@pytest.mark.parametrize("name", EXACT)
def test_every_rank_has_the_scores_and_metrics_of_one_process(ranks, name):
    for found in found_in(ranks, name):
        torch.testing.assert_close(found, alone(name), rtol=1e-3, atol=1e-3)


def test_five_rows_give_five_scores():
    assert len(alone("five_rows")["scores"]["id"]["combined"]) == 5


@pytest.mark.parametrize("name", ["plain_ddp", "fabric"])
def test_a_guard_without_a_trainer_has_the_callbacks_p_values(ranks, name):
    for found in found_in(ranks, name):
        torch.testing.assert_close(found["p_values"], alone("uneven")["p_values"])
        torch.testing.assert_close(found["served"], found["p_values"]["far"])


def test_fabrics_precision_applies_as_the_trainers_does(ranks):
    for found in found_in(ranks, "fabric_mixed"):
        expected = alone("mixed")["scores"]["id"]["knn"]
        torch.testing.assert_close(found["scores"]["id"]["knn"], expected, rtol=0, atol=1e-4)


def test_mixed_precision_and_batch_limits(ranks):
    expected = alone("uneven")["scores"]["id"]["knn"]
    for mixed, limited in zip(found_in(ranks, "mixed"), found_in(ranks, "limited"), strict=True):
        torch.testing.assert_close(mixed["scores"]["id"]["knn"], expected, rtol=0, atol=0.02)
        torch.testing.assert_close(limited["scores"]["id"]["knn"], expected[: 8 * len(ranks)])


def test_a_single_device_trainer_ignores_an_open_process_group(ranks):
    expected = alone("uneven")["scores"]["id"]
    torch.testing.assert_close(found_in(ranks, "one_device")[0], expected)


@pytest.mark.parametrize("name", ["augmented_shards", "augmented_copies"])
def test_each_augmented_row_counts_once(ranks, name):
    assert found_in(ranks, name) == [198] * len(ranks)


def test_each_rank_does_its_share(ranks):
    assert max(found_in(ranks, "share")) < alone("share") / len(ranks) + 10


def test_training_is_unchanged_and_both_fits_use_the_saved_buffers(ranks):
    last, best = Model(), Model()
    last.load_state_dict(found_in(ranks, "training")[0]["weights"])
    best.load_state_dict(found_in(ranks, "training")[0]["best_weights"])
    assert not last.net[0].weight.equal(best.net[0].weight)
    for found in found_in(ranks, "training"):
        torch.testing.assert_close(found["weights"], found["plain"], rtol=0, atol=0)
        assert_scores_match(found["last"], last, VAL[0])
        assert_scores_match(found["best"], best, TEST[0])


@pytest.mark.parametrize("name", ["failure_in_a_pass", "failure_in_the_loop"])
def test_an_error_on_one_rank_reaches_all(ranks, name):
    assert all("only here" in message for message in found_in(ranks, name))


def test_an_error_in_a_merge_reaches_all_and_leaves_them_in_step(ranks):
    for (unsent, unjoined), greatest in found_in(ranks, "failure_in_a_merge"):
        assert "local object" in unsent
        assert "unsupported operand" in unjoined
        assert greatest == len(ranks) - 1


def test_all_ranks_have_the_same_bits(ranks):
    first, *others = found_in(ranks, "detectors")
    for found in others:
        torch.testing.assert_close(found, first, rtol=0, atol=0)


def test_every_metric_with_an_empty_rank(ranks):
    for found in found_in(ranks, "metrics"):
        for name, case in CASES.items():
            for result in found[name]:
                assert_result(result, case)
    assert found_in(ranks, "persistent") == [ROWS] * len(ranks)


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


@pytest.mark.slow
def test_ddp_spawn_hands_its_results_back():
    Path("spawn.py").write_text(SPAWN)
    assert "flagged 0." in finished(python("spawn.py"))
