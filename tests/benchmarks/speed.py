"""Every feature through every interface, beside the fastest peer, in one run.

    python -m tests.benchmarks.speed [SECTION ...] [--device cuda]

Needs the `benchmark` extra. Results that disagree with the peer's stop the run.
"""

import argparse
import logging
import tempfile
import warnings
from functools import partial

import faiss
import lightning as L
import numpy as np
import torch
import torchvision
from pytorch_ood import detector as peer
from pytorch_ood import metrics as peer_metrics
from scipy import stats
from scipy.spatial.distance import cdist
from sklearn import metrics as sk_metrics
from sklearn.neighbors import KernelDensity
from torch.nn.functional import normalize
from torch.utils.data import DataLoader, TensorDataset
from torcheval.metrics.functional import binary_auroc as torcheval_auroc
from torchmetrics import MetricCollection
from torchmetrics.classification import BinaryAUROC
from torchmetrics.functional.classification import binary_auroc

import lightning_ood as ood
from lightning_ood import DetectorSuite, OODCallback
from lightning_ood import functional as F
from lightning_ood.detectors import KNN
from lightning_ood.functional.numerics import inner
from tests.benchmarks.peers import pairs
from tests.benchmarks.timing import HEADER, close, compare, ranked_alike

DEVICE = "cpu"


def features(rows, width, classes):
    """Like a ReLU network's: class clusters with a falling spectrum, and a head that reads them."""
    generator = torch.Generator().manual_seed(0)
    centres = torch.randn(classes, width, generator=generator)
    mixing = torch.randn(32, width, generator=generator) / 8
    y = torch.arange(rows) % classes
    z = (
        torch.randn(rows, width)
        .mul_(0.6)
        .add_(centres[y])
        .addmm_(torch.randn(rows, 32), mixing)
        .relu_()
    )
    head = 12 * centres / width, 0.1 * torch.randn(classes, generator=generator)
    return z.to(DEVICE), y.to(DEVICE), tuple(part.to(DEVICE) for part in head)


def queries(rows, width, classes):
    z = features(rows, width, classes)[0]
    return torch.lerp(z, torch.rand_like(z), torch.rand_like(z[:, :1]))


def products():
    a, b = torch.randn(4096, 2048, device=DEVICE), torch.randn(2048, 2048, device=DEVICE)
    compare("A 34 GFLOP float32 product", partial(inner, a, b), {"`torch.mm`": lambda: a @ b.T})


def mahalanobis_scoring():
    shapes = [
        (10_000, 512, 10),
        (10_000, 512, 100),
        (512, 2048, 1000),
        (3000, 768, 37),
        (32, 512, 100),
        (1, 512, 100),
    ]
    for rows, width, classes in shapes:
        z, y, _ = features(20_000, width, classes)
        x, suite = queries(rows, width, classes), DetectorSuite(["mahalanobis"]).fit(z, y)
        compare(
            f"Mahalanobis score, {rows:,} x {width:,}, {classes:,} classes",
            lambda suite=suite, x=x: suite.score(x)["mahalanobis"],
            {"pytorch-ood": partial(peer.Mahalanobis(None).fit_features(z, y).predict_features, x)},
            ranked_alike,
        )


def mahalanobis_fit():
    def fit(z, y, size):
        suite = DetectorSuite(["mahalanobis"])
        for batch in zip(z.split(size), y.split(size), strict=True):
            suite.update(*batch)
        return suite.fit()

    for rows, width, classes in [(50_000, 512, 10), (50_000, 2048, 100), (20_000, 768, 37)]:
        z, y, _ = features(rows, width, classes)
        z, x = z + 1000, queries(200, width, classes) + 1000
        precise = fit(z.double(), y, rows).score(x)["mahalanobis"]
        for size, how in ((rows, "whole"), (64, "in batches of 64")):
            compare(
                f"Mahalanobis fit, {rows:,} x {width:,}, {how}",
                partial(fit, z, y, size),
                {"pytorch-ood": partial(peer.Mahalanobis(None).fit_features, z, y)},
                lambda suite, _, x=x, precise=precise: (
                    close(suite.score(x)["mahalanobis"], precise, 1e-3) + " of float64"
                ),
                least=4,
            )


