"""Fine-tune a Hugging Face classifier, and flag texts on other topics. Needs transformers.

The texts are the opening paragraphs of installed libraries' docstrings, and the class is the
library. Only the model is downloaded.
"""

import argparse
import importlib
import inspect

import lightning as L
import torch
from torch.utils.data import DataLoader, random_split
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding

from lightning_ood import OODCallback

TOPICS = [
    ("scipy.stats", "scipy.special"),
    ("matplotlib.pyplot", "matplotlib.axes"),
    ("torch.nn", "torch.nn.functional"),
]
OTHER_TOPICS = ("os", "socket", "email", "smtplib", "threading")


def summaries(module_names):
    members = [
        each for name in module_names for each in vars(importlib.import_module(name)).values()
    ]
    members += [
        each for member in members if inspect.isclass(member) for each in vars(member).values()
    ]
    texts = {
        " ".join(doc.split("\n\n")[0].split())
        for each in members
        if callable(each) and (doc := inspect.getdoc(each))
    }
    return {text for text in texts if len(text.split()) > 4}


class TextClassifier(L.LightningModule):
    def __init__(self, name):
        super().__init__()
        self.model = AutoModelForSequenceClassification.from_pretrained(
            name, num_labels=len(TOPICS)
        ).train()

    def forward(self, **tokens):
        return self.model(**tokens)

    def training_step(self, batch):
        return self(**batch).loss

    def validation_step(self, batch):
        right = self(**batch).logits.argmax(1) == batch["labels"]
        self.log("accuracy", right.float().mean(), batch_size=len(right))

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-4)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    name = parser.parse_args().model

    L.seed_everything(0)
    tokenizer = AutoTokenizer.from_pretrained(name)

    def encoded(texts, **label):
        return [
            {**tokenizer(text, truncation=True, max_length=32), **label} for text in sorted(texts)
        ]

    def batches(rows, shuffle=False):
        return DataLoader(rows, 32, shuffle, collate_fn=DataCollatorWithPadding(tokenizer))

    known = [summaries(modules) for modules in TOPICS]
    rows = [row for label, texts in enumerate(known) for row in encoded(texts, label=label)]
    train, val, test = random_split(rows, [0.6, 0.2, 0.2])
    other = encoded(summaries(OTHER_TOPICS).difference(*known))

    model = TextClassifier(name)
    trainer = L.Trainer(
        max_epochs=2, devices=1, callbacks=[OODCallback(ood_data={"other topics": batches(other)})]
    )
    trainer.fit(model, batches(train, shuffle=True), batches(val))
    trainer.test(model, batches(test))
