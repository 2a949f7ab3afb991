from copy import deepcopy

import numpy as np
import pytest
import torch
from scipy import special
from torch import nn
from torch.nn.functional import cross_entropy, one_hot

from lightning_ood import GuardedModel, OODCallback
from lightning_ood.model.weights import fingerprint
from lightning_ood.training import (
    SpectralNormWrapper,
    energy_margin_loss,
    logit_norm_loss,
    outlier_exposure_loss,
)
from tests.support import FAR, TEST, TRAIN, VAL, Model, far, fit, loader, trainer

LOSSES = {
    "logit_norm": lambda logits: logit_norm_loss(logits, torch.arange(len(logits)) % 3),
    "outlier_exposure": outlier_exposure_loss,
    "energy_margin": lambda logits: energy_margin_loss(logits, logits),
}
each_loss = pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
each_half = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])


@pytest.mark.parametrize("shape", [(20, 4), (5, 4, 3, 2)])
def test_losses_match_their_formulas(shape):
    a, b = np.random.default_rng(0).normal(10, 10, (2, *shape))
    logits, outliers = torch.tensor(a), torch.tensor(b[:3])
    labels = torch.randint(4, (shape[0], *shape[2:]))
    log_p = special.log_softmax(a / np.linalg.norm(a, axis=1, keepdims=True) / 0.04, 1)
    expected = -np.take_along_axis(log_p, labels.numpy()[:, None], 1).mean()
    assert logit_norm_loss(logits, labels) == pytest.approx(expected)
    inside, outside = -special.logsumexp(a, 1), -special.logsumexp(b[:3], 1)
    assert outlier_exposure_loss(outliers) == pytest.approx((-outside - b[:3].mean(1)).mean())
    expected = ((inside + 25).clip(0) ** 2).mean() + ((-7 - outside).clip(0) ** 2).mean()
    assert energy_margin_loss(logits, outliers) == pytest.approx(expected)


@each_loss
def test_gradients_match_finite_differences(loss):
    logits = 9 * torch.randn(6, 3, dtype=torch.float64)
    logits[0, 1:] = 0
    assert torch.autograd.gradcheck(loss, logits.requires_grad_())


@each_loss
@each_half
@pytest.mark.parametrize("size", [0, 1e-7, 1e-3, 1, 3e4])
def test_half_precision_stays_finite(loss, dtype, size):
    logits = (size * (2 * torch.rand(4, 3) - 1)).to(dtype).requires_grad_()
    with torch.autocast("cpu", dtype):
        found = loss(logits)
    found.backward()
    assert found.dtype == torch.float32
    assert found.isfinite()
    assert logits.grad.isfinite().all()
    if size >= 1:
        assert found.item() == pytest.approx(loss(logits.double()).item(), rel=1e-5)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_logit_norm_ignores_the_scale(scale):
    logits, loss = torch.randn(6, 3), LOSSES["logit_norm"]
    torch.testing.assert_close(loss(logits * scale), loss(logits))


def test_logit_norm_leads_a_head_away_from_zero_gently():
    logits = torch.zeros(1, 2, requires_grad=True)
    logit_norm_loss(logits, [0]).backward()
    assert logits.grad[0].tolist() == pytest.approx([-12.5, 12.5])


@each_half
def test_logit_norm_takes_what_cross_entropy_takes(dtype):
    logits, labels = torch.randn(6, 3).to(dtype), torch.tensor([0, 1, 2, 2, 1, 0])
    scaled, weight = 2 * nn.functional.normalize(logits.float()), torch.rand(3).to(dtype)
    soft = (0.625 * one_hot(labels) + 0.125).to(dtype)
    for given, same in ((soft, soft.float()), (one_hot(labels), labels), (labels.byte(), labels)):
        assert logit_norm_loss(logits, given, 0.5) == pytest.approx(cross_entropy(scaled, same))
    options = {"ignore_index": 2, "label_smoothing": 0.1}
    expected = cross_entropy(scaled, labels, weight.float(), **options)
    assert logit_norm_loss(logits, labels, 0.5, weight=weight, **options) == pytest.approx(expected)


@pytest.mark.parametrize(
    "loss",
    [
        lambda logits: logit_norm_loss(logits, [255, 255], ignore_index=255),
        lambda logits: logit_norm_loss(logits, [-100, -100], label_smoothing=0.1),
        *(lambda logits, loss=loss: loss(logits[:0]) for loss in LOSSES.values()),
    ],
)
def test_nothing_to_learn_from_gives_zero(loss):
    logits = torch.randn(2, 3, requires_grad=True)
    (found := loss(logits)).backward()
    assert found == 0
    assert not logits.grad.any()


