"""From the best checkpoint to ONNX Runtime, with a monitor that notices a camera losing focus."""

import digits
import lightning as L
import numpy as np
import onnxruntime
import torch
from classifier import Classifier
from lightning.pytorch.callbacks import ModelCheckpoint
from scipy.ndimage import gaussian_filter

from lightning_ood import DetectorSuite, DriftMonitor, GuardedModel, OODCallback

FOCUS_LOST_AT = 150


def camera(images):
    """One frame at a time, sharp at first and then a little blurred."""
    for number, image in enumerate(images):
        yield gaussian_filter(image, (0, 0.5, 0.5)) if number >= FOCUS_LOST_AT else image


if __name__ == "__main__":
    L.seed_everything(0)
    train, val, test, unseen = digits.load()
    best = ModelCheckpoint(monitor="accuracy", mode="max")
    trainer = L.Trainer(max_epochs=15, devices=1, callbacks=[OODCallback(), best])
    trainer.fit(Classifier(digits.network()), train, val)

    # From here on, only the checkpoint and the file beside it are needed.
    module = Classifier.load_from_checkpoint(best.best_model_path, "cpu", network=digits.network())
    suite = DetectorSuite.load(best.best_model_path.replace(".ckpt", ".ood.safetensors"))
    guard = GuardedModel(module.network, suite)
    torch.onnx.export(
        guard,
        (torch.rand(2, 1, 8, 8),),
        path := f"{best.dirpath}/guard.onnx",
        dynamo=True,
        dynamic_shapes=[({0: "rows"},)],
        input_names=["images"],
        output_names=["logits", "p_value", "is_ood"],
    )

    session = onnxruntime.InferenceSession(path)
    known, novel = (np.concatenate([x for x, _ in loader]) for loader in (test, unseen))
    for name, images in (("digits 0-5", known), ("digits 6-9", novel)):
        logits, p_value, is_ood = session.run(None, {"images": images})
        print(f"{name}: {is_ood.mean():.1%} flagged, median p-value {np.median(p_value):.3f}")

    monitor = DriftMonitor(suite)
    for frame in camera(known):
        if monitor.update(*session.run(["p_value"], {"images": frame[None]})):
            why = guard.explain(frame[None])
            print(f"Alarm at frame {monitor.alarmed_at}; the focus was lost at {FOCUS_LOST_AT}.")
            print(f"The monitor dates the change to frame {monitor.change_began_at}.")
            print(f"The last frame shows {why['cause'][0]}, most in the view {why['view'][0]!r}.")
            monitor.plot().savefig(f"{best.dirpath}/drift.png")
            break
