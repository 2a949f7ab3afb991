import json
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from scipy import special, stats
from scipy.spatial.distance import cdist
from sklearn.neighbors import KernelDensity
from sklearn.preprocessing import normalize

from lightning_ood import DetectorSuite
from lightning_ood.detectors import ASH, CATALOGUE, GEN, KDE, KNN, NCI, Detector, Mahalanobis
from lightning_ood.statistics import Moments
from lightning_ood.testing import check_detector
from tests.benchmarks.quality import figure, load_scenario

rng = np.random.default_rng(0)
W, B = rng.normal(size=(4, 10)), rng.normal(size=4)
Z, X = np.abs(rng.normal(size=(400, 10))), np.abs(rng.normal(size=(30, 10))) * 1.5
TRAIN_LOGITS, LOGITS = Z @ W.T + B, X @ W.T + B
Y = np.where(rng.random(400) < 0.7, TRAIN_LOGITS.argmax(1), rng.integers(4, size=400))
P, C = special.softmax(LOGITS, 1), LOGITS.argmax(1)


def energy(logits):
    return -special.logsumexp(logits, 1)


def jittered(cov, shrinkage=0):
    return (1 - shrinkage) * cov + (shrinkage + 1e-6) * cov.diagonal().mean() * np.eye(len(cov))


def squared_distance(z, y, x, shrinkage=0):
    means = np.stack([z[y == c].mean(0) for c in range(y.max() + 1)])
    precision = np.linalg.inv(jittered(np.cov((z - means[y]).T, bias=True), shrinkage))
    return cdist(x, means, "mahalanobis", VI=precision).min(1) ** 2


def relative(z, x):
    return squared_distance(z, Y, x) - squared_distance(z, 0 * Y, x)


def residual(x):
    origin = -np.linalg.pinv(W) @ B
    axes = np.linalg.svd(Z - origin)[2][5:]
    return np.linalg.norm((x - origin) @ axes.T, axis=1)


def ratio(kept):
    return (X.sum(1) / np.sort(X)[:, -kept:].sum(1))[:, None]


def pnml():
    z, x = normalize(Z), normalize(X)
    p, leverage = special.softmax(x @ W.T + B, 1), (x @ np.linalg.inv(z.T @ z) * x).sum(1)[:, None]
    return np.log((p / (p + (1 - p) * p ** (leverage / (1 + leverage)))).sum(1)) / np.log(4)


def gradnorm():
    weight = torch.tensor(W, requires_grad=True)
    losses = -(torch.tensor(X) @ weight.T + torch.tensor(B)).log_softmax(1).mean(1)
    return [-torch.autograd.grad(loss, weight, retain_graph=True)[0].abs().sum() for loss in losses]


def gmm():
    parts = [
        stats.multivariate_normal(Z[c == Y].mean(0), jittered(np.cov(Z[c == Y].T, bias=True)))
        for c in range(4)
    ]
    return -special.logsumexp(
        [part.logpdf(X) + np.log((c == Y).mean()) for c, part in enumerate(parts)], 0
    )


def kl_matching():
    p = special.softmax(TRAIN_LOGITS, 1)
    templates = [p[p.argmax(1) == c].mean(0) for c in np.unique(p.argmax(1))]
    return np.min([stats.entropy(P, template, axis=1) for template in templates], 0)


def she():
    right = [Z[(c == Y) & (TRAIN_LOGITS.argmax(1) == c)] for c in C]
    return [-x @ rows.mean(0) if len(rows) else 0 for x, rows in zip(X, right, strict=True)]


