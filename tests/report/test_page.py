"""The web page shows the right rows, and users' text stays text."""

import base64
import io
import re
from html.parser import HTMLParser
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.image import imread
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset

from lightning_ood import GuardedModel, NotFittedError, OODCallback
from tests.support import FAR, TEST, TRAIN, VAL, Model, fit, loader, trainer

HOSTILE = '<script>alert("{{ 7 * 7 }}")</script> &amp; $x$ 猫'


class Page(HTMLParser):
    def __init__(self, report, **options):
        super().__init__()
        self.tags, self.images, self.texts = set(), [], []
        report.save("new folder/report.html", **options)
        self.feed(Path("new folder/report.html").read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        for address in (value for key, value in attributes if key in ("src", "href")):
            kind, content = re.fullmatch(r"data:image/(.*);base64,(.*)", address).groups()
            self.images.append((kind, dict(attributes)["alt"], base64.b64decode(content)))

    def handle_data(self, data):
        self.texts += [data.strip()] if data.strip() else []


def highest(report, dataset):
    return report.scores[dataset]["combined"].topk(16).indices.tolist()


@pytest.mark.parametrize("channels_last", [False, True])
def test_it_shows_the_images_that_scored_highest_in_their_proportions(channels_last):
    class Net(nn.Sequential):
        def forward(self, x):
            return super().forward(x.movedim(3, 1) if channels_last else x)

    net = Net(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3))
    x = torch.rand(2400, 3, 6, 10)
    x[300:310] /= 4  # They must still look dark.
    given = (x - torch.tensor([0.5, 0.4, 0.3])[:, None, None]) * 4
    given = given.movedim(1, 3) if channels_last else given
    guard = GuardedModel.fit(net, given[:200], given[200:300], task="multiclass")
    report = guard.evaluate(loader(given[300:], shuffle=True))
    pictures = {alt: content for kind, alt, content in Page(report).images if kind == "png"}
    assert list(pictures) == [f"row {row}" for row in highest(report, "id")]
    for row, content in zip(highest(report, "id"), pictures.values(), strict=True):
        shown = imread(io.BytesIO(content))[..., :3]
        np.testing.assert_allclose(shown, x[300 + row].permute(1, 2, 0), atol=0.06)
    assert "id/most_ood" in report.figures()
    assert not [tag for tag in report.figures() if "creds" in tag]


