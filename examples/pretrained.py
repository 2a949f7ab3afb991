"""Guard a pretrained timm classifier, with no training and no labels. Needs `pip install timm`.

The model is to see pictures of clothes. Digits are what should not reach it.
"""

import argparse
from pathlib import Path

import image_data
import lightning as L
import timm
from torch.nn.functional import interpolate
from torch.utils.data import DataLoader

from lightning_ood import OODCallback


class Pretrained(L.LightningModule):
    def __init__(self, name):
        super().__init__()
        self.network = timm.create_model(name, pretrained=True)

    def forward(self, grey):
        images = interpolate(grey, 96, mode="bilinear").expand(-1, 3, -1, -1)
        return self.network((images - 0.45) / 0.225)

    def test_step(self, batch):
        return self(batch)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder of .npz files; otherwise it downloads")
    parser.add_argument("--model", default="resnet18.a1_in1k")
    args = parser.parse_args()

    clothes = image_data.fashion_mnist(args.data).tensors[0][:3000]
    reference, calibration, test = clothes.split([2000, 500, 500])
    ood = OODCallback(
        task="multiclass",  # Without labels, logits could as well be an embedding.
        reference_data=reference,
        calibration_data=calibration,
        ood_data={"digits": image_data.mnist(args.data, "test").tensors[0][:500]},
    )
    L.Trainer(devices=1, callbacks=[ood]).test(Pretrained(args.model), DataLoader(test, 64))
