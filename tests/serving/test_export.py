import shutil
from functools import partial

import onnxruntime
import pytest
import torch

from lightning_ood import GuardedModel
from lightning_ood.detectors import CATALOGUE
from lightning_ood.private import EXPORTS, TRACES_MODULES
from tests.serving.guards import (
    KINDS,
    assert_same_verdicts,
    batches,
    guard_of,
    mlp,
    sentences,
    table,
)
from tests.support import FAR, TEST, by_hand, finished, fit, python

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*axis name")


def any_batch_size(example):
    return (tuple({0: torch.export.Dim("rows")} for _ in example),)


def in_onnx_runtime(guard, example, dynamic_shapes=None):
    shapes = dynamic_shapes or any_batch_size(example)
    torch.onnx.export(guard, example, "guard.onnx", dynamo=True, dynamic_shapes=shapes)
    session = onnxruntime.InferenceSession("guard.onnx")
    names = [each.name for each in session.get_inputs()]
    return lambda *x: session.run(None, {n: t.numpy() for n, t in zip(names, x, strict=True)})


def trials(inputs):
    """One row, many, and some that are far out or not finite."""
    yield inputs(1)
    yield (usual := inputs(50))
    if usual[0].is_floating_point():
        yield (usual[0] * 30,)
        yield (usual[0].index_fill(0, torch.tensor([0]), torch.nan),)


@pytest.mark.parametrize("kind", KINDS)
def test_onnx_runtime_agrees_at_any_batch_size(kind):
    guard, inputs = guard_of(kind)
    served = in_onnx_runtime(guard, inputs(4))
    for x in trials(inputs):
        assert_same_verdicts(served(*x), guard(*x))


def test_a_tuned_guard_runs_in_onnx_runtime():
    guard, _ = guard_of("mlp", tuning_data=table(20)[0] + 1)
    served, x = in_onnx_runtime(guard, table(4)), table(50)
    assert_same_verdicts(served(*x), guard(*x))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_compiles_as_one_graph_for_any_batch_size(kind):
    guard, inputs = guard_of(kind)
    compiled = torch.compile(guard, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch.no_grad():
        assert compiled(*inputs(20)).p_value.shape == (20,)
        with torch.compiler.set_stance("fail_on_recompile"):
            for x in list(trials(inputs))[1:]:
                assert_same_verdicts(compiled(*x), guard(*x))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="the default backend needs a C++ compiler")
def test_compiles_with_the_default_backend_and_a_tensor_that_is_no_buffer():
    class Standardising(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.mixing, self.network = torch.randn(8, 8), mlp()

        def forward(self, x):
            return self.network(x @ self.mixing.T)

    guard, (x,) = GuardedModel.fit(Standardising(), batches(table), batches(table)), table(20)
    with torch.no_grad():
        assert_same_verdicts(torch.compile(guard, fullgraph=True)(x), guard(x))


@pytest.mark.slow
def test_a_compiled_graph_serves_only_its_own_suite_and_alpha():
    first, _ = guard_of("mlp")
    second = GuardedModel.fit(first.model, *[batches(lambda n: (table(n)[0] + 3,)) for _ in "ab"])
    (x,) = table(50)
    with torch.no_grad():
        for guard in first, second:
            compiled = torch.compile(guard, fullgraph=True, backend="aot_eager")
            assert_same_verdicts(compiled(x), guard(x))
        compiled = torch.compile(first, fullgraph=True, backend="aot_eager")
        first.alpha = 0.5
        assert compiled(x).is_ood.equal(first(x).p_value <= 0.5)


@pytest.mark.skipif(TRACES_MODULES, reason="this torch compiles a guard as one graph")
def test_an_old_torch_leaves_the_guard_out_of_its_graph():
    guard, inputs = guard_of("mlp")
    x = inputs(20)
    with pytest.raises(RuntimeError, match=r"one graph 2\.11"):
        torch.compile(guard, fullgraph=True, backend="aot_eager")(*x)
    assert_same_verdicts(torch.compile(guard, backend="aot_eager")(*x), guard(*x))


@pytest.mark.skipif(EXPORTS, reason="this torch exports a guard")
@pytest.mark.parametrize(
    "export",
    [
        torch.export.export,
        partial(torch.export.export, strict=False),
        partial(torch.onnx.export, f="guard.onnx", dynamo=True),
        partial(torch.onnx.export, f="guard.onnx", dynamo=False),
    ],
)
def test_an_old_torch_refuses_to_export(export):
    guard, inputs = guard_of("mlp")
    with pytest.raises(RuntimeError, match=r"needs torch 2\.10"):
        export(guard, inputs(4))


def test_an_exported_file_loads_without_this_library():
    guard, inputs = guard_of("cnn")
    x = inputs(7)
    program = torch.export.export(guard, inputs(4), dynamic_shapes=any_batch_size(x))
    torch.export.save(program, "guard.pt2")
    torch.save(x, "x.pt")
    code = """
import sys, torch
sys.modules["lightning_ood"] = None
torch.save(torch.export.load("guard.pt2").module()(*torch.load("x.pt")), "verdicts.pt")
"""
    finished(python("-c", code))
    assert_same_verdicts(torch.load("verdicts.pt"), guard(*x))


def test_the_length_of_sequences_may_be_dynamic_too():
    guard, _ = guard_of("transformer")
    axes = {0: torch.export.Dim("rows"), 1: torch.export.Dim("length")}
    program = torch.export.export(guard, sentences(4), dynamic_shapes=((axes, axes),))
    x = sentences(6, length=15)
    assert_same_verdicts(program.module()(*x), guard(*x))


@pytest.mark.slow
def test_every_detector_on_features_and_every_guarantee_exports():
    _, model = fit()
    names = [
        n
        for n, kind in CATALOGUE.items()
        if not kind().lacks({"features", "labels", "logits", "softmax", "head"})
    ]
    guard = GuardedModel(model, by_hand(model, names, alpha=0.2, per_class=True, confidence=0.8))
    served = in_onnx_runtime(guard, (FAR[:4],))
    for x in (TEST[0], FAR[:1], FAR[:3] * torch.nan):
        torch.testing.assert_close(
            tuple(map(torch.as_tensor, served(x.clone()))),
            tuple(guard(x)),
            equal_nan=True,
            atol=0.04,
            rtol=0,
        )
