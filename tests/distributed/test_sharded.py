"""FSDP and tensor parallelism on real processes over gloo. `sharded.py` holds the scenarios."""

from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch

from lightning_ood import DetectorSuite, GuardedModel
from lightning_ood.private import KNOWS_DTENSORS
from tests.distributed.sharded import EXACT, OTHERS, PLAN, RUN, Form, Module, evaluate
from tests.support import FAR, TEST, VAL, finished, loader, python

# One worker takes them all, since they share the launch.
pytestmark = [pytest.mark.xdist_group("sharded"), pytest.mark.slow]


@cache
def launched():
    with TemporaryDirectory() as folder:
        try:
            finished(python("-m", "tests.distributed.sharded", cwd=folder))
        except Exception as error:  # Kept, or each test would launch again.
            return error
        paths = {form: sorted(Path(folder).glob(f"{form}-*.pt")) for form in PLAN}
        return {form: [torch.load(p, weights_only=False) for p in paths[form]] for form in PLAN}


def found_in(form, name):
    """What each rank found in one scenario."""
    if name not in RUN[form]:
        pytest.skip("FSDP2 and tensor parallelism need torch 2.7")
    if isinstance(launched(), Exception):
        raise launched()
    found = [results[name] for results in launched()[form]]
    assert len(found) >= 2
    for error in (each for each in found if isinstance(each, Exception)):
        raise error
    return found


def cases(*names):
    pairs = [(form, name) for name in names for form in PLAN if name in PLAN[form]]
    return pytest.mark.parametrize(("form", "name"), pairs)


@cache
def alone(name):
    return (EXACT | OTHERS)[name](Form("plain"))


def assert_same(found, expected):
    torch.testing.assert_close(found["scores"], expected["scores"], rtol=1e-3, atol=1e-3)
    # A row that is also a calibration row may round to either side of itself.
    torch.testing.assert_close(found["p_values"], expected["p_values"], rtol=0, atol=0.011)


@cases(*EXACT)
def test_every_rank_has_the_scores_of_one_process(form, name):
    expected = alone(name)
    for found in found_in(form, name):
        assert_same(found, expected)
        torch.testing.assert_close(found.get("served"), expected.get("served"))


@cases("mixed")
def test_mixed_precision(form, name):
    for found in found_in(form, name):
        scores, expected = (each["scores"]["far"]["knn"] for each in (found, alone(name)))
        torch.testing.assert_close(scores, expected, rtol=0, atol=0.02)


@cases("dropout")
def test_mc_dropout_with_uneven_shares(form, name):
    for found in found_in(form, name):
        ours, theirs = (each["scores"]["id"]["mutual_information"] for each in (found, alone(name)))
        assert ours.shape == theirs.shape
        assert float(ours.mean()) == pytest.approx(float(theirs.mean()), rel=0.3)


def plain_model(weights):
    model = Module()
    model.load_state_dict(weights)
    return model


@cases("training", "training_to_files")
def test_training_is_unchanged_and_its_fits_serve_the_plain_model(form, name):
    first = found_in(form, name)[0]
    assert not first["weights"]["net.3.weight"].equal(first["best_weights"]["net.3.weight"])
    last = evaluate(Form("plain"), loader(*VAL), model=plain_model(first["weights"]))
    best = evaluate(Form("plain"), loader(*TEST), model=plain_model(first["best_weights"]))
    for found in found_in(form, name):
        torch.testing.assert_close(found["weights"], found["plain"], rtol=0, atol=0)
        assert_same(found["last"], last)
        assert_same(found["best"], best)
        assert not found["held"]
        assert "trained.ckpt" not in found["files"]
    Path("saved.safetensors").write_bytes(first["saved"])
    suite = DetectorSuite.load("saved.safetensors")
    served = GuardedModel(plain_model(first["weights"]), suite)(FAR).p_value
    torch.testing.assert_close(served, last["p_values"]["far"])
    with pytest.raises(ValueError, match="other weights"):
        GuardedModel(plain_model(first["best_weights"]), suite)


@cases("failures")
def test_an_error_on_one_rank_reaches_all_even_from_inside_a_forward_pass(form, name):
    for messages in found_in(form, name):
        assert ["only here" in message for message in messages] == [True] * 3


@pytest.mark.skipif(KNOWS_DTENSORS, reason="this torch is new enough")
@pytest.mark.parametrize("form", ["fsdp2", "tensor"])
def test_an_old_torch_is_refused(form):
    for message in found_in(form, "too_old"):
        assert "need torch 2.7" in message


REFUSALS = {
    "uneven": "as many batches",
    "modules": "different sharded modules",
    "batches": "different batches",
    "dropout": "neither `mc_dropout`",
    "gradients": "needs gradients",
    "split": "cannot be put together",
    "stray": "outside a forward pass",
}


@cases("refusals")
def test_what_would_hang_or_be_wrong_is_refused(form, name):
    for messages in found_in(form, name):
        for case, message in messages.items():
            assert REFUSALS[case] in message