def ranking():
    def streamed(metric, scores, labels, batches, call="update"):
        metric = metric().to(DEVICE)
        for batch in zip(scores.chunk(batches), labels.chunk(batches), strict=True):
            getattr(metric, call)(*batch)
        return metric.compute()

    def peer_auroc(scores, labels):
        return peer_metrics.functional.auroc(scores, -labels)

    three = partial(
        MetricCollection, {"a": ood.OODAUROC(), "b": ood.FPRAtTPR(), "c": ood.OODAveragePrecision()}
    )
    for rows in (32, 20_000, 777_777, 10_000_000):
        labels = (torch.rand(rows, device=DEVICE) < 0.4).long()
        scores = (torch.randn(rows, device=DEVICE) + labels).sigmoid()
        peers = {
            "torchmetrics": partial(binary_auroc, scores, labels, validate_args=False),
            "torcheval": partial(torcheval_auroc, scores, labels),
            "scikit-learn": partial(sk_metrics.roc_auc_score, labels.cpu(), scores.cpu()),
            "pytorch-ood": partial(peer_auroc, scores, labels),
        }
        compare(
            f"`auroc`, {rows:,} rows", partial(F.auroc, scores, labels), peers, close, seconds=1
        )
    alone = partial(streamed, ood.OODAUROC, scores, labels, 100)
    compare(
        "`OODAUROC`, 10 million rows in 100 updates",
        alone,
        {"torchmetrics": partial(streamed, BinaryAUROC, scores, labels, 100)},
        close,
    )
    compare(
        "The same with FPR95 and average precision",
        partial(streamed, lambda: three().clone(), scores, labels, 100),
        {"our AUROC alone": alone},
    )
    many, few = (
        partial(streamed, ood.OODAUROC, scores[: 32 * n], labels[: 32 * n], n, "forward")
        for n in (10_000, 1000)
    )
    compare("`Metric.forward`, 10,000 batches of 32", many, {"1,000 batches": few})
    compare(
        "`Metric.forward`, 1,000 batches of 32",
        few,
        {
            "torchmetrics": partial(
                streamed, BinaryAUROC, scores[:32_000], labels[:32_000], 1000, "forward"
            )
        },
        close,
    )
    labels = torch.rand(10**8, device=DEVICE) < 0.1
    scores = torch.randn(10**8, device=DEVICE).add_(labels)
    bounded = partial(streamed, partial(ood.OODAUROC, bounded=True), scores, labels, 100)
    compare(
        "Bounded `OODAUROC`, 100 million rows",
        bounded,
        {"our exact `auroc`": partial(F.auroc, scores, labels)},
        close,
    )


def scores():
    for rows, reference_rows, width in [
        (1000, 20_000, 64),
        (3000, 7000, 20),
        (32, 20_000, 64),
        (1, 20_000, 64),
    ]:
        reference, x = (torch.randn(n, width, device=DEVICE) for n in (reference_rows, rows))

        def scikit(reference=reference, x=x):
            return KernelDensity(bandwidth=1.0).fit(reference.cpu()).score_samples(x.cpu())

        exact = torch.cdist(x.double(), reference.double()).square().div(-2).logsumexp(1)
        exact -= np.log(reference_rows) + width * np.log(2 * np.pi) / 2
        ours = partial(F.kernel_density_score, x, reference, 1.0, log=True)
        compare(
            f"KDE, {rows:,} x {reference_rows:,} x {width}",
            ours,
            {"scikit-learn": scikit},
            lambda found, _, exact=exact: close(found, exact) + " of float64",
        )
    z = features(10_000, 512, 1)[0]
    mean, cov = z.mean(0), z.T.cov() + 0.01 * torch.eye(512, device=DEVICE)

    def scipy_distance(x):
        return cdist(
            x.cpu(), mean[None].cpu(), "mahalanobis", VI=np.linalg.inv(cov.double().cpu())
        )[:, 0]

    agree = partial(close, tolerance=1e-3)
    compare(
        "`mahalanobis_distance`, 10,000 x 512",
        partial(F.mahalanobis_distance, z, mean, cov),
        {"SciPy": partial(scipy_distance, z)},
        agree,
    )
    metric = ood.MahalanobisDistance().to(DEVICE)
    compare(
        "`MahalanobisDistance`, a batch of 32",
        partial(metric, z[:32], mean, cov),
        {"SciPy": lambda: scipy_distance(z[:32]).mean()},
        agree,
    )
    samples = torch.randn(100, 10_000, device=DEVICE)

    def numpy_entropy():
        return stats.entropy(
            [np.histogram(row)[0] for row in samples.T.double().cpu().numpy()], axis=1
        )

    compare(
        "`entropy_score`, 100 x 10,000",
        partial(F.entropy_score, samples, differential=False),
        {"NumPy": numpy_entropy},
        close,
    )


