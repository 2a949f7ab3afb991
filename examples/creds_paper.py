"""Reproduce the tables and figures of the CREDS paper (Bansal et al., "PLSP").

It uses each of mnist, svhn, cifar10, cinic10 and stl10 that it finds in `--data`: as `<name>.npz`
with `train_images`, `train_labels`, `test_images` and `test_labels`, or as torchvision stores it
(CINIC-10 in the folder `cinic10`). Without `--data` it downloads all but CINIC-10.
"""

import argparse
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from creds_tables import CURVES, SCORES, VUS
from matplotlib.figure import Figure
from sklearn.ensemble import RandomForestClassifier
from torch.nn.functional import adaptive_avg_pool2d

from lightning_ood import CredibilityProfile

SIDES = {"mnist": 7, "svhn": 7, "cifar10": 8, "cinic10": 8, "stl10": 8}
NOISE = (0, 10, 20, 30, 40, 50)


def pooled(images, side):
    """Grey values in [0, 1], averaged down to side x side. Colours come last in `images`."""
    images = torch.as_tensor(np.asarray(images))
    parts = (part / 255 for part in images.split(2000))
    grey = (
        part @ torch.tensor([0.299, 0.587, 0.114]) if part.ndim == 4 else part for part in parts
    )
    return torch.cat([adaptive_avg_pool2d(part, side).flatten(1) for part in grey]).numpy()


def from_torchvision(name, split, folder, download):
    from torchvision import datasets

    if name == "cinic10":
        rows = datasets.ImageFolder(folder / name / split)
    elif name in ("mnist", "cifar10"):
        rows = getattr(datasets, name.upper())(folder, train=split == "train", download=download)
    else:
        rows = getattr(datasets, name.upper())(folder, split=split, download=download)
    images, labels = zip(*((np.asarray(image), label) for image, label in rows), strict=True)
    # STL-10's classes in CIFAR-10's order, with its monkey in the frog's place.
    order = [0, 2, 1, 3, 4, 5, 7, 6, 8, 9] if name == "stl10" else range(10)
    return images, np.array(order)[list(labels)]


def load(name, split, folder, download):
    """(features, labels), or None where the data set is not at hand."""
    if (path := folder / f"{name}.npz").exists():
        arrays = np.load(path)
        return pooled(arrays[f"{split}_images"], SIDES[name]), arrays[f"{split}_labels"]
    if (path := folder / f"{name}_grey8.npz").exists():
        arrays = np.load(path)
        return arrays[f"{split}_features"].astype(np.float32) / 255, arrays[f"{split}_labels"]
    if not download and not find_spec("torchvision"):
        return None
    try:
        images, labels = from_torchvision(name, split, folder, download)
    except (FileNotFoundError, RuntimeError):
        return None
    return pooled(images, SIDES[name]), labels


def study(name, data, trees):
    """One training set's profile, its results by test set, and the forest's accuracy by noise."""
    (x, y), (test_x, test_y) = data[name]
    forest = RandomForestClassifier(trees, n_jobs=-1, random_state=0).fit(x, y)
    profile = CredibilityProfile.fit(x, y, forest.feature_importances_, kl="reverse")
    rng = np.random.default_rng(0)
    noisy = {level: test_x + rng.uniform(0, level / 100, test_x.shape) for level in NOISE}
    results = {level: profile.evaluate(rows, test_y) for level, rows in noisy.items()}
    for other in data:
        if other != name and SIDES[other] == SIDES[name]:
            results[other] = profile.evaluate(*data[other][1])
    return profile, results, [forest.score(rows, test_y) for rows in noisy.values()]


def print_tables(studies):
    columns = ("CREDS", "max over mean", "max over std", "AUC over mean", "AUC over std")
    print("Tables 1 to 4, as ours (the paper's)")
    print(f"{'train':9}{'test':11}" + "".join(f"{column:>16}" for column in columns))
    for name, (_, results, _) in studies.items():
        for test, paper in SCORES[name].items():
            if result := results.get(test):
                ours = (
                    result.score,
                    result.max_mean(),
                    result.max_std(),
                    result.auc_mean(),
                    result.auc_std(),
                )
                cells = zip(ours, (paper, *CURVES[name][test]), strict=True)
                label = test if isinstance(test, str) else f"{test}% noise"
                print(
                    f"{name:9}{label:11}" + "".join(f"{a.overall:8.3f} ({b:.3f})" for a, b in cells)
                )
    print("\nTable 5")
    for name, (profile, _, _) in studies.items():
        print(f"{name:9}VUS {profile.vus().overall:.2f} ({VUS[name]:.2f})")


def draw_figures(studies, folder):
    folder.mkdir(parents=True, exist_ok=True)
    figure = Figure((3.6 * len(studies) + 0.6, 3.2), layout="constrained")
    panels = figure.subplots(1, len(studies), sharey=True, squeeze=False)[0]
    for axes, (name, (profile, results, accuracies)) in zip(panels, studies.items(), strict=True):
        axes.plot(NOISE, [results[level].score.overall for level in NOISE], "o-", label="CREDS")
        axes.plot(NOISE, accuracies, "s--", label="accuracy")
        axes.set(title=name, xlabel="noise (%)", ylim=(0, 1.02))
        results[0].plot_curves().savefig(folder / f"2_curves_{name}.png")
        profile.plot_heatmap().savefig(folder / f"3_heatmaps_{name}.png")
    panels[0].legend(frameon=False)
    figure.savefig(folder / "1_noise.png")
    print(f"\nThe figures are in {folder}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("lightning_logs/creds"))
    parser.add_argument("--trees", type=int, default=100)
    args = parser.parse_args()

    folder, download = args.data or Path("data"), args.data is None
    found = {
        name: [load(name, split, folder, download) for split in ("train", "test")] for name in SIDES
    }
    data = {name: splits for name, splits in found.items() if all(splits)}
    if not data:
        parser.error(f"none of {list(SIDES)} is in {folder}")
    print(f"Found {list(data)}; not at hand: {[name for name in SIDES if name not in data]}\n")
    studies = {name: study(name, data, args.trees) for name in data}
    print_tables(studies)
    draw_figures(studies, args.out)
