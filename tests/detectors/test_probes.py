"""The detectors that run the model: their formulas, and the places where they must work."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from scipy import special, stats
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from lightning_ood import DetectorSuite, GuardedModel, OODCallback
from lightning_ood.detectors import NAC, ODIN, PROBING, Gram, MultiMahalanobis, RankFeat
from tests.detectors.samples import LOGITS, TRAIN_LOGITS, Y, Z, squared_distance
from tests.networks import Wrapper
from tests.support import FAR, TEST, TRAIN, VAL, Model, fit, hooks_on, loader, trainer

generator = torch.Generator().manual_seed(0)
LABELS = torch.arange(300) % 3
IMAGES = torch.randn(300, 3, 6, 6, generator=generator) + torch.eye(3)[LABELS][..., None, None]
NEW = 1.5 * torch.randn(20, 3, 6, 6, generator=generator)
ON_TABLES = [name for name in PROBING if name != "rankfeat"]


def convnet(neck=False):
    torch.manual_seed(0)
    stages = [
        nn.Sequential(nn.Conv2d(before, after, 3), nn.BatchNorm2d(after), nn.ReLU(inplace=True))
        for before, after in ((3, 8), (8, 40))
    ]
    pool = [nn.AdaptiveMaxPool2d(1) if neck else nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*stages, *pool, nn.Linear(40, 3)).eval()


def guarded(model, detectors, x=IMAGES, y=LABELS, **options):
    return GuardedModel.fit(model, loader(x[:240], y[:240]), x[240:], detectors, **options)


def scores(model, detector, new=NEW):
    return guarded(model, [detector]).evaluate(new).scores["id"]["combined"].double()


def maps_of(model, x):
    return [first := model[0](x), model[1](first)]


def assert_close(found, expected, tolerance=1e-4):
    np.testing.assert_allclose(found, torch.as_tensor(expected).detach(), tolerance, 1e-6)


def test_odin_is_the_tempered_confidence_after_a_step_over_each_channels_deviation():
    model, x, deviation = convnet(), NEW.clone().requires_grad_(), torch.tensor([0.5, 1, 2])
    logits = model(x) / 10
    (slopes,) = torch.autograd.grad(nn.functional.cross_entropy(logits, logits.argmax(1)), x)
    stepped = x - 0.1 * slopes.sign() / deviation[:, None, None]
    expected = -(model(stepped) / 10).softmax(1).amax(1)
    assert_close(scores(model, ODIN(10, 0.1, deviation)), expected, 1e-6)


def test_adascale_follows_its_formula_row_by_row():
    model = convnet()

    def unrest(x):
        x = x[None].clone().requires_grad_()
        slopes = torch.autograd.grad(model(x).max(), x)[0].flatten()
        step = torch.zeros(108)
        chosen = slopes.abs().argsort()[:5]
        step[chosen] = 0.5 * slopes[chosen].sign()
        z, moved = (model[:-1](each)[0].detach() for each in (x, x + step.view(x.shape)))
        top = z.argsort(descending=True)
        return float(10 * (z - moved)[top[:1]].abs().sum() + moved[top[:2]].relu().sum()), z

    usual, expected = np.array([unrest(x)[0] for x in IMAGES[:240]]), []
    for q, z in map(unrest, new := torch.cat([NEW, IMAGES[240:]])):
        kept = 40 - round(40 * (0.75 + 0.1 * (usual > q).mean()))
        expected.append(-model[-1](z * (z.sum() / z.topk(kept).values.sum()).exp()).logsumexp(0))
    assert_close(scores(model, "adascale", new), torch.stack(expected))


def test_nac_is_the_coverage_of_each_units_histogram():
    model = convnet()

    def states(x):
        maps = maps_of(model, x)
        slopes = torch.autograd.grad(-model[2:](maps[1]).log_softmax(1).mean(1).sum(), maps)
        products = [(h * g).mean((2, 3)).detach() for h, g in zip(maps, slopes, strict=True)]
        return [special.expit(3e4 * each.double().numpy()) for each in products]

    half = np.geomspace(1e-6, 0.5, 26)[1:]
    edges, expected = np.r_[half, 1 - half[-2::-1]], 0
    for usual, new in zip(states(IMAGES[:240]), states(NEW), strict=True):
        counts = (
            edges.searchsorted(usual, "right")[:, None] == edges.searchsorted(new, "right")
        ).sum(0)
        expected -= np.minimum(counts / 12, 1).mean(1)
    assert expected.std() > 0.02
    assert_close(scores(model, NAC(steepness=3e4)), expected)


@torch.no_grad()
def test_gram_sums_each_layers_overshoot_over_its_mean_when_a_row_is_left_out():
    def row_sums(maps):
        raised = [maps.flatten(2).double() ** q for q in range(1, 6)]
        return torch.cat([(f @ f.mT).sum(2) ** (1 / q) for q, f in enumerate(raised, 1)], 1)

    def overshoot(row, others):
        low, high = others.amin(0), others.amax(0)
        return ((low - row).relu() / (low + 1e-6) + (row - high).relu() / (high + 1e-6)).sum()

    model, y, expected = convnet(), LABELS[:240], 0
    for stage in model[:2]:  # So that no unit is dead, and no two rows tie.
        stage[2] = nn.Softplus()
    for usual, new in zip(maps_of(model, IMAGES[:240]), maps_of(model, NEW), strict=True):
        usual, new = row_sums(usual), row_sums(new)
        left_out = [
            overshoot(usual[n], usual[(y == y[n]) & (torch.arange(240) != n)]) for n in range(240)
        ]
        found = [
            overshoot(x, usual[y == c]) for x, c in zip(new, model(NEW).argmax(1), strict=True)
        ]
        expected += torch.stack(found) / torch.stack(left_out).mean()
    assert_close(scores(model, "gram"), expected, 2e-3)


@torch.no_grad()
def test_multi_mahalanobis_sums_the_squared_distances_of_channel_means():
    model = convnet()
    usual, new = (
        [each.mean((2, 3)).double().numpy() for each in maps_of(model, x)]
        for x in (IMAGES[:240], NEW)
    )
    each = [squared_distance(z, LABELS[:240].numpy(), x) for z, x in zip(usual, new, strict=True)]
    assert_close(scores(model, "multi_mahalanobis"), sum(each), 1e-3)
    assert_close(scores(model, MultiMahalanobis(layers=["0"])), each[0], 1e-3)


@pytest.mark.parametrize(("neck", "depth"), [(False, 2), (True, 2), (False, 1)])
@torch.no_grad()
def test_rankfeat_is_the_energy_without_the_top_singular_component(neck, depth):
    model = convnet(neck)
    maps = model[:depth](NEW)
    u, s, v = torch.linalg.svd(maps.flatten(2), full_matrices=False)
    rest = maps - (s[:, :1, None] * u[..., :1] @ v[:, :1]).view(maps.shape)
    found = scores(model, RankFeat(layers=None if depth == 2 else ["0"]))
    assert_close(found, -model[depth:](rest).logsumexp(1))


class Backbone(nn.Module):
    """Like BERT, it returns its last map beside what it has already made of that."""

    def __init__(self):
        super().__init__()
        self.body, self.pooler = convnet()[:2], nn.Linear(40, 40)

    def forward(self, x):
        return (maps := self.body(x)), self.pooler(maps.mean((2, 3)))


def test_rankfeat_changes_the_map_before_it_is_used():
    model = Wrapper(lambda m, x: m.fc(m.base(x)[1]), base=Backbone(), fc=nn.Linear(40, 3))
    assert_close(scores(model, "rankfeat"), scores(model, RankFeat(layers=["base.body"])))


@pytest.mark.parametrize("absent", [None, 2])
def test_openmax_agrees_with_scipys_weibull(absent):
    kept, beyond = absent != Y, np.ones((30, 4))
    for c in {0, 1, 2, 3} - {absent}:
        own = TRAIN_LOGITS[c == Y]
        tail = np.sort(np.linalg.norm(own - own.mean(0), axis=1))[-25:]
        # This far from its origin, a Weibull is the Gumbel distribution of minima.
        weibull = stats.gumbel_l(*stats.gumbel_l.fit(tail))
        beyond[:, c] = weibull.cdf(np.linalg.norm(LOGITS - own.mean(0), axis=1))
    shares = LOGITS * beyond * stats.rankdata(LOGITS, axis=1) / 4
    expected = special.softmax(np.c_[shares.sum(1), LOGITS - shares], 1)[:, 0]
    suite = DetectorSuite(["openmax"]).fit(logits=TRAIN_LOGITS[kept], labels=Y[kept])
    assert_close(suite.score(logits=LOGITS)["openmax"], expected, 5e-3)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_under_a_trainer_training_is_unchanged_and_a_later_job_needs_no_argument(precision):
    _, plain = fit(precision=precision, enable_checkpointing=False)
    ood = OODCallback(ON_TABLES, ood_data={"far": FAR}, every_n_epochs=1)
    fitter, model = fit(ood, precision=precision)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=0, atol=0)
    assert not hooks_on(model)
    assert all(each.training for each in model.modules())

    (logged,) = fitter.test(model, loader(*TEST), verbose=False)
    assert min(logged[f"ood_test/far/{name}/auroc"] for name in ("nac", "gram", "combined")) > 0.8
    later, path = OODCallback(), fitter.checkpoint_callback.best_model_path
    trainer(later, precision=precision).test(Model(), loader(*TEST), path, verbose=False)
    torch.testing.assert_close(later.scores["id"], ood.scores["id"])

    guard = GuardedModel(model.net, ood.suite)
    with torch.inference_mode(), torch.autocast("cpu", enabled=precision != "32-true"):
        model(x := TEST[0].clone())  # It leaves the weights cast for inference.
        torch.testing.assert_close(guard(x).p_value, ood.p_values["id"], rtol=0, atol=0.03)


def test_a_guard_shares_one_pass_and_leaves_the_callers_gradients_as_they_were():
    model, calls = convnet(), []
    guard = guarded(model, list(PROBING))
    guard.suite.save("suite.safetensors")
    loaded = GuardedModel(
        deepcopy(model).requires_grad_(False), DetectorSuite.load("suite.safetensors")
    )
    model.register_forward_hook(lambda *_: calls.append(1))
    x = NEW.clone().requires_grad_()
    output, p_value, _ = guard(x)
    assert len(calls) == 3  # ODIN and AdaSCALE each add one.
    assert all(each.grad is None for each in (x, *model.parameters()))
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (output, model(x))))
    with torch.no_grad():
        assert not guard(NEW).output.requires_grad
    torch.testing.assert_close(torch.cat([loaded(row[None]).p_value for row in NEW]), p_value)
    broken = guard(NEW.index_fill(0, torch.tensor([0]), torch.nan))
    assert broken.is_ood[0]
    torch.testing.assert_close(broken.p_value[1:], p_value[1:])
    torch.testing.assert_close(torch.compile(guard, backend="eager")(NEW).p_value, p_value)
    with pytest.raises(ValueError, match="cannot be exported"):
        torch.export.export(guard, (NEW,))


class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.rnn = (
            nn.Embedding(20, 8, padding_idx=0),
            nn.GRU(8, 8, batch_first=True),
        )
        self.head = nn.Linear(8, 3)

    def forward(self, words):
        packed = pack_padded_sequence(self.embedding(words), words.count_nonzero(1), True, False)
        return self.head(self.rnn(packed)[1][0])


class Series(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Linear(4, 40), nn.ReLU()), nn.Linear(40, 3)

    def forward(self, x):
        real = x.any(2, keepdim=True)
        return self.head((self.body(x) * real).sum(1) / real.sum(1))


@pytest.mark.parametrize("kind", [Words, Series])
def test_padding_has_no_say(kind):
    real = torch.arange(12) < torch.randint(5, 13, (300, 1))
    if kind is Words:
        x, longer = torch.randint(1, 20, (300, 12)) * real, (0, 30)
        detectors = [Gram(layers=["embedding", "rnn"]), NAC(1e4)]
    else:
        x, longer, detectors = torch.randn(300, 12, 4) * real[..., None], (0, 0, 0, 30), [*PROBING]
    guard = guarded(kind(), detectors, x)
    short, long = (guard.evaluate(x).scores["id"] for x in (x, nn.functional.pad(x, longer)))
    torch.testing.assert_close(short, long, rtol=1e-3, atol=1e-2)


def test_the_input_changes_for_every_branch_that_reads_it():
    def both(m, x):
        return m.fc(m.left(x) + m.right(x))

    layers = {"left": nn.Linear(8, 6), "right": nn.Linear(8, 6), "fc": nn.Linear(6, 3)}
    model, x = Wrapper(both, **layers), FAR.clone().requires_grad_()
    (slopes,) = torch.autograd.grad(model(x).log_softmax(1).amax(1).sum(), x)
    guard = GuardedModel.fit(model, loader(*TRAIN), VAL[0], [ODIN(1, 0.3)])
    expected = -model(x + 0.3 * slopes.sign()).softmax(1).amax(1)
    assert_close(guard.evaluate(FAR).scores["id"]["odin"], expected)


def test_says_why_it_cannot_work():
    with pytest.raises(ValueError, match=r"(?s)'odin' changes the input.*Token ids"):
        guarded(Words(), ["odin"], torch.randint(1, 20, (300, 12)))
    with pytest.raises(ValueError, match=r"No gradient reaches \['rnn'\]"):
        guarded(Words(), [NAC(layers=["embedding", "rnn"])], torch.randint(1, 20, (300, 12)))
    layers = {"rnn": nn.GRU(6, 8, batch_first=True), "fc": nn.Linear(8, 3)}
    with pytest.raises(ValueError, match="'rnn', which has no effect"):
        guarded(Wrapper(lambda m, x: m.fc(m.rnn(x)[1][0]), **layers), ["rankfeat"], IMAGES[:, 0])
    with pytest.raises(ValueError, match="'nac' needs softmax"):
        guarded(convnet(), ["nac"], y=torch.randn(300, 3), task="regression")
    with pytest.raises(ValueError, match="`layers`"):
        guarded(convnet(), [Gram(layers=["stem"])])
    with pytest.raises(ValueError, match="'rankfeat' needs a layer that returns a feature map"):
        (fitter := trainer(OODCallback(["rankfeat"]))).fit(Model(), loader(*TRAIN), loader(*VAL))
    assert fitter.global_step == 0
    for name in PROBING:
        with pytest.raises(ValueError, match=f"'{name}' needs the model itself"):
            DetectorSuite([name]).fit(Z, Y)


def test_a_quantised_model_does_without_gradients():
    _, model = fit()
    guard = GuardedModel.fit(model.net, loader(*TRAIN), VAL[0], ["nac", "gram", "knn"])
    quantised = torch.ao.quantization.quantize_dynamic(model.net, {nn.Linear})
    with pytest.warns(UserWarning, match=r"does not run \['nac'\]"):
        served = GuardedModel(quantised, guard.suite, calibration_data=VAL[0])
    assert list(served.suite.detectors) == ["gram", "knn"]
    assert served(FAR).is_ood.float().mean() > 0.5