def neighbours():
    z, x = features(50_000, 512, 100)[0], queries(4096, 512, 100)
    index = faiss.IndexFlatL2(512)
    index.add(normalize(z).cpu().numpy())
    for rows, k in [(4096, 1), (4096, 50), (32, 1), (1, 1)]:
        suite = DetectorSuite([KNN(k)]).fit(z)
        compare(
            f"Exact kNN, {rows:,} x 50,000 x 512, k = {k}",
            lambda suite=suite, rows=rows: suite.score(x[:rows])["knn"],
            {
                "faiss": lambda rows=rows, k=k: (
                    index.search(normalize(x[:rows]).cpu().numpy(), k)[0][:, -1] ** 0.5
                )
            },
            close,
        )


def detectors(rows=20_000, width=512, classes=100):
    (z, y, head), x = features(rows, width, classes), queries(5000, width, classes)
    compare(
        "Logits for 5,000 x 512, 100 classes",
        partial(inner, x, *head),
        {"`torch.addmm`": partial(torch.addmm, head[1], x, head[0].T)},
    )
    for name, (detector, fit) in pairs(*head).items():
        compare(
            f"`{name}`",
            lambda detector=detector, name=name: (
                DetectorSuite([detector]).fit(z, y, head=head).score(x)[name]
            ),
            {"pytorch-ood": lambda fit=fit: fit(z, y)(x)},
            ranked_alike if name != "gmm" else None,
            seconds=1,
        )


def credibility():
    (z, y, _), (x, labels, _) = features(20_000, 2048, 1000), features(10_000, 2048, 1000)
    profile = ood.CredibilityProfile.fit(z, y)

    def closed_forms():
        result = profile.evaluate(x, labels)
        return result.score, result.auc_mean(), result.auc_std(), profile.vus()

    result = profile.evaluate(x, labels)
    compare(
        "CREDS profile, 20,000 x 2,048, 1,000 classes",
        partial(ood.CredibilityProfile.fit, z, y),
        {},
    )
    compare("Its score on 10,000 rows, both areas and VUS", closed_forms, {})
    compare("Both maxima", lambda: (result.max_mean(), result.max_std()), {})
    compare(
        "Its baseline and three plots",
        lambda: (
            profile.evaluate(x, labels).baseline,
            profile.plot_heatmap(),
            result.plot_curves(),
            result.plot_features(),
        ),
        {},
    )


def streaming():
    z, y, head = features(8000, 2048, 1000)

    def fit(rows):
        suite = DetectorSuite()
        for done in range(0, rows, 250):
            batch = slice(done % len(z), done % len(z) + 250)
            suite.update(z[batch] + done * 1e-6, y[batch])
        return len(suite.fit(head=head).detectors)

    for rows in (128_000, 1_280_000):
        compare(
            f"Default suite, streamed fit of {rows:,} x 2,048, 1,000 classes",
            partial(fit, rows),
            {},
            least=1,
        )


class ResNet(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torchvision.models.resnet18(num_classes=10)

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])

    def test_step(self, batch):
        self(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-4)


def images(rows, side, scale=1.0):
    return DataLoader(
        TensorDataset(scale * torch.randn(rows, 3, side, side), torch.arange(rows) % 10), 32
    )


def trainer(*callbacks, **options):
    quiet = ("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing")
    return L.Trainer(
        callbacks=list(callbacks),
        accelerator=DEVICE,
        devices=1,
        default_root_dir=FOLDER.name,
        **dict.fromkeys(quiet, False),
        **options,
    )


FOLDER = tempfile.TemporaryDirectory()


