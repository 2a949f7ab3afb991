"""The network that is served is seldom the very module that was fitted."""

from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.fx.experimental.optimization import fuse

from lightning_ood import DetectorSuite, GuardedModel, OODCallback
from tests.serving.guards import batches, convolutional, guard_of, images, mlp, table
from tests.support import TEST, fit

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*quant")


class Around(nn.Module):
    def __init__(self, network, prepare=lambda x: x):
        super().__init__()
        self.network, self.prepare = network, prepare

    def forward(self, x):
        return self.network(self.prepare(x))


class Adapted(nn.Module):
    """A linear layer with a low-rank adapter, laid out as PEFT lays it out."""

    def __init__(self, layer):
        super().__init__()
        self.base_layer = layer
        self.down = nn.Linear(layer.in_features, 2, bias=False)
        self.up = nn.Linear(2, layer.out_features, bias=False)

    def forward(self, x):
        return self.base_layer(x) + self.up(self.down(x))

    def merged(self):
        layer = deepcopy(self.base_layer)
        layer.weight.data += self.up.weight.data @ self.down.weight.data
        return layer


def assert_guards(guard, inputs):
    assert guard(*inputs(3000)).is_ood.float().mean() == pytest.approx(0.05, abs=0.03)
    assert guard(inputs(100)[0] * 4 + 3).is_ood.float().mean() > 0.95


def test_the_network_inside_a_lightning_module_needs_no_argument():
    _, model = fit(OODCallback())
    suite = DetectorSuite.load("checkpoints/ood.safetensors")
    expected = GuardedModel(model, suite)(TEST[0]).p_value
    for served in deepcopy(model.net), Around(model):
        assert GuardedModel(served, suite)(TEST[0]).p_value.equal(expected)
    inner = GuardedModel(model.net, suite)
    model.net[0].reset_parameters()
    with pytest.raises(ValueError, match="other weights"):
        inner(TEST[0])
    with pytest.raises(ValueError, match="other weights"):
        GuardedModel(Around(model), suite)


def test_an_input_that_the_outer_module_changes_is_not_read_from_the_inner_one():
    torch.manual_seed(0)
    outer = Around(mlp(), lambda x: 3 * x + 1)
    suite = GuardedModel.fit(outer, batches(table), batches(table)).suite
    with pytest.raises(ValueError, match="reads 'the outer module', which this model lacks"):
        GuardedModel(outer.network, suite)

    def prepared(rows):
        return (outer.prepare(*table(rows)),)

    assert_guards(
        GuardedModel(outer.network, suite, calibration_data=batches(prepared, 9)), prepared
    )


def test_merged_adapters_give_the_same_verdicts():
    torch.manual_seed(0)
    network, held_out = mlp(), batches(table)
    network[0], network[2] = Adapted(network[0]), Adapted(network[2])
    guard = GuardedModel.fit(
        Around(Around(network)), batches(table), held_out, views=["input", "network.network.1"]
    )
    merged = nn.Sequential(*(m.merged() if isinstance(m, Adapted) else m for m in network))
    with pytest.raises(ValueError, match="calibration_data="):
        GuardedModel(merged, guard.suite)
    served = GuardedModel(merged, guard.suite, calibration_data=held_out)
    served.suite.save("merged.safetensors")
    (x,) = table(200)
    for each in served, GuardedModel(merged, DetectorSuite.load("merged.safetensors")):
        torch.testing.assert_close(each(x).p_value, guard(x).p_value, atol=0.006, rtol=0)


def fused(network):
    return quantization.fuse_modules(network, [[f"{n}.0", f"{n}.1", f"{n}.2"] for n in (0, 1)])


def test_fused_batch_norm_keeps_every_view():
    guard, _ = guard_of("cnn")
    served = GuardedModel(fused(guard.model), guard.suite, calibration_data=batches(images, 9))
    assert served.suite.detectors.keys() == guard.suite.detectors.keys()
    assert_guards(served, images)


def test_views_that_a_traced_graph_no_longer_runs_are_named_and_left_out():
    guard, _ = guard_of("cnn")
    with pytest.warns(UserWarning, match=r"does not run \['0'"):
        served = GuardedModel(fuse(guard.model), guard.suite, calibration_data=batches(images, 20))
    assert_guards(served, images)


def test_dynamic_int8():
    guard, _ = guard_of("mlp")
    small = quantization.quantize_dynamic(guard.model, {nn.Linear})
    assert_guards(GuardedModel(small, guard.suite, calibration_data=batches(table, 20)), table)


def test_static_int8():
    torch.manual_seed(0)
    wrapped = quantization.QuantWrapper(convolutional())
    guard = GuardedModel.fit(wrapped, batches(images), batches(images))
    small = deepcopy(wrapped)
    small.module, small.qconfig = fused(small.module), quantization.get_default_qconfig()
    quantization.prepare(small, inplace=True)(*images(200))
    quantization.convert(small, inplace=True)
    served = GuardedModel(small, guard.suite, calibration_data=batches(images, 20))
    assert_guards(served, images)
    assert served.evaluate(batches(images, 9)).metrics["id/flagged"] < 0.09


def test_other_weights_are_still_refused():
    guard, _ = guard_of("mlp")
    with pytest.raises(ValueError, match="other weights"):
        GuardedModel(mlp(), guard.suite, calibration_data=batches(table))
