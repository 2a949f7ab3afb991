"""The default on real models of other kinds than classifiers, with no argument about the model.

    python -m tests.benchmarks.models FOLDER forecaster language_model tagger detector

It needs the benchmark data in FOLDER, downloads three pretrained models, and the forecaster needs
pytorch-forecasting. The samples are small, so each AUROC is good to a few hundredths.
"""

import argparse
import json
import logging
import tempfile
from pathlib import Path

import lightning as L
import numpy as np
import pandas
import torch
import transformers
from torch.nn.functional import interpolate
from torch.utils.data import DataLoader

from lightning_ood import OODCallback


class Pretrained(L.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def test_step(self, batch):
        self.model(**batch)


def trainer(ood, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return L.Trainer(callbacks=[ood], default_root_dir=tempfile.mkdtemp(), **quiet, **options)


def tested(model, reference, test, ood_data):
    ood = OODCallback(reference_data=reference, ood_data=ood_data)
    return trainer(ood).test(Pretrained(model), test, verbose=False)[0]


def sample(rows, count):
    return [rows[n] for n in np.random.default_rng(0).permutation(len(rows))[:count]]


def text_loader(tokenizer, texts):
    def collate(part):
        return tokenizer(part, padding=True, return_tensors="pt")

    return DataLoader(sorted(texts, key=len), 32, collate_fn=collate)


def clinc(folder, part, count):
    return sample(
        [text for text, _ in json.loads((folder / "clinc150.json").read_text())[part]], count
    )


def language_model(folder):
    """CLINC150's requests (Larson et al.) against its out-of-scope ones."""
    name = "distilbert/distilgpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, pad_token="<|endoftext|>")
    reference, test, outside = (
        text_loader(tokenizer, clinc(*each))
        for each in (("train", 3000), ("test", 300), ("oos_test", 300))
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    return tested(model, reference, test, {"out_of_scope": outside})


def tagger(folder):
    """The same requests against out-of-scope ones, and with their words or letters shuffled."""
    name, generator = "dslim/bert-base-NER", np.random.default_rng(0)
    tokenizer, test = transformers.AutoTokenizer.from_pretrained(name), clinc(folder, "test", 200)

    def misspelt(word):
        return "".join(generator.permutation(list(word))) if generator.random() < 0.3 else word

    others = {
        "out_of_scope": clinc(folder, "oos_test", 200),
        "shuffled": [" ".join(generator.permutation(text.split())) for text in test],
        "misspelt": [" ".join(map(misspelt, text.split())) for text in test],
    }
    return tested(
        transformers.AutoModelForTokenClassification.from_pretrained(name),
        text_loader(tokenizer, clinc(folder, "train", 1000)),
        text_loader(tokenizer, test),
        {key: text_loader(tokenizer, texts) for key, texts in others.items()},
    )


def detector(folder):
    """CIFAR-10 (Krizhevsky et al.) at 64 pixels, against textures (Cimpoi et al.) and noise."""

    def loader(images, count, noise=0.0):
        x = torch.tensor(np.stack(sample(images, count))).permute(0, 3, 1, 2) / 255
        x = interpolate((x + noise * torch.randn_like(x)).clamp(0, 1), (64, 64), mode="bilinear")
        return DataLoader([{"pixel_values": (each - 0.45) / 0.225} for each in x], 16)

    name, cifar = "facebook/detr-resnet-50", np.load(folder / "cifar10_sample.npz")
    return tested(
        transformers.AutoModelForObjectDetection.from_pretrained(name),
        loader(cifar["train_images"], 240),
        loader(cifar["test_images"], 80),
        {
            "textures": loader(np.load(folder / "textures32.npz")["images"], 80),
            "noise": loader(cifar["test_images"], 80, 0.08),
        },
    )


def forecaster(folder):
    """A Temporal Fusion Transformer on electricity demand (Harries), against faults of a meter."""
    from pytorch_forecasting import TemporalFusionTransformer, TimeSeriesDataSet

    demand = pandas.read_csv(folder / "electricity.csv")["nswdemand"].to_numpy()
    windows = demand[: len(demand) // 60 * 60].reshape(-1, 60)
    windows = windows[np.random.default_rng(0).permutation(len(windows))]

    def table(windows):
        series, time = np.indices(windows.shape).reshape(2, -1)
        return pandas.DataFrame({"series": series, "time": time, "demand": windows.flatten()})

    def dataset(windows):
        return TimeSeriesDataSet(
            table(windows),
            time_idx="time",
            target="demand",
            group_ids=["series"],
            max_encoder_length=48,
            max_prediction_length=12,
            time_varying_unknown_reals=["demand"],
        )

    def loader(windows, train=False):
        return dataset(windows).to_dataloader(train=train, batch_size=32)

    test = windows[-150:]
    stuck = test.copy()
    stuck[:, 30:48] = stuck[:, [30]]
    noisy = test + np.random.default_rng(1).normal(0, 0.03, test.shape)
    fitter = trainer(
        OODCallback(ood_data={"stuck": loader(stuck), "noise": loader(noisy)}), max_epochs=3
    )
    model = TemporalFusionTransformer.from_dataset(dataset(windows[:-250]), learning_rate=0.01)
    fitter.fit(model, loader(windows[:-250], train=True), loader(windows[-250:-150]))
    return fitter.test(model, loader(test), verbose=False)[0]


CASES = {case.__name__: case for case in (forecaster, language_model, tagger, detector)}


def show(name, logged):
    for key, value in logged.items():
        if key.endswith(("/auroc", "id/flagged")):
            print(f"{name}  {key.removeprefix('ood_test/'):70} {value:.3f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="+", choices=CASES)
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    arguments = parser.parse_args()
    for name in arguments.cases:
        torch.manual_seed(0)
        show(name, CASES[name](arguments.folder))
