"""Train a small CNN on MNIST, then tell Fashion-MNIST from it."""

import argparse
from pathlib import Path

import image_data
import lightning as L
from classifier import Classifier
from torch.utils.data import DataLoader, random_split

from lightning_ood import OODCallback

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder of .npz files; otherwise it downloads")
    parser.add_argument("--devices", type=int, default=1)
    args = parser.parse_args()

    L.seed_everything(0)
    train, val = random_split(image_data.mnist(args.data, "train"), [5 / 6, 1 / 6])
    test = image_data.mnist(args.data, "test")
    model = Classifier(image_data.small_network(), learning_rate=1e-3)

    ood = OODCallback(ood_data={"fashion": image_data.fashion_mnist(args.data)})
    trainer = L.Trainer(max_epochs=2, devices=args.devices, callbacks=[ood])
    trainer.fit(model, DataLoader(train, 128, shuffle=True), DataLoader(val, 256))
    trainer.test(model, DataLoader(test, 256))