TOP = np.sort(X)[:, [-4]] <= X
RADIUS = np.linalg.norm(X - Z.mean(0), axis=1)
GUIDES = normalize(X) @ (normalize(Z) * -energy(TRAIN_LOGITS)[:, None]).T
FORMULAS = [
    ("msp", lambda: -P.max(1)),
    ("max_logit", lambda: -LOGITS.max(1)),
    ("energy", lambda: energy(LOGITS)),
    ("entropy", lambda: stats.entropy(P, axis=1)),
    ("gen", lambda: ((P * (1 - P)) ** 0.1).sum(1)),
    (GEN(top=2), lambda: ((P * (1 - P)) ** 0.1 * (np.sort(P)[:, [-2]] <= P)).sum(1)),
    ("kl_matching", kl_matching),
    ("mahalanobis", lambda: squared_distance(Z, Y, X) ** 0.5),
    (Mahalanobis(shrinkage=0.3), lambda: squared_distance(Z, Y, X, 0.3) ** 0.5),
    ("relative_mahalanobis", lambda: relative(Z, X)),
    ("mahalanobis++", lambda: squared_distance(normalize(Z), Y, normalize(X)) ** 0.5),
    ("relative_mahalanobis++", lambda: relative(normalize(Z), normalize(X))),
    ("typicality", lambda: abs(squared_distance(Z, Y, X) - 10) / 2),
    ("gmm", gmm),
    ("she", she),
    ("knn", lambda: cdist(normalize(X), normalize(Z)).min(1)),
    (KNN(k=7, normalize=False), lambda: np.sort(cdist(X, Z))[:, 6]),
    (KDE(0.8), lambda: -KernelDensity(bandwidth=0.8, leaf_size=500).fit(Z).score_samples(X)),
    ("nnguide", lambda: energy(LOGITS) * np.sort(GUIDES)[:, -10:].mean(1)),
    ("residual", lambda: residual(X)),
    (
        "vim",
        lambda: residual(X) * abs(TRAIN_LOGITS.max(1).mean()) / residual(Z).mean() + energy(LOGITS),
    ),
    (
        "fdbd",
        lambda: (
            ((LOGITS - LOGITS.max(1)[:, None]) / (cdist(W, W) + np.eye(4))[C]).sum(1) / 3 / RADIUS
        ),
    ),
    (NCI(alpha=0.1), lambda: -(W[C] * (X - Z.mean(0))).sum(1) / RADIUS - 0.1 * X.sum(1)),
    (
        "feature_norm",
        lambda: abs(np.linalg.norm(X, axis=1) / np.linalg.norm(Z, axis=1).mean() - 1),
    ),
    ("dice", lambda: energy(X @ (W * (W * Z.mean(0) > np.quantile(W * Z.mean(0), 0.9))).T + B)),
    ("pnml", pnml),
    ("gradnorm", gradnorm),
    ("react", lambda: energy(X.clip(max=np.quantile(Z, 0.9)) @ W.T + B)),
    ("vra", lambda: energy(X.clip(*np.quantile(Z, [0.01, 0.99], 0)) @ W.T + B)),
    (ASH(0.6, "p"), lambda: energy(X * TOP @ W.T + B)),
    (ASH(0.6, "b"), lambda: energy(TOP * X.sum(1)[:, None] / 4 @ W.T + B)),
    (ASH(0.6, "s"), lambda: energy(X * TOP * np.exp(ratio(4)) @ W.T + B)),
    ("scale", lambda: energy(X * np.exp(ratio(4)) @ W.T + B)),
    ("lts", lambda: energy(LOGITS * ratio(1) ** 2)),
]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("detector", "formula"),
    FORMULAS,
    ids=[getattr(d, "default_name", lambda d=d: d)() for d, _ in FORMULAS],
)
def test_follows_its_formula(detector, formula, dtype):
    suite = DetectorSuite([detector]).fit(Z.astype(dtype), Y, head=(W, B))
    found, _ = suite.score(X.astype(dtype)).values()
    np.testing.assert_allclose(found, formula(), rtol=2e-4, atol=2e-4)


@pytest.mark.parametrize("name", CATALOGUE)
def test_meets_the_contract(name):
    check_detector(name)


@dataclass(eq=False)
class NearestMean(Detector):
    sign: float = 1.0

    def statistics(self):
        return {"moments": Moments()}

    def fit(self, moments):
        self.means = moments.means

    def score(self, rows):
        return self.sign * torch.cdist(rows.features, self.means).amin(1)


def test_contract_passes_a_good_detector_and_fails_a_bad_one():
    check_detector(NearestMean())
    with pytest.raises(AssertionError, match="OOD rows higher"):
        check_detector(NearestMean(sign=-1))


@pytest.mark.parametrize(
    ("name", "given", "need"),
    [
        ("fdbd", {"labels": Y}, "head"),
        ("energy", {}, "logits"),
        ("relative_mahalanobis", {}, "labels"),
        ("mutual_information", {}, "members"),
    ],
)
def test_says_by_name_what_it_lacks(name, given, need):
    with pytest.raises(ValueError, match=f"'{name}' needs {need}"):
        DetectorSuite(["knn", name]).fit(Z, **given)


def test_degenerate_detectors_do_not_reach_the_combined_score():
    class Undefined(Detector):
        def score(self, rows):
            return rows.features[:, 0] * torch.nan

    signed, x = Z - Z.mean(0), X - Z.mean(0)
    sound = ["mahalanobis", "knn"]
    expected = DetectorSuite(sound).fit(signed, Y, head=(W, B)).score(x)["combined"]
    suite = DetectorSuite([*sound, "ash", "scale", NearestMean(sign=0), Undefined()])
    torch.testing.assert_close(suite.fit(signed, Y, head=(W, B)).score(x)["combined"], expected)


