"""What could fail after the last epoch fails before the first step, or works."""

from pathlib import Path

import pytest
import torch
from torch import nn
from torch.ao import quantization

from lightning_ood import DetectorSuite, GuardedModel, OODCallback
from tests.callback.checkpointing import earliest
from tests.detectors.samples import NearestMean
from tests.support import CHECKED, FAR, TEST, TRAIN, VAL, Model, fit, loader, trainer


def assert_refused_at_the_start(ood, message, model=None):
    fitter = trainer(ood)
    with pytest.raises((ValueError, OSError), match=message):
        fitter.fit(model or Model(), loader(*TRAIN), loader(*VAL))
    assert fitter.global_step == 0


def test_an_unwritable_folder():
    Path("file").touch()
    assert_refused_at_the_start(OODCallback(dirpath="file/fits"), "dirpath=")
    ood = OODCallback(CHECKED, dirpath="file/fits", reference_data=loader(*TRAIN))
    with pytest.warns(UserWarning, match="Saving the OOD fit"):
        trainer(ood).test(Model(), loader(*TEST))
    assert len(ood.scores["id"]["knn"]) == 77


@pytest.mark.parametrize("extra", [lambda means: means.numpy(), lambda means: {0: means}])
def test_a_detector_that_cannot_be_saved(extra):
    class Own(NearestMean):
        def fit(self, moments):
            super().fit(moments)
            self.extra = extra(moments.means)

    assert_refused_at_the_start(OODCallback([Own(), "knn"]), r"Own\.extra.*cannot be saved")


class Wrapper(nn.Module):
    """As PEFT's LoRA."""

    def __init__(self):
        super().__init__()
        self.base = nn.Linear(16, 3).requires_grad_(False)
        self.a, self.b = nn.Linear(16, 2, bias=False), nn.Linear(2, 3, bias=False)
        nn.init.zeros_(self.b.weight)

    def forward(self, x):
        return self.base(x) + self.b(self.a(x))


class Subclass(nn.Linear):
    """As loralib's."""

    def __init__(self):
        super().__init__(16, 3)
        self.a, self.b = nn.Parameter(torch.randn(16, 2) / 4), nn.Parameter(torch.zeros(2, 3))

    def forward(self, x):
        return super().forward(x) + x @ self.a @ self.b


def adapted(head):
    return Model(nn.Sequential(nn.Linear(8, 16), nn.ReLU(), head()))


@pytest.mark.parametrize(
    ("head", "name"), [(Wrapper, "net.2.base"), (Wrapper, None), (Subclass, None)]
)
def test_an_adapter_on_the_head_is_scored_by_the_real_logits(head, name):
    ood = OODCallback(CHECKED, head=name)
    _, model = fit(ood, model=adapted(head))
    expected = -model(VAL[0]).logsumexp(1).detach()
    torch.testing.assert_close(ood.scores["id"]["energy"], expected, rtol=1e-4, atol=1e-4)
    nearest = DetectorSuite(["knn"]).fit(model.features(TRAIN[0])).score(model.features(VAL[0]))
    torch.testing.assert_close(ood.scores["id"]["knn"], nearest["knn"], rtol=0, atol=1e-4)


def test_what_an_adapter_hides_until_it_has_trained():
    assert_refused_at_the_start(OODCallback(["vim"]), "head", adapted(Subclass))


def test_an_adapter_that_eval_merges_still_trains():
    class Merging(Subclass):
        def __init__(self):
            super().__init__()
            self.merged = False

        def train(self, mode=True):
            if mode == self.merged:
                self.weight.data += (-1 if mode else 1) * (self.a @ self.b).T.data
                self.merged = not mode
            return super().train(mode)

        def forward(self, x):
            return nn.Linear.forward(self, x) if self.merged else super().forward(x)

    def train(*callbacks):
        torch.manual_seed(0)
        trainer(*callbacks).fit(model := adapted(Merging), loader(*TRAIN))
        return model

    model = train(ood := OODCallback(calibration_data=loader(*VAL)))
    torch.testing.assert_close(model.state_dict(), train().state_dict(), rtol=0, atol=0)
    assert GuardedModel(model.eval(), ood.suite)(9 * FAR).is_ood.all()


def quantised(version):
    torch.manual_seed(0)
    net = nn.Sequential(quantization.QuantStub(), nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))
    net.qconfig = quantization.get_default_qat_qconfig("x86", version)
    return Model(quantization.prepare_qat(net))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*reduce_range")
@pytest.mark.parametrize("version", [0, 1])
def test_quantisation_aware_training(version):
    ood, best = OODCallback(ood_data={"far": 9 * FAR}), earliest()
    _, plain = fit(model=quantised(version), enable_checkpointing=False)
    _, model = fit(ood, best, model=quantised(version))
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    guard = GuardedModel(model, DetectorSuite.load("checkpoints/ood.safetensors"))
    before = guard(TEST[0]).p_value
    assert guard(9 * FAR).is_ood.all()
    assert guard(TEST[0]).p_value.equal(before)
    for path in None, None, best.best_model_path:
        (logged,) = trainer(OODCallback()).test(model, loader(*TEST), ckpt_path=path)
        assert logged["ood_test/id/flagged"] < 0.15
    assert GuardedModel.fit(model, loader(*TRAIN), loader(*VAL))(9 * FAR).is_ood.all()
    model.net[1].weight.data += 1
    with pytest.raises(ValueError, match="other weights"):
        GuardedModel(model, ood.suite)
