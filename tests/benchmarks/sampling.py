"""What a sample of the reference saves in forward passes, and what it costs in AUROC.

    python -m tests.benchmarks.sampling work
    python -m tests.benchmarks.sampling memory
    python -m tests.benchmarks.sampling quality FOLDER [SCENARIO ...]

`quality/__init__.py` says what the folder holds, and credits the data.
"""

import argparse
import logging
import resource
import tempfile
import warnings
from itertools import product
from pathlib import Path

import lightning as L
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from lightning_ood import GuardedModel, OODCallback
from lightning_ood.engine.sample import sample_size
from tests.benchmarks.quality.features import load_scenario

IMAGENET = 1_281_167, 50_000, 1000


class Clusters(Dataset):
    """Stored class by class, as ImageNet is, and made a batch at a time."""

    def __init__(self, rows, classes):
        self.rows, self.loaded = rows, 0
        self.centres = torch.randn(classes, 16, generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return self.rows

    def __getitems__(self, indices):
        self.loaded += len(indices)
        labels = torch.tensor(indices) * len(self.centres) // self.rows
        return self.centres[labels] + 0.3 * torch.randn(len(labels), 16), labels

    def loader(self, **options):
        return DataLoader(self, 256, collate_fn=tuple, **options)


class StandIn(L.LightningModule):
    """Counts the rows of the forward passes that come after training."""

    def __init__(self, width, classes):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(16, width), nn.ReLU())
        self.head = nn.Linear(width, classes)
        self.rows = 0

    def forward(self, x):
        self.rows += len(x)
        return self.head(self.body(x))

    def training_step(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch):
        pass

    def on_train_end(self):
        self.rows = self.trainer.train_dataloader.dataset.loaded = 0

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def closing(model, train, val, cap=None, **options):
    """The rows that the closing work runs, and the training rows that it loads."""
    with tempfile.TemporaryDirectory() as folder:
        L.Trainer(
            callbacks=[OODCallback(max_reference_rows=cap)],
            default_root_dir=folder,
            accelerator="cpu",
            max_epochs=1,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            **options,
        ).fit(model, train, val)
    return model.rows, train.dataset.loaded


def work(_):
    """The classes set the sample's size, as they would up to 3,125 features."""
    rows, held_out, classes = IMAGENET
    cases = {
        'Ten steps, `max_reference_rows="all"`': ("all", 10),
        "Ten steps": (None, 10),
        "A whole epoch": (None, -1),
    }
    print("| Job | Rows run | Share | Training rows loaded |\n|---|---|---|---|")
    whole = None
    for name, (cap, steps) in cases.items():
        train, val = (
            Clusters(rows, classes).loader(shuffle=True),
            Clusters(held_out, classes).loader(),
        )
        run, loaded = closing(StandIn(32, classes), train, val, cap, max_steps=steps)
        whole = whole or run
        print(f"| {name} | {run:,} | {run / whole:.1%} | {loaded:,} |", flush=True)


def memory(_):
    """The loaders are in order, as torch's own shuffling takes 40 bytes a row."""
    print("| Rows | Job | The process's peak so far, MB |\n|---|---|---|")
    for rows, job in product((100_000, 15_000_000), ("limit_train_batches", "max_steps")):
        closing(
            StandIn(32, 10), Clusters(rows, 10).loader(), Clusters(1000, 10).loader(), **{job: 10}
        )
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
        print(f"| {rows:,} | `{job}=10` | {peak:.0f} |", flush=True)


def images(folder, known, width):
    """A perceptron on some MNIST digits, each at nine offsets. Other digits and clothes are OOD."""
    mnist, fashion = np.load(folder / "mnist.npz"), np.load(folder / "fashion_mnist_train.npz")
    x, test, clothes = (
        torch.from_numpy(each).reshape(-1, 1, 28, 28) / 255
        for each in (mnist["train_images"], mnist["test_images"], fashion["images"][:2000])
    )
    y, test_y = (torch.from_numpy(mnist[f"{part}_labels"]).long() for part in ("train", "test"))
    x, y = x[torch.isin(y, known)], torch.searchsorted(known, y[torch.isin(y, known)])

    def view(x, offset=(0, 0)):
        return nn.functional.avg_pool2d(x.roll(offset, (2, 3)), 2)

    offsets = list(product((-1, 0, 1), repeat=2))
    train = torch.cat([view(x, offset) for offset in offsets]), y.repeat(len(offsets))
    layers = [nn.Linear(196, 128), nn.ReLU(), nn.Linear(128, width), nn.ReLU()]
    network = fitted(nn.Sequential(nn.Flatten(), *layers, nn.Linear(width, len(known))), *train)
    inside = torch.isin(test_y, known)
    ood = {"near": view(test[~inside]), "far": view(clothes)}
    return network, train, view(test[inside][:1000]), view(test[inside][1000:]), ood


def fitted(network, x, y):
    optimizer = torch.optim.Adam(network.parameters(), 2e-3)
    for rows in torch.randperm(len(x)).split(256):
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(x[rows]), y[rows]).backward()
        optimizer.step()
    return network.eval()


def saved_features(path):
    """A trained network's last layer, on the features that enter it."""
    saved = load_scenario(path)
    head = nn.Linear(*saved["weight"].shape[::-1])
    head.load_state_dict({name: saved[name] for name in ("weight", "bias")})
    ood = {key.removeprefix("ood_"): each for key, each in saved.items() if key.startswith("ood_")}
    train = saved["train_features"], saved["train_labels"].long()
    return nn.Sequential(head).eval(), train, saved["val_features"], saved["test_features"], ood


def area(network, train, val, test, ood, cap):
    """The mean of the AUROC on near and on far OOD data, in percent."""
    loaders = (DataLoader(_Batched(*each), 512, collate_fn=tuple) for each in (train, [val]))
    guard = GuardedModel.fit(network, *loaders, max_reference_rows=cap)
    metrics = guard.evaluate(test, ood).metrics
    kinds = ([name for name in ood if name.startswith(kind)] for kind in ("near", "far"))
    return 100 * np.mean([np.mean([metrics[f"{n}/combined/auroc"] for n in k]) for k in kinds])


class _Batched(TensorDataset):
    def __getitems__(self, indices):
        return self[indices]


def quality(arguments):
    folder = arguments.folder
    scenarios = {
        path.stem: lambda path=path: saved_features(path)
        for path in sorted(folder.glob("features/*.npz"))
    } | {
        "digits_64": lambda: images(folder, torch.arange(6), 64),
        "digits_256": lambda: images(folder, torch.tensor([1, 2, 4, 5, 7, 8]), 256),
        "digits_1024": lambda: images(folder, torch.tensor([0, 3, 4, 6, 7, 9]), 1024),
    }
    sizes = [1024, 2048, 4096, 8192]
    columns = ["Rows", "Classes", "Width", "AUROC on all", "Default", "Least", *map(str, sizes)]
    print(f"| Change in AUROC | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    for name in arguments.scenarios or scenarios:
        torch.manual_seed(0)
        scenario = scenarios[name]()
        rows, (classes, width) = len(scenario[1][0]), scenario[0][-1].weight.shape
        whole = area(*scenario, "all")
        caps = [*(sample_size(width, classes, trained, []) for trained in (None, 1)), *sizes]
        cells = [f"{area(*scenario, cap) - whole:+.2f}" if cap < rows else "" for cap in caps]
        print(
            f"| {name} | {rows:,} | {classes} | {width} | {whole:.2f} | {' | '.join(cells)} |",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["work", "memory", "quality"])
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("scenarios", nargs="*")
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    {"work": work, "memory": memory, "quality": quality}[given.part](given)
