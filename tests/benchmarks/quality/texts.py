"""Requests to an assistant, and what people and pipelines do to them."""

import base64
import json
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import StackDataset

from tests.benchmarks.quality.scenario import Data, known_classes, shuffled

MAX_TOKENS = 20


def requests(folder: Path, intents: int, held_out: int, most: int) -> Data:
    """Arrays of strings, which a tokenizer has yet to see."""
    parts = json.loads((folder / "clinc150.json").read_text())
    texts, names = np.array(parts["train"] + parts["test"]).T
    names, labels = np.unique(names, return_inverse=True)
    known = torch.randperm(len(names))[:intents]
    data = known_classes(texts, torch.from_numpy(labels), known, held_out, most)
    out_of_scope = np.array(parts["oos_test"])[:, 0]
    data.add("far", out_of_scope=shuffled(out_of_scope)[:250], manual=shuffled(_manual())[:250])
    test = data.inputs["test"]
    for corrupt in (words_dropped, spoken, spaces_lost, emailed):
        data.add("shift", **{corrupt.__name__: [corrupt(text) for text in test[:150]]})
    for corrupt in (empty, still_encoded, mojibake):
        data.add("broken", **{corrupt.__name__: [corrupt(text) for text in test[:40]]})
    return data


def words_dropped(text: str) -> str:
    first, *others = text.split()
    return " ".join([first, *(word for word in others if _chance(0.6))])


def spoken(text: str) -> str:
    """As speech recognition writes down someone who hesitates."""
    return " ".join(f"{word} um {word}" if _chance(0.25) else word for word in text.split())


def spaces_lost(text: str) -> str:
    return re.sub(" ", lambda _: "" if _chance(0.3) else " ", text)


def emailed(text: str) -> str:
    return f"Dear support team, {text}. Kind regards"


def empty(_: str) -> str:
    return ""


def still_encoded(text: str) -> str:
    return base64.b64encode(text.encode()).decode()


def mojibake(text: str) -> str:
    return text.encode().decode("utf-16-le", "replace")


class Vocabulary:
    """Turns texts into padded word indices. Words seen once teach a network the unknown word."""

    PADDING, UNKNOWN, END, FIRST_WORD = range(4)

    def __init__(self, texts: Iterable[str]) -> None:
        counts = Counter(word for text in texts for word in _words(text))
        repeated = (word for word, count in counts.items() if count > 1)
        self.indices = {word: index for index, word in enumerate(repeated, self.FIRST_WORD)}

    def __len__(self) -> int:
        return self.FIRST_WORD + len(self.indices)

    def __call__(self, texts: Iterable[str]) -> Tensor:
        rows = ([self.indices.get(word, self.UNKNOWN) for word in _words(text)] for text in texts)
        ended = [torch.tensor([*row[: MAX_TOKENS - 1], self.END]) for row in rows]
        return pad_sequence(ended, batch_first=True, padding_value=self.PADDING)


def tokenized(tokenizer, texts: list[str]) -> StackDataset:
    tokens = tokenizer(
        texts, padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt"
    )
    return StackDataset(input_ids=tokens["input_ids"], attention_mask=tokens["attention_mask"])


def _manual() -> np.ndarray:
    """Short sentences of Python's language reference, written as the requests are."""
    prose = " ".join(" ".join(topics.values()).split())
    sentences = re.findall(r"(?<=\. )[A-Z][a-z ,]{25,90}(?=\.)", prose)
    return np.unique([sentence.lower() for sentence in sentences])


def _words(text: str) -> list[str]:
    return re.findall(r"[\w']+", text.lower())


def _chance(probability: float) -> bool:
    return bool(torch.rand(()) < probability)
