"""Train on the digits 0 to 5, then tell 6 to 9 and noise from them."""

import argparse

import digits
import lightning as L
import torch
from classifier import Classifier

from lightning_ood import OODCallback

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=1)
    devices = parser.parse_args().devices

    L.seed_everything(0)
    train, val, test, unseen = digits.load()
    model = Classifier(digits.network())

    ood = OODCallback(ood_data={"digits 6-9": unseen, "noise": torch.rand(300, 1, 8, 8)})
    accelerator = "gpu" if torch.cuda.device_count() >= devices else "cpu"
    trainer = L.Trainer(max_epochs=15, accelerator=accelerator, devices=devices, callbacks=[ood])
    trainer.fit(model, train, val)
    trainer.test(model, test)
