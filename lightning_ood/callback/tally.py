"""Scoring a dataset, block by block."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from lightning_ood.callback.findings import Findings, same_rows
from lightning_ood.callback.intake import Intake
from lightning_ood.callback.running import Runner, boards
from lightning_ood.callback.sources import Source
from lightning_ood.checks import require
from lightning_ood.detectors.catalogue import COMBINED
from lightning_ood.functional.binned import ScoreHistogram
from lightning_ood.functional.entropy import gaussian_entropy
from lightning_ood.functional.typicality import gaussian_surprise
from lightning_ood.model.batches import first_tensor
from lightning_ood.model.reader import Reader
from lightning_ood.model.tasks import losses, require_usual_targets
from lightning_ood.rows import Rows
from lightning_ood.scoring import per_row
from lightning_ood.statistics import ranks
from lightning_ood.suite import DetectorSuite

_THUMBNAIL = 64


class Tally(Intake):
    """Scores one dataset on this rank.

    Args:
        labels: `"id"` for held-out ID data, `"other"` for another of the Trainer's loaders, and
            None where the labels, if any, mean nothing to this model.
    """

    def __init__(
        self, runner: Runner, reader: Reader, suite: DetectorSuite, labels: str | None
    ) -> None:
        super().__init__(runner.settings, reader)
        self.fit, self.labels, self.device = suite.fitted, labels, runner.device
        self.wants_pictures = bool(boards(runner.trainer))
        self.head = reader.logit_head
        self.known, self.unknown = (Findings([*suite.detectors, COMBINED]) for _ in range(2))

    def score(self, rows: Rows) -> dict[str, Tensor]:
        return self.fit.score(
            self.fit.conform(rows.replace(logits=None) if self.fit.head else rows)
        )

    def finish(self, may_repeat: bool = False) -> tuple[Findings, Findings]:
        """The ID and the `unknown` findings of all ranks.

        Args:
            may_repeat: The ranks may all have seen the same rows, which then count once.
        """
        with ranks.together():
            self.flush()
            for part in self.known.parts if self.labels == "id" else ():
                require_usual_targets(part)  # Maps wait until now, as each batch is a block.
        if may_repeat and ranks.world_size() > 1:
            seen = self.known or self.unknown
            first, *others = ranks.gathered(seen.scores_in(seen.table) if seen else None)
            if first and all(other and same_rows(first, other) for other in others):
                return ranks.from_rank((self.known.to("cpu"), self.unknown.to("cpu")))
        known, unknown = (ranks.merged(each, self.device) for each in (self.known, self.unknown))
        assert known is not None
        assert unknown is not None
        return known.to("cpu"), unknown.to("cpu")

    def described(self, rows: Rows, batch: Any) -> Rows:
        if self.labels == "id":
            rows = super().described(rows, batch)
        elif self.labels or rows.task in ("regression", "segmentation"):
            with suppress(ValueError, LookupError, TypeError):  # Such data need not have targets.
                rows = super().described(rows, batch)
        inputs = first_tensor(batch) if self.wants_pictures else None
        if (
            inputs is not None
            and inputs.ndim == 4
            and inputs.shape[1] in (1, 3)
            and len(inputs) == len(rows)
        ):
            rows = rows.replace(pictures=_thumbnails(inputs.detach()).to(rows.any_column.device))
        return rows

    def _take(self, block: Rows) -> None:
        scores = self.score(block)
        block = block.with_logits(self.head)
        kept = block.only("ids", "pictures").replace(
            scores=torch.stack(list(per_row(scores).values()), 1), usable=block.finite
        )
        if block.task == "segmentation":
            self._take_pixels(block, scores, kept)
            return
        if self.labels == "id":
            require_usual_targets(block)
        unknown = block.columns.get("unknown", torch.zeros_like(block.finite))
        judged = ~(unknown | block.columns.get("ignored", False) | block.columns.get("odd", False))
        kept = kept.replace(
            features=block.columns.get("features"),
            classes=block.predicted if block.task in ("multiclass", "binary") else None,
            labels=block.columns.get("labels"),
            loss=losses(block),
            judged=judged,
            **(block.only("logits", "members").columns if self.fit.tuned else {}),
            **_regression_columns(block),
        )
        if self.labels and unknown.any():
            self.unknown.update(kept[unknown])
            kept = kept[~unknown]
        self.known.update(kept)

    def _take_pixels(self, block: Rows, maps: Mapping[str, Tensor], kept: Rows) -> None:
        logits = block.logits
        marked = torch.zeros_like(maps[COMBINED], dtype=torch.bool)
        counted = ~marked
        if "targets" in block:
            targets, marked, counted = (block.columns[n] for n in ("targets", "unknown", "ignored"))
            counted = ~counted
            if targets.shape[1:] != logits.shape[2:]:
                logits = interpolate(logits, targets.shape[1:], mode="bilinear")
                maps = self.score(Rows(block.task, logits=logits))
            judged = counted & ~marked
            wrong = (logits.max(1).indices != targets) & judged
            loss = wrong.flatten(1).sum(1) / judged.flatten(1).sum(1).clamp_min(1)
            odd = block.columns["odd"]
            kept = kept.replace(
                loss=loss,
                judged=judged.flatten(1).any(1),
                marked=marked.flatten(1).any(1),
                odd=odd.flatten(1).any(1),
                targets=(targets * odd).flatten(1).amax(1),
            )
        for name, scores in maps.items():
            histogram = self.known.pixels.get(name) or ScoreHistogram.empty(scores.device)
            self.known.pixels[name] = histogram.added(
                scores.flatten(), marked.flatten(), counted.flatten()
            )
        if "pictures" in kept:
            kept = kept.replace(maps=_thumbnails(maps[COMBINED][:, None])[:, 0])
        self.known.update(kept)


def tally_source(
    runner: Runner, source: Source, reader: Reader, suite: DetectorSuite, labels: str | None
) -> tuple[Findings, Findings]:
    """Score a source in a pass of our own."""
    tally = Tally(runner, reader, suite, labels)
    runner.run(source, reader, tally)
    return tally.finish()


def _thumbnails(images: Tensor) -> Tensor:
    images = images if images.is_floating_point() else images.float()
    return interpolate(images, (_THUMBNAIL, _THUMBNAIL), mode="nearest-exact").half()


def _regression_columns(rows: Rows) -> dict[str, Tensor]:
    if "variances" not in rows:
        return {}
    require(rows.variances[rows.finite].gt(0).all(), "A predicted variance is not positive.")
    columns = {"entropy": gaussian_entropy(rows.variances).sum(1)}
    if "targets" in rows:
        errors = rows.columns["means"] - rows.columns["targets"]
        columns["surprise"] = gaussian_surprise(errors.square() / rows.variances).sum(1)
    return columns
