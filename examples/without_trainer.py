"""Guard a plain `nn.Module` on MNIST. With `--devices N`, the same runs under Lightning Fabric."""

import argparse
from pathlib import Path

import image_data
import torch
from torch import nn
from torch.utils.data import DataLoader, random_split

from lightning_ood import GuardedModel

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder of .npz files; otherwise it downloads")
    parser.add_argument("--devices", type=int, default=1)
    args = parser.parse_args()

    torch.manual_seed(0)
    parts = random_split(image_data.mnist(args.data, "train"), [5 / 6, 1 / 6])
    train, val, test = (
        DataLoader(each, 128) for each in (*parts, image_data.mnist(args.data, "test"))
    )
    model = image_data.small_network()
    optimizer = torch.optim.AdamW(model.parameters())
    show = print
    if args.devices > 1:
        from lightning.fabric import Fabric

        fabric = Fabric(devices=args.devices)
        fabric.launch()
        model, optimizer = fabric.setup(model, optimizer)
        train, val, test = fabric.setup_dataloaders(train, val, test)
        show = fabric.print

    for images, labels in train:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    guard = GuardedModel.fit(model, train, val)
    show(guard.evaluate(test, ood_data={"fashion": image_data.fashion_mnist(args.data)}))

    images, _ = next(iter(test))
    logits, p_value, is_ood = guard(1 - images)
    show(f"Inverted digits: {is_ood.float().mean():.0%} flagged")
