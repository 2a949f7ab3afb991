"""Each detector and loss that pytorch-ood also has, with matching settings.

`python -m tests.benchmarks.peers` compares the losses, and the detectors that run the model.
"""

from functools import partial
from itertools import pairwise, product

import torch
from pytorch_ood import detector as peer
from pytorch_ood import loss
from scipy.stats import spearmanr
from torch import nn
from torch.nn.functional import cross_entropy

from lightning_ood import GuardedModel, training
from lightning_ood import detectors as ours


def pairs(weight, bias):
    """name -> (our detector, `fit(features, labels)` that returns the peer's `score(features)`)."""
    head = nn.Linear(*weight.T.shape).requires_grad_(False)
    head.weight.data, head.bias.data = weight, bias
    on_maps = nn.Sequential(nn.Flatten(), head)

    def logits(make, fits=False):
        def fit(z, y):
            detector = make(None).fit_logits(head(z), y) if fits else make(None)
            return lambda x: detector.predict_logits(head(x))

        return fit

    def features(make, fits=True):
        def fit(z, y):
            detector = make().to(z.device)
            return (detector.fit_features(z, y) if fits else detector).predict_features

        return fit

    def maps(kind, fits=False):
        def fit(z, y):
            detector = kind(None, on_maps)
            if fits:
                detector.fit_feature_maps(z[:, :, None, None], y)
            return lambda x: detector.predict_feature_maps(x[:, :, None, None])

        return fit

    def gradnorm(z, y):
        model = nn.Linear(*weight.T.shape, device=weight.device)
        model.load_state_dict(head.state_dict())
        return torch.enable_grad()(peer.GradNorm(model, lambda name: name == "weight").predict)

    half = weight.shape[1] // 2
    both = [
        (ours.MSP(), logits(peer.MaxSoftmax)),
        (ours.MaxLogit(), logits(peer.MaxLogit)),
        (ours.Energy(), logits(peer.EnergyBased)),
        (ours.Entropy(), logits(peer.Entropy)),
        (ours.GEN(), logits(lambda model: peer.GEN(model, M=100))),
        (ours.KLMatching(), logits(peer.KLMatching, fits=True)),
        (ours.Mahalanobis(), features(lambda: peer.Mahalanobis(None))),
        (ours.RelativeMahalanobis(), features(lambda: peer.RMD(None))),
        (ours.GMM(), features(lambda: peer.GMM(None))),
        (ours.KNN(k=50), features(lambda: peer.KNN(None))),
        (ours.NNGuide(), features(lambda: peer.NNGuide(None, head))),
        (ours.ViM(half), features(lambda: peer.ViM(None, half, weight, bias))),
        (ours.PNML(), features(lambda: peer.PNML(None, head))),
        (ours.FDBD(), features(lambda: peer.fDBD(None, head))),
        (ours.NCI(), features(lambda: peer.NCI(None, head))),
        (ours.SHE(), features(lambda: peer.SHE(None, head))),
        (ours.GradNorm(), gradnorm),
        (ours.ReAct(), maps(peer.ReAct, fits=True)),
        (ours.VRA(), maps(peer.VRA, fits=True)),
        (ours.DICE(), features(lambda: peer.DICE(None, weight, bias, 0.9))),
        (ours.ASH(), maps(peer.ASH)),
        (ours.SCALE(), maps(peer.SCALE)),
        (ours.LTS(), features(lambda: peer.LTS(None, head), fits=False)),
    ]
    return {detector.default_name(): (detector, fit) for detector, fit in both}


def probing_pairs(model, rows):
    """name -> (our detector, `fit(loader)` that returns the peer's `score(x)`).

    `model` is a sequence of stages and then all the rest. `rows` is the size of the reference.
    """
    *stages, rest = model
    layers, classes = [str(place) for place in range(len(stages))], rest[-1].out_features

    def fitted(make):
        return lambda loader: make().to(rest[-1].weight.device).fit(loader).predict

    both = [
        (ours.ODIN(), lambda _: peer.ODIN(model).predict),
        (ours.NAC(coverage=50 / rows, layers=layers), fitted(lambda: peer.NACUE(model, stages))),
        (ours.Gram(layers=layers), fitted(lambda: peer.Gram(rest, stages, classes, range(1, 6)))),
        (ours.MultiMahalanobis(layers=layers), fitted(lambda: peer.MultiMahalanobis(stages))),
        (ours.RankFeat(), lambda _: peer.RankFeat(model[:-1], rest).predict),
        (ours.OpenMax(), fitted(lambda: peer.OpenMax(model))),
    ]
    return {detector.default_name(): (detector, fit) for detector, fit in both}


