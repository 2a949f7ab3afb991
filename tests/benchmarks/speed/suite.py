"""`DetectorSuite`."""

from functools import partial

import faiss
import torch
from pytorch_ood import detector as peer
from torch.nn.functional import normalize

from lightning_ood import DetectorSuite
from lightning_ood.detectors import KNN
from tests.benchmarks.peers import pairs
from tests.benchmarks.speed.inputs import features, queries, real_features
from tests.benchmarks.speed.timing import close, compare, ranked_alike


def _score(suite, x, name="combined"):
    return suite.score(x)[name]


def mahalanobis(device):
    """Mahalanobis"""
    for rows, width, classes, target in [
        (10_000, 512, 10, 15),
        (10_000, 512, 100, 60),
        (512, 2048, 1000, 400),
        (3000, 768, 37, None),
        (32, 512, 100, None),
        (1, 512, 100, None),
    ]:
        (z, y, _), x = (
            features(20_000, width, classes, device),
            queries(rows, width, classes, device),
        )
        compare(
            f"Score {rows:,} x {width:,}, {classes:,} classes",
            partial(_score, DetectorSuite(["mahalanobis"]).fit(z, y), x),
            {"pytorch-ood": partial(peer.Mahalanobis(None).fit_features(z, y).predict_features, x)},
            ranked_alike,
            target,
        )
    for shape in [(50_000, 512, 10, 1), (50_000, 2048, 100, 1.7), (20_000, 768, 37, 1)]:
        _mahalanobis_fit(*shape, device)


def _mahalanobis_fit(rows, width, classes, target, device):
    def fit(z, size):
        suite = DetectorSuite(["mahalanobis"])
        for batch in zip(z.split(size), y.split(size), strict=True):
            suite.update(*batch)
        return suite.fit()

    z, y, _ = features(rows, width, classes, device)
    z, x = z + 1000, queries(200, width, classes, device) + 1000  # Far from the origin.
    precise = _score(fit(z.double(), rows), x)
    for size, how in ((rows, "whole"), (64, "in batches of 64")):
        compare(
            f"Fit {rows:,} x {width:,}, {how}",
            partial(fit, z, size),
            {"pytorch-ood": partial(peer.Mahalanobis(None).fit_features, z, y)},
            lambda suite, _: close(_score(suite, x), precise, 1e-3) + " of float64",
            target,
            least=5,
        )


def neighbours(device):
    """Exact kNN"""

    def flat(x, k):
        return index.search(normalize(x).cpu().numpy(), k)[0][:, -1] ** 0.5

    bank, x = real_features(device)
    index = faiss.IndexFlatL2(bank.shape[1])
    index.add(normalize(bank).cpu().numpy())
    for rows, kind, k in [
        (x, "images", 1),
        (x, "images", 10),
        (x, "images", 50),
        (x[:32], "images", 1),
        (x[:1], "image", 1),
        (torch.rand_like(x), "rows of noise", 1),
    ]:
        compare(
            f"{len(rows):,} {kind}, k = {k}",
            partial(_score, DetectorSuite([KNN(k)]).fit(bank), rows),
            {"faiss": partial(flat, rows, k)},
            partial(close, tolerance=1e-3),
            target=1,
        )
    pruning, plain = (DetectorSuite([KNN()]).fit(bank) for _ in range(2))
    plain.detectors["knn"].sketch = ()
    compare(
        f"{len(x):,} images, k = 1",
        partial(_score, pruning, x),
        {"ours, unpruned": partial(_score, plain, x)},
        close,
    )


def default(device):
    """The default suite"""
    _default_scoring(device)
    z, y, head = features(8000, 2048, 1000, device)

    def fit(rows):
        suite = DetectorSuite()
        for done in range(0, rows, 250):
            batch = slice(done % len(z), done % len(z) + 250)
            suite.update(z[batch] + done * 1e-6, y[batch])
        suite.fit(head=head)

    for rows in (128_000, 1_280_000):
        compare(f"Streamed fit of {rows:,} x 2,048, 1,000 classes", partial(fit, rows), least=1)


def _default_scoring(device):
    (z, y, head), x = features(20_000, 512, 100, device), queries(5000, 512, 100, device)
    suite = (
        DetectorSuite().fit(z, y, head=head).calibrate(features(2000, 512, 100, device)[0] + 1e-3)
    )
    theirs = [
        pairs(*head)[name][1](z, y) for name in ("relative_mahalanobis", "knn", "fdbd", "gen")
    ]
    for rows in (x, x[:32], x[:1]):
        compare(
            f"`is_ood`, {len(rows):,} x 512, 100 classes, fitted on 20,000",
            partial(suite.is_ood, rows),
            {"pytorch-ood's four like it": lambda rows=rows: [score(rows) for score in theirs]},
        )
    for rows in (50_000, 500_000):
        many = x.half().repeat(rows // len(x), 1)
        compare(f"`score`, {rows:,} such rows in float16", partial(suite.score, many), least=1)