class Reader(nn.Module):
    """Takes texts or the ids of their characters."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(2**15, 8, padding_idx=0), nn.Linear(8, 2)

    def forward(self, x):
        ids = x if isinstance(x, torch.Tensor) else encoded(x)
        return self.head(self.embedding(ids).sum(1) / (ids != 0).sum(1, keepdim=True))


def encoded(texts):
    return pad_sequence([torch.tensor([*map(ord, text)]) for text in texts], batch_first=True)


TOKENIZER = SimpleNamespace(decode=lambda ids, **_: "".join(map(chr, ids)))
NUMBERS = [str(number**3) for number in range(300)]
ODD = [HOSTILE, "long " * 200, "two\nlines"]


@pytest.mark.parametrize("way", ["strings", "collate", "attribute", "argument", "nowhere"])
def test_text_is_found_wherever_it_is_and_stays_text(way):
    def data(texts):
        if way == "collate":
            return DataLoader(texts, 32, collate_fn=encoded)
        return texts if way == "strings" else encoded(texts)

    model = Reader()
    model.tokenizer = TOKENIZER if way == "attribute" else None
    guard = GuardedModel.fit(model, data(NUMBERS[::2]), data(NUMBERS[1::4]), task="multiclass")
    report = guard.evaluate(data(NUMBERS[3::4]), {HOSTILE.replace("/", ""): data(ODD)})
    page = Page(report, tokenizer=TOKENIZER if way == "argument" else None)
    assert "script" not in page.tags
    assert HOSTILE.replace("/", "") in page.texts
    if way == "nowhere":
        assert " ".join(str(ord(each)) for each in ODD[2]) in page.texts
        return
    assert {ODD[0], ODD[2]} <= set(page.texts)
    assert 100 < max(len(text) for text in page.texts if text.startswith("long")) < 600
    for row in highest(report, "id"):
        assert [str(row), NUMBERS[3::4][row]] in map(
            list, zip(page.texts, page.texts[1:], strict=False)
        )
    drawn = ElementTree.fromstring(page.images[0][2])
    assert any(text.startswith('<script>alert("{{ 7') for text in drawn.itertext())


def test_a_text_is_not_taken_from_a_row_that_only_shares_its_number():
    def reversing(texts):
        return encoded(texts[::-1])

    guard = GuardedModel.fit(
        Reader(), encoded(NUMBERS[::2]), encoded(NUMBERS[1::2]), task="multiclass"
    )
    report = guard.evaluate(DataLoader(["first", "second"], 2, collate_fn=reversing))
    assert not {"first", "second"} & set(Page(report).texts)


def test_a_tables_rows_name_the_column_to_blame_and_any_gap():
    def frame(x):
        return pd.DataFrame(x.numpy(), columns=[*"abcdefg", "<h>"]).copy()

    guard = GuardedModel.fit(fit()[1], frame(TRAIN[0]), frame(VAL[0]), task="multiclass")
    faulty = frame(TEST[0][:30])
    faulty.loc[0, "<h>"], faulty.loc[1, "c"] = 500, np.nan
    with pytest.warns(UserWarning, match="NaN"):
        report = guard.evaluate(frame(TEST[0]), {"faulty": faulty})
    texts, column = Page(report).texts, TRAIN[0][:, 7]
    usual = f"usually {column.mean():.4g} ± {column.std(correction=0):.3g}"
    assert texts[texts.index("<h> = 500") + 1] == usual
    assert texts[texts.index("c = nan") - 1] == "1"
    assert not texts[texts.index("c = nan") + 2].startswith("predicts")
    assert next(iter(report.credibility["faulty"].worst_features())) == "<h>"


@pytest.mark.parametrize("shape", [(1, 4, 6), (5, 2)], ids=["images", "series"])
def test_a_tagger_of_other_inputs_shows_neither_maps_nor_its_tags_as_tokens(shape):
    class Tagger(nn.Sequential):
        def forward(self, x):
            return super().forward(x.flatten(1)).unflatten(1, (5, 3))

    x, y = torch.randn(200, *shape), torch.randint(3, (200, 5))
    x[0, -1] = 0  # As padding.
    model = Tagger(nn.Linear(x[0].numel(), 16), nn.ReLU(), nn.Linear(16, 15))
    guard = GuardedModel.fit(model, loader(x[:100], y[:100]), loader(x[100:150], y[100:150]))
    page = Page(guard.evaluate(loader(x[150:], y[150:])))
    assert guard.suite.task == "tokens"
    assert sum(kind == "png" for kind, *_ in page.images) == 16 * (len(shape) == 3)
    assert "token ids" not in page.texts


def test_the_bars_add_up_to_the_flagged_share_of_each_cause():
    fitter, model = fit(ood := OODCallback(ood_data={"far": FAR / 2}))
    fitter.test(model, loader(*TEST), verbose=False)
    table = pd.DataFrame(ood.table())
    bars = ood.report.figures()["flagged"].axes[0].containers
    for cause, bar in zip(("novelty", "shift"), bars, strict=True):
        expected = (table["is_ood"] & (table["cause"] == cause)).groupby(table["dataset"]).mean()
        assert list(bar.datavalues) == pytest.approx(list(expected[["id", "far"]]))


def test_an_uncalibrated_regressor_without_ood_data_has_a_page_too():
    with pytest.raises(NotFittedError, match="no scores"):
        OODCallback().report.save("report.html")
    model = Model(nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1)))
    train, test = (TensorDataset(x, 3 * x[:, :1]) for x, _ in (TRAIN, TEST))
    trainer(ood := OODCallback(reference_data=train)).test(model, DataLoader(test, 32))
    texts = Page(ood.report).texts
    assert any(text.startswith("Nothing can be flagged") for text in texts)
    assert f"predicts {model(TEST[0])[highest(ood.report, 'id')[0]].item():.4g}" in texts
