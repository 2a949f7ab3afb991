"""Build the further scenarios of the quality benchmark: features of real models on real data.

    apt-get install dataset-fashion-mnist wordnet-base
    python -m tests.benchmarks.quality.feature_scenarios --data DATA_FOLDER --out FOLDER

Each file has the layout that `features.py` reads. Near OOD is always classes held out of the same
data set. Needs timm and transformers, and about half an hour on two cores.
"""

import argparse
import gzip
from collections import Counter
from pathlib import Path

import numpy as np
import timm
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from torch import nn
from transformers import AutoModel, AutoTokenizer

FASHION = Path("/usr/share/datasets/fashion-mnist")
WORDNET = Path("/usr/share/wordnet")


def load_fashion():
    def read_idx(name, header):
        content = gzip.decompress((FASHION / f"train-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header)

    return read_idx("images-idx3", 16).reshape(-1, 28, 28), read_idx("labels-idx1", 8)


def load_images(data):
    """name -> (grey images [N, 1, 28, 28] in [0, 1], labels)."""
    mnist, cifar = np.load(data / "mnist.npz"), np.load(data / "cifar10_grey8.npz")
    sets = {
        "fashion": load_fashion(),
        "mnist": (mnist["train_images"], mnist["train_labels"]),
        "cifar": (cifar["train_features"].reshape(-1, 8, 8), cifar["train_labels"]),
    }
    return {
        name: (F.interpolate(torch.tensor(x)[:, None] / 255, 28, mode="bilinear"), y.astype(int))
        for name, (x, y) in sets.items()
    }


def load_glosses(part):
    """WordNet's (definition, lexicographer file, hypernym) for one part of speech."""
    for line in (WORDNET / f"data.{part}").read_text().splitlines():
        if not line.startswith(" "):
            entry, gloss = line.split(" | ", 1)
            fields = entry.split()
            hypernym = fields[fields.index("@") + 1] if "@" in fields else None
            yield gloss.split(";")[0].strip(), int(fields[1]), hypernym


def split(x, y, known, train_rows, far, held_rows=600):
    """name -> (inputs, labels), with the classes outside `known` as near OOD."""
    order = np.random.default_rng(0).permutation(len(y))
    inside, outside = order[np.isin(y[order], known)], order[~np.isin(y[order], known)]
    val, test, train = np.split(inside[: 2 * held_rows + train_rows], [held_rows, 2 * held_rows])
    labels = np.searchsorted(np.sort(known), y)
    sets = {"train": train, "val": val, "test": test}
    return (
        {name: (x[rows], labels[rows]) for name, rows in sets.items()}
        | {"ood_near_classes": (x[outside[:held_rows]], None)}
        | {f"ood_far_{name}": (inputs[: held_rows // 2], None) for name, inputs in far.items()}
    )


def image_split(images, name, known, train_rows, **sizes):
    far = {other: x for other, (x, _) in images.items() if other != name}
    return split(*images[name], known, train_rows, far, **sizes)


def text_split(column, classes, train_rows):
    nouns = [row for row in load_glosses("noun") if row[column] is not None]
    frequent = [label for label, _ in Counter(row[column] for row in nouns).most_common(classes)]
    nouns = [row for row in nouns if row[column] in frequent]
    labels = np.array([frequent.index(row[column]) for row in nouns])
    known = np.array([label for label in range(classes) if label % 4])
    far = {part: np.array([row[0] for row in load_glosses(part)][::5]) for part in ("verb", "adv")}
    return split(np.array([row[0] for row in nouns]), labels, known, train_rows, far, 1000)


def image_encoder(name, size):
    if name.startswith("timm/"):
        network = timm.create_model(name[5:], pretrained=True, num_classes=0).eval()
    else:
        transformer = AutoModel.from_pretrained(name).eval()
        options = {"interpolate_pos_encoding": True} if "vit" in name else {}

        def network(x):
            return transformer(x, **options).last_hidden_state[:, 0]

    def encode(x):
        return network(
            (F.interpolate(x, size, mode="bilinear").expand(-1, 3, -1, -1) - 0.45) / 0.25
        )

    return encode


def text_encoder(name):
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name).eval()

    def encode(texts):
        tokens = tokenizer(
            texts.tolist(), padding=True, truncation=True, max_length=24, return_tensors="pt"
        )
        mask = tokens["attention_mask"][..., None]
        return (model(**tokens).last_hidden_state * mask).sum(1) / mask.sum(1)

    return encode


def small_cnn():
    def block(before, after, stride):
        return [nn.Conv2d(before, after, 3, stride, 1), nn.BatchNorm2d(after), nn.ReLU()]

    layers = [*block(1, 24, 2), *block(24, 48, 1), *block(48, 96, 2), *block(96, 160, 2)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def small_mlp():
    return nn.Sequential(
        nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU()
    )


def small_transformer():
    class Transformer(nn.Module):
        def __init__(self):
            super().__init__()
            self.patches = nn.Conv2d(1, 96, 7, 7)
            self.positions = nn.Parameter(0.02 * torch.randn(16, 96))
            layer = nn.TransformerEncoderLayer(
                96, 4, 192, 0.0, "gelu", batch_first=True, norm_first=True
            )
            self.layers = nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)
            self.norm = nn.LayerNorm(96)

        def forward(self, x):
            tokens = self.patches(x).flatten(2).mT + self.positions
            return self.norm(self.layers(tokens).mean(1))

    return Transformer()


def train(encoder, x, y, epochs, smoothing=0.0):
    """Train `encoder` and a new head end to end; returns the head's weight and bias."""
    head = nn.Linear(encoder(x[:2]).shape[1], y.max() + 1)
    optimizer = torch.optim.AdamW([*encoder.parameters(), *head.parameters()], weight_decay=0.05)
    batches = [rows for _ in range(epochs) for rows in torch.randperm(len(y)).split(128)]
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=len(batches))
    for rows in batches:
        optimizer.zero_grad()
        loss = F.cross_entropy(
            head(encoder(x[rows])), torch.tensor(y)[rows], label_smoothing=smoothing
        )
        loss.backward()
        optimizer.step()
        schedule.step()
    encoder.eval()
    return head.weight.detach().numpy(), head.bias.detach().numpy()


def build(sets, encode, epochs=0, **options):
    """Train from scratch for `epochs`, or with none fit a linear head on the frozen encoder."""
    head = train(encode, *sets["train"], epochs, **options) if epochs else None
    arrays = {}
    for name, (x, y) in sets.items():
        with torch.no_grad():
            z = torch.cat([encode(x[start : start + 64]) for start in range(0, len(x), 64)]).numpy()
        arrays |= {name: z} if y is None else {f"{name}_features": z, f"{name}_labels": y}
    if head is None:
        z = arrays["train_features"]
        probe = LogisticRegression(C=100 / z.var(0).sum(), max_iter=300).fit(
            z, arrays["train_labels"]
        )
        head = probe.coef_.astype(np.float32), probe.intercept_.astype(np.float32)
    return arrays | {"weight": head[0], "bias": head[1]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    images = load_images(args.data)

    def fashion(rows, known=(0, 1, 2, 5, 8, 9), **sizes):
        return image_split(images, "fashion", np.array(known), rows, **sizes)

    def mnist(rows, known=(0, 2, 3, 6, 7, 9), **sizes):
        return image_split(images, "mnist", np.array(known), rows, **sizes)

    minilm, distilbert = (
        "sentence-transformers/all-MiniLM-L6-v2",
        "distilbert/distilbert-base-uncased",
    )
    scenarios = {
        "fashion6_cnn": lambda: build(fashion(15000, held_rows=2000), small_cnn(), 6),
        "fashion6_cnn_smoothed": lambda: build(
            fashion(15000, (1, 3, 4, 6, 7, 8), held_rows=2000), small_cnn(), 6, smoothing=0.1
        ),
        "fashion6_transformer": lambda: build(
            fashion(15000, held_rows=2000), small_transformer(), 6
        ),
        "mnist6_mlp": lambda: build(mnist(15000, held_rows=2000), small_mlp(), 6),
        "fashion6_resnet18": lambda: build(
            fashion(4000), image_encoder("timm/resnet18.a1_in1k", 96)
        ),
        "mnist6_resnet50_few": lambda: build(
            mnist(240), image_encoder("timm/resnet50.a1_in1k", 96)
        ),
        "fashion6_dinov2": lambda: build(
            fashion(2000, (1, 3, 4, 6, 7, 8)), image_encoder("facebook/dinov2-small", 84)
        ),
        "mnist6_vit": lambda: build(mnist(1500), image_encoder("google/vit-base-patch16-224", 80)),
        "wordnet150_minilm": lambda: build(text_split(2, 200, 6000), text_encoder(minilm)),
        "wordnet12_distilbert": lambda: build(text_split(1, 16, 5000), text_encoder(distilbert)),
    }
    args.out.mkdir(parents=True, exist_ok=True)
    for name, make in scenarios.items():
        if not (path := args.out / f"{name}.npz").exists():
            torch.manual_seed(0)
            arrays = make()
            np.savez(path, **arrays)
            predicted = (arrays["test_features"] @ arrays["weight"].T + arrays["bias"]).argmax(1)
            print(
                f"{name}: test accuracy {(predicted == arrays['test_labels']).mean():.3f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
