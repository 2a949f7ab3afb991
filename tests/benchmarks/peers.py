"""Each detector that pytorch-ood also has, with matching settings."""

import torch
from pytorch_ood import detector as peer
from torch import nn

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
