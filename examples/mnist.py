"""Train a small CNN on MNIST, then tell Fashion-MNIST from it."""

import argparse
from pathlib import Path

import image_data
import lightning as L
from classifier import Classifier
from torch import nn
from torch.utils.data import DataLoader, random_split

from lightning_ood import OODCallback

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder of .npz files; otherwise it downloads")
    parser.add_argument("--devices", type=int, default=1)
    args = parser.parse_args()

    L.seed_everything(0)
    train, val = random_split(image_data.mnist(args.data, "train"), [50_000, 10_000])
    test = image_data.mnist(args.data, "test")
    network = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, 2, 1), nn.BatchNorm2d(32), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)),
    )
    model = Classifier(network, learning_rate=1e-3)

    ood = OODCallback(ood_data={"fashion": image_data.fashion_mnist(args.data)})
    trainer = L.Trainer(max_epochs=2, devices=args.devices, callbacks=[ood])
    trainer.fit(model, DataLoader(train, 128, shuffle=True), DataLoader(val, 256))
    trainer.test(model, DataLoader(test, 256))