def gram_on_all_rows(model, loader, usual):
    """The peer's, with no random tenth held out, and with these mean overshoots of the layers."""
    *stages, rest = model
    gram = peer.Gram(rest, stages, rest[-1].out_features, range(1, 6)).to(rest[-1].weight.device)
    gram.validation_fraction = 0
    gram.fit(loader).layer_norm = torch.tensor([*usual.values()])
    return gram.predict


def openmax_on_every_class(model, loader):
    """The peer's, in batches that predict every class. It takes any other to be at no distance."""
    each_class = torch.eye(model[-1][-1].out_features, device=model[-1][-1].weight.device)
    openmax = peer.OpenMax(model).to(each_class.device).fit(loader)
    return lambda x: openmax.predict_logits(torch.cat([model(x), each_class]))[: len(x)]


def compare_probing():
    """Print how far the scores differ on a small trained network, and fail on any real gap."""
    torch.manual_seed(0)
    y = torch.arange(1500) % 10
    x = torch.randn(1500, 3, 12, 12) + 0.5 * torch.randn(10, 3, 12, 12)[y]
    new, loader = x[1000:] * torch.linspace(0.7, 1.5, 500)[:, None, None, None], []
    loader += zip(x[:1000].split(100), y[:1000].split(100), strict=True)
    stages = [
        nn.Sequential(nn.Conv2d(before, after, 3), nn.BatchNorm2d(after), nn.ReLU())
        for before, after in pairwise([3, 16, 24, 32])
    ]
    rest = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))
    optimizer = torch.optim.Adam((model := nn.Sequential(*stages, rest)).parameters(), 0.01)
    for inputs, labels in loader * 5:
        optimizer.zero_grad()
        cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    for name, (detector, fit) in probing_pairs(model.eval(), 1000).items():
        guard = GuardedModel.fit(model, loader, x[1000:], [detector])
        if name == "gram":
            fit = partial(gram_on_all_rows, model, usual=guard.suite.detectors[name].usual)
        own, theirs = guard.evaluate(new).scores["id"][name], fit(loader)(new).detach()
        theirs = theirs * (2 * 1000 if name == "multi_mahalanobis" else 1)
        gap, rank = (own - theirs).abs().max() / theirs.std(), spearmanr(own, theirs).statistic
        print(f"{name}: within {gap:.0e} of the scores' deviation, Spearman {rank:.5f}")
        assert rank > 0.999


def loss_pairs():
    """name -> (ours, the peer's), each of `(logits, labels)` with outliers labelled -1."""

    def exposure(logits, y):
        # The peer averages over the whole batch, so it weights each part by its share of the rows.
        known, share = y >= 0, (y < 0).double().mean()
        outliers = training.outlier_exposure_loss(logits[~known])
        return (1 - share) * cross_entropy(logits[known], y[known]) + share * 0.5 * outliers

    def margin(logits, y):
        hinges = training.energy_margin_loss(logits[y >= 0], logits[y < 0])
        return cross_entropy(logits, y, ignore_index=-1) + 0.1 * hinges

    return {
        "logit_norm": (partial(training.logit_norm_loss, ignore_index=-1), loss.LogitNorm(0.04)),
        "outlier_exposure": (exposure, loss.OutlierExposureLoss(0.5)),
        "energy_margin": (margin, loss.EnergyRegularizedLoss(0.1)),
    }


def compare_losses():
    """Print the largest relative gaps in value and gradient, and fail on any beyond rounding."""
    torch.manual_seed(0)
    for name, both in loss_pairs().items():
        gaps = []
        for classes, scale, outliers in product([2, 10, 1000], [0.1, 1, 30], [1, 32, 63]):
            logits = (scale * torch.randn(64, classes)).requires_grad_()
            y = torch.randint(classes, [64]).masked_fill(torch.arange(64) < outliers, -1)
            values = [each(logits, y) for each in both]
            gradients = [torch.autograd.grad(value, logits)[0] for value in values]
            with torch.no_grad():
                gaps.append([(a - b).norm() / (1e-3 + b.norm()) for a, b in (values, gradients)])
        value, gradient = torch.tensor(gaps).amax(0)
        print(f"{name}: values within {value:.0e}, gradients within {gradient:.0e}")
        assert max(value, gradient) < 1e-4


if __name__ == "__main__":
    compare_losses()
    compare_probing()
