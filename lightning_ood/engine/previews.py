"""Keeping enough of the most OOD inputs for a report to show them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.nn.functional import interpolate, pad

from lightning_ood.model.batches import (
    LABEL_KEYS,
    is_numeric,
    last_key,
    padding_marks,
    tensors_in,
    texts_in,
)
from lightning_ood.model.layout import Layout
from lightning_ood.report.report import Preview, PreviewKind
from lightning_ood.rows import INPUT, Rows, Table

MOST_PREVIEWS = 16
_SIDE, _TOKENS, _BYTES = 64, 128, 512
_NO_TOKEN = -1


@dataclass(frozen=True, eq=False)
class Excerpts(Table):
    """A cut-down copy of each input, in one shape, so the most OOD can be chosen on the device."""

    kind: PreviewKind
    values: Tensor
    ids: Tensor | None = None
    scores: Tensor | None = None
    maps: Tensor | None = None

    def highest(self, earlier: "Excerpts | None") -> "Excerpts":
        both = Excerpts.cat([earlier, self]) if earlier and earlier.kind == self.kind else self
        assert both.scores is not None
        return both[both.scores.topk(min(MOST_PREVIEWS, len(both))).indices]


class Excerpter:
    """Takes excerpts from one loader's batches, and at the end makes previews of the most OOD.

    Args:
        tokenizer_owners: Where to look for a `tokenizer`, after the collate function and dataset.
    """

    def __init__(self, layout: Layout, loader: Any, tokenizer_owners: Sequence[Any]) -> None:
        self._layout, self._size = layout, list[int]()
        self._dataset: Any = getattr(loader, "dataset", None)
        self._collate: Any = getattr(loader, "collate_fn", None)
        self._owners: list[Any] = [self._collate, self._dataset, *tokenizer_owners]

    def __call__(self, rows: Rows, batch: Any) -> Excerpts | None:
        """A batch's excerpts, or None for inputs that a report cannot show, such as graphs."""
        inputs, texts = self._inputs(batch, len(rows)), texts_in(batch)
        kind: PreviewKind
        if images := [each for each in map(self._as_images, inputs) if each is not None]:
            kind, values = "image", self.thumbnails(images[0]).bfloat16()
        elif self._layout.is_table and INPUT in rows.views:
            kind, values = "table", _with_gaps(rows.views[INPUT], inputs)
        elif texts is not None and len(texts) == len(rows):
            kind, values = "text", _as_bytes(texts)
        elif (tokens := self._tokens(batch, len(rows))) is not None:
            kind, values = "tokens", tokens
        else:
            return None
        return Excerpts(kind, values.to(rows.device, non_blocking=not rows.first_column.is_cpu))

    def thumbnails(self, images: Tensor) -> Tensor:
        """Shrink images to one size, which has the aspect ratio of the first batch."""
        shrink = max(1, max(images.shape[2:]) / _SIDE)
        self._size = self._size or [max(1, round(side / shrink)) for side in images.shape[2:]]
        images = images.detach() if images.is_floating_point() else images.float()
        return interpolate(images, self._size, mode="nearest-exact")

    def previews(self, excerpts: Excerpts) -> list[Preview]:
        """Previews whose `row` is the row's id. This may reload rows to find their text."""
        excerpts, found = excerpts.to("cpu"), []
        assert excerpts.ids is not None
        assert excerpts.scores is not None
        for place, row in enumerate(excerpts.ids.tolist()):
            kind, content = self._readable(excerpts.kind, excerpts.values[place].clone(), row)
            score_map = None if excerpts.maps is None else excerpts.maps[place].clone()
            found.append(Preview(row, float(excerpts.scores[place]), kind, content, score_map))
        return found

    def _inputs(self, batch: Any, rows: int) -> list[Tensor]:
        call = self._layout.call
        named = tensors_in((call and call.arguments(batch)) or batch)
        return [
            each
            for path, each in named.items()
            if "mask" not in path and last_key(path) not in LABEL_KEYS
            if each.shape[:1] == (rows,) and each.layout == torch.strided and each.numel()
        ]

    def _as_images(self, values: Tensor) -> Tensor | None:
        view = self._layout.views.get(INPUT)
        if not is_numeric(values):
            return None
        if values.ndim == 3 and view is not None and (view.form, view.ndim) == ("image", 3):
            return values[:, None]
        axes = (axis for axis in (1, 3) if values.ndim == 4 and values.shape[axis] in (1, 3))
        return next((values.movedim(axis, 1) for axis in axes), None)

    def _tokens(self, batch: Any, rows: int) -> Tensor | None:
        """Each row's first real token ids, on whichever side the padding is."""
        ids = next((each for each in self._inputs(batch, rows) if each.ndim > 1), None)
        if (padding := self._layout.padding) is None or padding.rows:  # Or time comes first.
            return None
        if ids is None or ids.ndim != 2 or ids.is_floating_point():
            return None
        masks = (mark.to(ids.device) for mark in padding_marks(batch) if mark.shape == ids.shape)
        real = next(masks, ids.ne(padding.pad or 0))
        first = (~real).byte().argsort(dim=1, stable=True)[:, :_TOKENS]
        kept = ids.long().where(real, _NO_TOKEN).gather(1, first)
        return pad(kept, (0, _TOKENS - kept.shape[1]), value=_NO_TOKEN)

    def _readable(self, kind: PreviewKind, values: Tensor, row: int) -> tuple[PreviewKind, Any]:
        """Turn an excerpt into what is shown. Tokens become the dataset's text, or are decoded."""
        if kind == "text":
            return kind, _as_text(values)
        if kind != "tokens":
            return kind, values
        ids = values[values != _NO_TOKEN].tolist()
        with suppress(Exception):  # The dataset may have no text, or not be indexed.
            item, texts = self._dataset[row], list[str]()
            apply_to_collection(item, str, texts.append, allow_frozen=True)
            again = self._tokens(self._collate([item]), 1)
            if again is not None and again[0].equal(values):  # The row's id may not be its index.
                return "text", _as_text(_as_bytes([max(texts, key=len)])[0])
        for owner in self._owners:
            with suppress(Exception):
                return "text", owner.tokenizer.decode(ids, skip_special_tokens=True)
        return kind, ids


def _with_gaps(view: Tensor, inputs: list[Tensor]) -> Tensor:
    """The input's view with NaN put back for missing values, which the view holds as zeros."""
    given = next((each for each in inputs if each.shape == view.shape), view)
    return view.masked_fill(given.isnan().to(view.device), torch.nan)


def _as_bytes(texts: Sequence[str]) -> Tensor:
    encoded = [text[:_BYTES].encode(errors="replace") for text in texts]
    return torch.from_numpy(np.array(encoded, f"S{_BYTES}")[:, None].view(np.uint8))


def _as_text(values: Tensor) -> str:
    text = values.numpy().tobytes().rstrip(b"\0").decode(errors="ignore")
    return f"{text}…" if values[-1] else text
