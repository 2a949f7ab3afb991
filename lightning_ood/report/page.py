"""A report as one web page. The template escapes all text, and the page loads and runs nothing."""

import math
from base64 import b64encode
from collections.abc import Mapping
from io import BytesIO
from typing import Any

import jinja2
import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.image import imsave

from lightning_ood.model.binding import saved_layout
from lightning_ood.plots.style import rendered
from lightning_ood.report import tables
from lightning_ood.report.figures import pictures, predicted, verdicts
from lightning_ood.report.report import Preview, Report
from lightning_ood.suite.explanation import COLUMN
from lightning_ood.suite.suite import DetectorSuite, input_columns

_MOST_COLUMNS = 4
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("lightning_ood", "report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def page(report: Report, figures: Mapping[str, Figure], tokenizer: Any = None) -> bytes:
    every_score = dict.fromkeys(score for each in report.ranked.values() for score in each)
    html = _TEMPLATES.get_template("page.html").render(
        alpha=report.suite.alpha,
        by_dataset=tables.by_dataset(report),
        notes=tables.notes(report),
        by_score=tables.by_score(report, tables.best_first(report, every_score), [*report.ranked]),
        figures={tag: _address("svg+xml", rendered(each, "svg")) for tag, each in figures.items()},
        rows={name: _rows(report, name, tokenizer) for name in report.previews},
        metrics=report.metrics,
    )
    return html.encode(errors="replace")


def _rows(report: Report, dataset: str, tokenizer: Any) -> list[dict[str, Any]]:
    previews = report.previews[dataset]
    found = verdicts(report, dataset, [each.row for each in previews])
    for preview, row in zip(previews, found, strict=True):
        row |= {"row": preview.row, "predicted": predicted(row)}
        row |= _input(preview, row, report.suite, tokenizer)
    for cell, row in zip(pictures(report, dataset), found, strict=False):
        row["images"] = list(map(_picture, cell))
    return found


def _input(preview: Preview, verdict: dict, suite: DetectorSuite, tokenizer: Any) -> dict[str, Any]:
    """What the template shows of an input that is not an image."""
    match preview.kind:
        case "table":
            return {"columns": _oddest_columns(preview.content, verdict.get(COLUMN), suite)}
        case "tokens" if tokenizer is None:
            return {"tokens": preview.content}
        case "tokens":
            return {"text": tokenizer.decode(preview.content, skip_special_tokens=True)}
    return {"text": preview.content} if preview.kind == "text" else {}


def _oddest_columns(values: torch.Tensor, blamed: Any, suite: DetectorSuite) -> list[dict]:
    """The columns to show: missing ones, the one most to blame, and any far from their means."""
    names = input_columns(suite) or range(len(values))
    columns: list[dict] = [
        {"name": name, "value": value, "oddness": math.inf if name == blamed else 0}
        for name, value in zip(names, values.tolist(), strict=True)
    ]
    if (profile := suite.profile) and (layout := saved_layout(suite)) and layout.profiled:
        usual = torch.stack([profile.centre, profile.scale], 1).tolist()
        for column, (mean, spread) in zip(columns, usual, strict=True):
            column["usual"] = mean, spread
            column["oddness"] += abs(column["value"] - mean) / (spread or 1)
    missing = [each for each in columns if math.isnan(each["value"])]
    odd = [each for each in columns if each["oddness"] > 2 and each not in missing]
    odd.sort(key=lambda each: -each["oddness"])
    return (missing + odd or columns)[:_MOST_COLUMNS]


def _picture(pixels: np.ndarray) -> str:
    imsave(file := BytesIO(), pixels, format="png")
    return _address("png", file.getvalue())


def _address(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{b64encode(content).decode()}"
