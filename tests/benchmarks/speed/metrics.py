"""The functions and the Metrics."""

from functools import partial

import numpy as np
import torch
from pytorch_ood import metrics as peer
from scipy import stats
from scipy.spatial.distance import cdist
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import KernelDensity
from torcheval.metrics.functional import binary_auroc as torcheval_auroc
from torchmetrics import MetricCollection
from torchmetrics.classification import BinaryAUROC
from torchmetrics.functional.classification import binary_auroc

import lightning_ood as ood
from lightning_ood import functional as F
from tests.benchmarks.speed.inputs import features
from tests.benchmarks.speed.timing import close, compare


def _labelled(rows, device):
    labels = (torch.rand(rows, device=device) < 0.4).long()
    return (torch.randn(rows, device=device) + labels).sigmoid(), labels


def _streamed(make, data, batches, call="update"):
    metric = make().to(data[0].device)
    for batch in zip(*(column.chunk(batches) for column in data), strict=True):
        getattr(metric, call)(*batch)
    return metric.compute()


def _aurc(scores, loss):
    order = np.argsort(scores.cpu().numpy())
    return (loss.cpu().numpy()[order].cumsum() / np.arange(1, len(order) + 1)).mean()


def ranking(device):
    """Ranking"""
    for rows, target in [(32, None), (20_000, 2), (777_777, None), (10_000_000, 4)]:
        scores, labels = data = _labelled(rows, device)
        peers = {
            "torchmetrics": partial(binary_auroc, *data, validate_args=False),
            "torcheval": partial(torcheval_auroc, *data),
            "scikit-learn": partial(roc_auc_score, labels.cpu(), scores.cpu()),
            "pytorch-ood": partial(peer.functional.auroc, scores, -labels),
        }
        compare(f"`auroc`, {rows:,} rows", partial(F.auroc, *data), peers, close, target)

    def three():
        return MetricCollection([ood.OODAUROC(), ood.FPRAtTPR(), ood.OODAveragePrecision()])

    alone = partial(_streamed, ood.OODAUROC, data, 100)
    theirs = partial(_streamed, BinaryAUROC, data, 100)
    compare("`OODAUROC`, 10 million rows in 100 updates", alone, {"torchmetrics": theirs}, close)
    together = partial(_streamed, three, data, 100)
    compare("The same with FPR95 and average precision", together, {"our AUROC alone": alone})

    def forward(make, batches):
        return _streamed(make, [column[: 32 * batches] for column in data], batches, "forward")

    few, many = (partial(forward, ood.OODAUROC, batches) for batches in (1000, 10_000))
    theirs = partial(forward, BinaryAUROC, 1000)
    compare("`Metric.forward`, 1,000 batches of 32", few, {"torchmetrics": theirs}, close)
    tenths = {"1,000 batches, ten times": lambda: [few() for _ in range(10)]}
    compare("`Metric.forward`, 10,000 batches of 32", many, tenths)

    data = _labelled(10**6, device)
    compare(
        "`aurc`, a million rows", partial(F.aurc, *data), {"NumPy": partial(_aurc, *data)}, close
    )

    labels = torch.rand(10**8, device=device) < 0.1
    data = torch.randn(10**8, device=device).add_(labels), labels
    bounded = partial(_streamed, partial(ood.OODAUROC, bounded=True), data, 100)
    exact = {"our exact `auroc`": partial(F.auroc, *data)}
    compare("Bounded `OODAUROC`, 100 million rows", bounded, exact, close)


def scores(device):
    """Classic scores"""
    for shape in [(1000, 20_000, 64), (3000, 7000, 20), (32, 20_000, 64), (1, 20_000, 64)]:
        _density(*shape, device)

    z = features(10_000, 512, 1, device)[0]
    mean, cov = z.mean(0), z.T.cov() + 0.01 * torch.eye(512, device=device)

    def distances(x):
        inverse = np.linalg.inv(cov.double().cpu())
        return cdist(x.cpu(), mean[None].cpu(), "mahalanobis", VI=inverse)[:, 0]

    ours = partial(F.mahalanobis_distance, z, mean, cov)
    compare("`mahalanobis_distance`, 10,000 x 512", ours, {"SciPy": partial(distances, z)}, close)
    ours = partial(ood.MahalanobisDistance().to(device), z[:32], mean, cov)
    theirs = {"SciPy": lambda: distances(z[:32]).mean()}
    compare("`MahalanobisDistance`, a batch of 32", ours, theirs, close)

    def typicality():
        normal = stats.norm(mean.cpu(), cov.diag().sqrt().cpu())
        return abs(-normal.logpdf(z.cpu()).sum(1).mean() - normal.entropy().sum())

    ours = partial(F.typicality_score, (mean, cov.diag()), z)
    compare("`typicality_score`, 10,000 x 512", ours, {"SciPy": typicality}, close)

    samples = torch.randn(100, 10_000, device=device)

    def entropies():
        columns = samples.T.double().cpu().numpy()
        return stats.entropy([np.histogram(column)[0] for column in columns], axis=1)

    ours = partial(F.entropy_score, samples, differential=False)
    compare("`entropy_score`, 100 x 10,000", ours, {"NumPy": entropies}, close)


def _density(rows, points, width, device):
    def theirs():
        return KernelDensity(bandwidth=1.0).fit(reference.cpu()).score_samples(x.cpu())

    reference, x = (torch.randn(count, width, device=device) for count in (points, rows))
    exact = torch.cdist(x.double(), reference.double()).square().div(-2).logsumexp(1)
    exact -= np.log(points) + width * np.log(2 * np.pi) / 2
    compare(
        f"KDE, {rows:,} x {points:,} x {width}",
        partial(F.kernel_density_score, x, reference, 1.0, log=True),
        {"scikit-learn": theirs},
        lambda found, _: close(found, exact) + " of float64",
        target=50,
    )


def credibility(device):
    """CREDS"""
    train, test = (features(rows, 2048, 1000, device)[:2] for rows in (20_000, 10_000))
    profile = ood.CredibilityProfile.fit(*train)
    result = profile.evaluate(*test)

    def closed_forms():
        result = profile.evaluate(*test)
        return result.score, result.auc_mean(), result.auc_std(), profile.vus()

    def pictures():
        baseline = profile.evaluate(*test).baseline
        return baseline, profile.plot_heatmap(), result.plot_curves(), result.plot_features()

    compare(
        "A profile of 20,000 x 2,048, 1,000 classes", partial(ood.CredibilityProfile.fit, *train)
    )
    compare("Its score on 10,000 rows, both areas and VUS", closed_forms)
    compare("Both maxima", lambda: (result.max_mean(), result.max_std()))
    compare("Its baseline and three plots", pictures)