def test_without_outliers_the_id_margin_still_counts():
    found = energy_margin_loss(torch.zeros(2, 4), torch.zeros(0, 4))
    assert found == pytest.approx((25 - np.log(4)) ** 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: outlier_exposure_loss(torch.ones(4, 1)), "at least two classes"),
        (lambda: outlier_exposure_loss(np.ones((4, 2))), "found ndarray"),
        (lambda: logit_norm_loss(torch.ones(1, 2), [0], 0), "`temperature` must be a positive"),
        (lambda: energy_margin_loss(*torch.ones(2, 1, 2), 25, 7), "minus the logsumexp"),
        (lambda: SpectralNormWrapper(nn.Linear(2, 2), 0), "`cap` must be a positive"),
        (lambda: SpectralNormWrapper(nn.GRU(2, 2)), "GRU has no linear"),
        (lambda: SpectralNormWrapper(nn.LazyLinear(2)), "Run one batch"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def norm_of(layer):
    weight = layer.weight.detach().float()
    weight = weight.transpose(0, 1) if getattr(layer, "transposed", False) else weight
    return np.linalg.norm(weight.flatten(1), 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_only_weights_over_the_cap_are_scaled_down(dtype):
    large = [nn.Linear(90, 70), nn.Conv1d(4, 6, 3), nn.ConvTranspose2d(9, 2, 3)]
    for layer in large:
        nn.init.normal_(layer.weight, std=100)
    small = nn.Conv2d(3, 4, 3)
    layers = nn.ModuleList([*large, small]).to(dtype)
    before, random_state = small.weight.clone(), torch.get_rng_state()
    SpectralNormWrapper(layers, cap=2)
    assert [norm_of(layer) for layer in large] == pytest.approx([2, 2, 2], rel=0.01)
    assert small.weight.equal(before)
    assert torch.get_rng_state().equal(random_state)


def test_the_gradient_is_that_of_the_exact_norm():
    layer, x = nn.Linear(5, 4, bias=False), torch.randn(7, 5)
    weight = layer.weight.detach().clone().requires_grad_()
    SpectralNormWrapper(layer, cap=0.1)(x).sin().sum().backward()
    (x @ weight.T * 0.1 / torch.linalg.matrix_norm(weight, 2)).sin().sum().backward()
    torch.testing.assert_close(layer.parametrizations.weight.original.grad, weight.grad)


@each_half
def test_the_cap_holds_on_a_weight_that_grows_from_zero(dtype):
    layer, x = nn.Linear(8, 8), torch.randn(32, 8)
    nn.init.zeros_(layer.weight)
    wrapped = SpectralNormWrapper(layer, cap=1.5)
    optimizer = torch.optim.SGD(wrapped.parameters(), 0.05)
    for _ in range(50):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype):
            both = wrapped(x[:16]), wrapped(x[16:])
        (torch.cat(both) - 20 * x[:, :1]).square().mean().backward()
        optimizer.step()
    assert norm_of(layer.eval()) == pytest.approx(1.5, rel=0.01)


class WithRecipe(Model):
    def __init__(self, recipe):
        super().__init__()
        self.recipe = recipe
        if recipe == "spectral_cap":
            self.net = SpectralNormWrapper(self.net, cap=1)

    def training_step(self, batch):
        (x, y), (outliers,) = batch["id"], batch["outliers"]
        logits, outlier_logits = self(torch.cat([x, outliers])).split([len(x), len(outliers)])
        if self.recipe == "logit_norm":
            return logit_norm_loss(logits, y)
        loss = cross_entropy(logits, y)
        if self.recipe == "outlier_exposure":
            return loss + 0.5 * outlier_exposure_loss(outlier_logits)
        if self.recipe == "energy_margin":
            return loss + 0.1 * energy_margin_loss(logits, outlier_logits)
        return loss


@pytest.mark.parametrize(
    ("recipe", "precision"),
    [
        *((recipe, "bf16-mixed") for recipe in LOSSES),
        *(("spectral_cap", precision) for precision in ("32-true", "bf16-mixed", "bf16-true")),
    ],
)
def test_from_training_to_serving(recipe, precision):
    ood = OODCallback(reference_data=loader(*TRAIN), ood_data={"far": FAR})
    fitter = trainer(ood, precision=precision, max_epochs=4)
    loaders = {"id": loader(*TRAIN, shuffle=True), "outliers": loader(far(40, seed=5))}
    fitter.fit(model := WithRecipe(recipe), loaders, loader(*VAL))
    trained = fingerprint(model)
    [first] = fitter.test(model, loader(*TEST), verbose=False)
    assert first["ood_test/far/combined/auroc"] > 0.95

    # With no data to fit on, this must find the saved fit by the weights' fingerprint.
    fresh, later = WithRecipe(recipe), OODCallback(ood_data={"far": FAR})
    path = fitter.checkpoint_callback.best_model_path
    trainer(later, precision=precision).test(fresh, loader(*TEST), path, verbose=False)
    torch.testing.assert_close(later.scores["far"]["combined"], ood.scores["far"]["combined"])

    guard = GuardedModel(fresh, later.suite)
    inside, outside = (guard(x.to(fresh.dtype)).is_ood.float().mean() for x in (TEST[0], FAR))
    assert inside < 0.2 < 0.8 < outside
    assert fingerprint(model) == fingerprint(fresh) == trained


def test_the_callback_leaves_a_capped_model_to_train_as_without_it():
    def trained(*callbacks):
        model = Model()
        model.net = SpectralNormWrapper(model.net, cap=1)
        return fingerprint(fit(*callbacks, model=model)[1])

    assert trained(OODCallback(every_n_epochs=1)) == trained()


def test_a_capped_model_is_guarded_and_exported_as_its_plain_twin_is():
    plain = Model().net
    capped = SpectralNormWrapper(deepcopy(plain), cap=0.5)
    for index in (0, -1):
        plain[index].weight.data = capped.module[index].eval().weight.detach()
    before = fingerprint(capped.train())
    data = loader(*TRAIN), loader(*VAL)
    guard, twin = (GuardedModel.fit(net, *data) for net in (capped, plain))
    assert fingerprint(capped) == before
    exported = torch.export.export(guard, (TEST[0],)).module()
    for served in (guard, exported):
        torch.testing.assert_close(served(TEST[0])[1], twin(TEST[0]).p_value)