@pytest.mark.parametrize(
    "given", [{}, {"labels": Y}, {"head": (W, B)}, {"labels": Y, "head": (W, B)}]
)
def test_every_default_flags_huge_activations(given):
    suite = (
        DetectorSuite()
        .fit(Z, **given)
        .calibrate(np.abs(np.random.default_rng(1).normal(size=(200, 10))))
    )
    assert suite.is_ood(100 * Z[:50]).all()


def test_k_above_the_bank_size_takes_the_farthest_row():
    found = DetectorSuite([KNN(k=50)]).fit(Z[:5]).score(X)["knn"]
    np.testing.assert_allclose(found, cdist(normalize(X), normalize(Z[:5])).max(1), rtol=1e-5)


def test_mahalanobis_in_float32_is_accurate_far_from_the_origin():
    labels = torch.arange(9000) % 5
    z = torch.randn(9000, 300) @ torch.randn(300, 300) / 17 + labels[:, None] + 1e4
    found = DetectorSuite(["mahalanobis"]).fit(z[100:], labels[100:]).score(z[:100])["mahalanobis"]
    z = z.double().numpy()
    np.testing.assert_allclose(
        found, squared_distance(z[100:], labels[100:].numpy(), z[:100]) ** 0.5, rtol=1e-3
    )


def test_large_inputs_that_broke_other_libraries():
    z, labels = torch.randn(8193, 2048).relu(), torch.arange(8193) % 1000
    react = DetectorSuite(["react"]).fit(z, head=torch.nn.Linear(2048, 3))
    assert react.detectors["react"].cap == pytest.approx(stats.norm.ppf(0.9), abs=0.01)
    many = DetectorSuite(["mahalanobis"]).fit(z[:, :1024], labels)
    assert many.score(z[:600, 1024:])["mahalanobis"].isfinite().all()


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [("mahalanobis", (2, 100_000), "74.5 GiB.*Pool"), ("gmm", (1000, 2048), "31.2 GiB.*pooled")],
)
def test_refuses_at_once_what_cannot_fit(name, shape, message):
    with pytest.raises(ValueError, match=message):
        DetectorSuite([name]).update(torch.ones(shape), torch.arange(shape[0]))


def test_default_beats_the_best_single_detector_on_real_features(data):
    peers = json.loads((data / "features" / "pytorch_ood_auroc.json").read_text())
    figures = []
    for name, peer in peers.items():
        s = load_scenario(data / "features" / f"{name}.npz")
        suite = DetectorSuite().fit(
            s["train_features"], s["train_labels"], head=(s["weight"], s["bias"])
        )
        figures.append(figure(s, lambda z, suite=suite: suite.score(z))["combined"][0])
        assert figures[-1] > max(peer.values())
        assert suite.calibrate(s["val_features"]).is_ood(s["test_features"]).float().mean() <= 0.07
    assert np.mean(figures) > 93.9


@pytest.mark.parametrize("gap", [20, 60])
def test_kl_matching_keeps_the_tiny_probabilities_of_a_confident_model(gap):
    labels = torch.arange(6000) % 3
    logits, x = torch.randn(6000, 3) + gap * torch.eye(3)[labels], torch.randn(50, 3)
    p, q = (each.double().softmax(1).numpy() for each in (x, logits))
    expected = np.min([stats.entropy(p, q[c::3].mean(0), axis=1) for c in range(3)], 0)
    found = DetectorSuite(["kl_matching"]).fit(logits=logits).score(logits=x)["kl_matching"]
    np.testing.assert_allclose(found, expected, rtol=1e-4)


@pytest.mark.parametrize("place", [0, 1500, -1])
@pytest.mark.parametrize("factor", [1e3, 1e6])
def test_one_huge_reference_row_does_not_round_the_others_away(place, factor):
    z, x = torch.randn(2561, 300).relu(), torch.randn(50, 300).relu()  # The last is a block alone.
    z[place] *= factor
    cov = np.cov(z.double().T, bias=True)
    inverse = np.linalg.inv(cov + 1e-6 * cov.diagonal().mean() * np.eye(300))
    expected = cdist(x.double(), z.double().mean(0)[None], "mahalanobis", VI=inverse)[:, 0]
    found = DetectorSuite(["mahalanobis"]).fit(z).score(x)["mahalanobis"]
    np.testing.assert_allclose(found, expected, rtol=1e-4)
    found = DetectorSuite([KNN(normalize=False)]).fit(z).score(x)["knn"]
    np.testing.assert_allclose(found, cdist(x.double(), z.double()).min(1), rtol=1e-5)
