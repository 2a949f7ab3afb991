"""Train once, then serve the best checkpoint with a verdict on every input, and export that."""

import digits
import lightning as L
import torch
from classifier import Classifier
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_ood import DetectorSuite, GuardedModel, OODCallback

if __name__ == "__main__":
    L.seed_everything(0)
    train, val, test, unseen = digits.load()
    best = ModelCheckpoint(monitor="accuracy", mode="max")
    trainer = L.Trainer(max_epochs=15, devices=1, callbacks=[OODCallback(), best])
    trainer.fit(Classifier(digits.network()), train, val)

    # From here on, only the two files are needed.
    model = Classifier.load_from_checkpoint(best.best_model_path, "cpu", network=digits.network())
    suite = DetectorSuite.load(best.best_model_path.replace(".ckpt", ".ood.safetensors"))
    guarded = GuardedModel(model, suite)

    rows = torch.export.Dim("rows")
    exported = torch.export.export(
        guarded, (torch.rand(2, 1, 8, 8),), dynamic_shapes=[({0: rows},)]
    )
    torch.export.save(exported, f"{best.dirpath}/guarded.pt2")
    served = torch.export.load(f"{best.dirpath}/guarded.pt2").module()

    for name, loader in (("digits 0-5", test), ("digits 6-9", unseen)):
        images = torch.cat([x for x, _ in loader])
        with torch.no_grad():
            logits, p_value, is_ood = served(images)
        print(f"{name}: {is_ood.float().mean():.1%} flagged, median p-value {p_value.median():.3f}")
