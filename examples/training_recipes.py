"""Train one residual network with and without each recipe, and compare how well OOD is detected.

The network learns five kinds of clothes. It is tested on three other kinds (near), on digits (far)
and on its own test images with noise, blur or less contrast (shift). The outliers that it may train
on are the last two kinds of clothes and CIFAR-100, which share no class with any of those.
"""

import argparse
import logging
import warnings
from pathlib import Path

import image_data
import lightning as L
import numpy as np
import torch
from classifier import Classifier
from torch import nn
from torch.nn.functional import avg_pool2d, cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from lightning_ood import GuardedModel
from lightning_ood.training import (
    SpectralNormWrapper,
    energy_margin_loss,
    logit_norm_loss,
    outlier_exposure_loss,
)

KNOWN = [0, 1, 2, 3, 7]  # T-shirt, trousers, pullover, dress, sneaker
NEAR = [4, 8, 9]  # Coat, bag, ankle boot
OUTLIERS = [5, 6]  # Sandal, shirt
RECIPES = ["plain", "logit_norm", "outlier_exposure", "energy_margin", "spectral_cap"]
KINDS = ["near", "far", "shift"]
BASELINES = ["msp", "energy", "gmm"]
BATCH = 64


class Block(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        self.skip = nn.Conv2d(before, after, 1, after // before)
        self.branch = nn.Sequential(
            *(nn.Conv2d(before, after, 3, after // before, 1), nn.BatchNorm2d(after), nn.ReLU()),
            *(nn.Conv2d(after, after, 3, 1, 1), nn.BatchNorm2d(after)),
        )

    def forward(self, x):
        return (self.skip(x) + self.branch(x)).relu()


class Trained(Classifier):
    def __init__(self, recipe, outliers):
        body = nn.Sequential(
            *(nn.Conv2d(1, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU()),
            *(Block(16, 16), Block(16, 32), Block(32, 64), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        )
        if recipe == "spectral_cap":
            body = SpectralNormWrapper(body)
        super().__init__(nn.Sequential(body, nn.Linear(64, len(KNOWN))), learning_rate=1e-2)
        self.recipe, self.outliers = recipe, outliers

    def training_step(self, batch):
        x, y = batch
        if self.recipe in ("plain", "spectral_cap"):
            return cross_entropy(self(x), y)
        if self.recipe == "logit_norm":
            return logit_norm_loss(self(x), y)
        outliers = self.outliers[torch.randint(len(self.outliers), [len(x)])].to(x)
        # One pass, or batch normalisation could tell the two apart by their statistics.
        logits, outlier_logits = self(torch.cat([x, outliers])).split(len(x))
        if self.recipe == "outlier_exposure":
            return cross_entropy(logits, y) + 0.5 * outlier_exposure_loss(outlier_logits)
        return cross_entropy(logits, y) + 0.1 * energy_margin_loss(logits, outlier_logits)

    def configure_optimizers(self):
        optimizer, steps = super().configure_optimizers(), self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.learning_rate, steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def of_classes(dataset, classes, rows):
    """At most `rows` images, with labels that count from 0."""
    images, labels = dataset.tensors
    places, labels = (labels[:, None] == torch.tensor(classes)).nonzero()[:rows].T
    return images[places], labels


def load(folder, rows, photos_only):
    """The training, validation and test data, the training outliers, and the OOD test sets."""
    seen, unseen = (image_data.fashion_mnist(folder, split) for split in ("train", "test"))
    x, y = of_classes(seen, KNOWN, rows)
    train, val = (TensorDataset(x[part], y[part]) for part in np.s_[len(x) // 8 :, : len(x) // 8])
    test, labels = of_classes(unseen, KNOWN, rows)
    outliers = image_data.grey_cifar100(folder)[:rows]
    if not photos_only:
        outliers = torch.cat([of_classes(seen, OUTLIERS, rows)[0], outliers])
    noise = torch.randn(test.shape, generator=torch.Generator().manual_seed(0))
    ood_data = {
        "near": of_classes(unseen, NEAR, rows)[0],
        "far": image_data.mnist(folder, "test").tensors[0][: len(test)],
        "shift_noise": (test + 0.05 * noise).clamp(0, 1),
        "shift_blur": (test + avg_pool2d(test, 3, 1, 1)) / 2,
        "shift_contrast": 0.6 * test,
    }
    return train, val, TensorDataset(test, labels), outliers, ood_data


def measure(model, train, val, test, ood_data):
    """The accuracy, and each score's AUROC on each kind of OOD, in percent."""
    images, labels = test.tensors
    with torch.no_grad():
        accuracy = (model.eval()(images).argmax(1) == labels).float().mean().item()
    aurocs = {}
    # `combined` with no detectors named is the default, here as in `OODCallback`.
    for detectors, scores in ((None, ["combined"]), (BASELINES, BASELINES)):
        metrics = GuardedModel.fit(model, train, val, detectors).evaluate(test, ood_data).metrics
        for score in scores:
            found = {name: 100 * metrics[f"{name}/{score}/auroc"] for name in ood_data}
            aurocs[score] = [np.mean([found[n] for n in found if kind in n]) for kind in KINDS]
    return {score: [100 * accuracy, *values] for score, values in aurocs.items()}


def run(recipe, seed, epochs, train, val, test, outliers, ood_data):
    L.seed_everything(seed, verbose=False)
    model = Trained(recipe, outliers)
    trainer = L.Trainer(max_epochs=epochs, devices=1, barebones=True)
    trainer.fit(model, DataLoader(train, BATCH, shuffle=True))
    return measure(model, train, val, test, ood_data)


def print_table(results):
    """Means and standard deviations over the seeds."""
    print("| Score | Recipe | Accuracy | Near | Far | Shift |\n|---|---|---|---|---|---|")
    for score in ("combined", *BASELINES):
        for recipe, runs in results.items():
            columns = np.transpose([each[score] for each in runs])
            cells = [
                f"{each.mean():.1f}" + (f" ± {each.std(ddof=1):.1f}" if len(runs) > 1 else "")
                for each in columns
            ]
            print("|", " | ".join([score, recipe, *cells]), "|")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder of .npz files; otherwise it downloads")
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=RECIPES)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--rows", type=int, help="take at most this many of each source")
    parser.add_argument("--photos-only", action="store_true", help="no clothes among the outliers")
    args = parser.parse_args()
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="lightning")

    data, results = load(args.data, args.rows, args.photos_only), {}
    for recipe in args.recipes:
        print(f"Training {recipe}", flush=True)
        results[recipe] = [run(recipe, seed, args.epochs, *data) for seed in range(args.seeds)]
    print_table(results)