def whole_job():
    model = ResNet().eval()
    train, inside, outside = images(4000, 64), images(1000, 64), images(1000, 64, 1.02)
    encoder = torch.nn.Sequential(*list(model.net.children())[:-1], torch.nn.Flatten())

    def ours():
        callback = OODCallback(
            ["mahalanobis", KNN(50), "vim", "energy"],
            reference_data=train,
            ood_data={"ood": outside},
        )
        return trainer(callback).test(model, inside, verbose=False)[0]["ood_test/ood/knn/auroc"]

    def theirs(cached):
        model.to(DEVICE)
        head = model.net.fc
        fitted = [
            peer.Mahalanobis(encoder),
            peer.ViM(encoder, 256, head.weight, head.bias),
            peer.KNN(encoder),
        ]
        data = [[(x.to(DEVICE), y) for x, y in loader] for loader in (train, inside, outside)]
        if cached:
            data = [
                [(torch.cat([encoder(x) for x, _ in part]), torch.cat([y for _, y in part]))]
                for part in data
            ]
            calls = [lambda z: peer.EnergyBased.score(head(z))]
            calls += [each.to(DEVICE).fit_features(*data[0][0]).predict_features for each in fitted]
        else:
            calls = [peer.EnergyBased(model), *(each.to(DEVICE).fit(train) for each in fitted)]
        for call in calls:
            metrics = peer_metrics.OODMetrics()
            for part, label in ((data[1], 0), (data[2], -1)):
                for x, y in part:
                    metrics.update(call(x), torch.full_like(y, label))
            result = metrics.compute()
        return result["AUROC"]

    for cached, name in ((False, "pytorch-ood"), (True, "pytorch-ood, features cached by hand")):
        compare(
            "Whole job, ResNet-18 at 64 px, 4 detectors, 6,000 images",
            ours,
            {name: partial(theirs, cached)},
            partial(close, tolerance=1e-3),
        )


def in_a_trainer():
    model, data = ResNet().eval(), images(2048, 224)
    z, y, _ = features(50_000, 512, 10)
    suite = DetectorSuite().fit(z, y, head=model.net.fc).calibrate(queries(5000, 512, 10))
    callback = OODCallback(suite=suite)

    def test(*callbacks):
        trainer(*callbacks).test(model, data, verbose=False)

    @torch.no_grad()
    def bare():
        for x, _ in data:
            model.to(DEVICE)(x.to(DEVICE))

    def reference_pass():
        trainer(OODCallback(reference_data=data)).test(model, images(2, 224), verbose=False)

    compare(
        "`trainer.test`, ResNet-18 at 224 px, 2,048 images, full bank",
        partial(test, callback),
        {"no callback": test},
        seconds=50,
    )
    compare(
        "Reference pass over them, with the fit and saving",
        reference_pass,
        {"a bare forward pass": bare},
        seconds=50,
    )
    guarded = ood.GuardedModel(model.to(DEVICE), suite)
    for rows in (32, 1):
        x = torch.randn(rows, 3, 224, 224, device=DEVICE)
        compare(
            f"`GuardedModel`, {rows} of them",
            partial(guarded, x),
            {"the model alone": partial(model, x)},
        )


def training_step():
    class Tiny(ResNet):
        def __init__(self):
            L.LightningModule.__init__(self)
            self.net = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(12, 10))

    data = DataLoader(list(images(32, 2)) * 3000, batch_size=None)

    @torch.enable_grad()
    def train(*callbacks):
        trainer(*callbacks, max_epochs=1).fit(Tiny(), data)

    callback = OODCallback(["energy"], reference_data=images(32, 2))
    compare(
        "3,000 training steps of one linear layer",
        partial(train, callback),
        {"no callback": train},
        least=5,
        seconds=8,
    )


SECTIONS = {
    section.__name__: section
    for section in (
        products,
        mahalanobis_scoring,
        mahalanobis_fit,
        ranking,
        scores,
        neighbours,
        detectors,
        credibility,
        streaming,
        whole_job,
        in_a_trainer,
        training_step,
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)}; by default all")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    args = parser.parse_args()
    DEVICE = args.device
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print(HEADER)
    with torch.no_grad():
        for name in args.sections or SECTIONS:
            torch.manual_seed(0)
            SECTIONS[name]()
