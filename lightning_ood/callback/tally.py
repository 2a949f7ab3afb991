"""What is kept of an evaluated dataset."""

from collections.abc import Mapping
from contextlib import suppress
from copy import copy
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from lightning_ood.callback.intake import Intake
from lightning_ood.callback.running import Runner, boards
from lightning_ood.callback.sources import Source
from lightning_ood.checks import require
from lightning_ood.functional.binned import ScoreHistogram
from lightning_ood.functional.entropy import gaussian_entropy
from lightning_ood.functional.typicality import gaussian_surprise
from lightning_ood.model.batches import first_tensor
from lightning_ood.model.layout import Reader
from lightning_ood.model.tasks import losses, require_known_labels
from lightning_ood.rows import Rows
from lightning_ood.scoring import per_row
from lightning_ood.statistics import Statistic, ranks
from lightning_ood.statistics.marginals import Marginals
from lightning_ood.suite import DetectorSuite

_PICTURES = 16
_THUMBNAIL = 64


class Findings(Statistic):
    """A few numbers for each row, moments for credibility, and the most OOD pictures."""

    def __init__(self, detectors: list[str]) -> None:
        self.detectors = detectors
        self.parts: list[Rows] = []
        self.by_prediction, self.by_label = Marginals(), Marginals()
        self.pictures: list[Rows] = []
        self.pixels: dict[str, ScoreHistogram] = {}

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    @property
    def table(self) -> Rows:
        """In dataset order, with the columns that every row has."""
        common = set.intersection(*(set(part.columns) for part in self.parts))
        table = Rows.cat([part.only(*sorted(common)) for part in self.parts])
        return table[table.ids.argsort(stable=True)]

    @property
    def scores(self) -> dict[str, Tensor]:
        columns = self.table.columns["scores"].T.contiguous()
        return dict(zip(self.detectors, columns, strict=True))

    def update(self, rows: Rows) -> None:
        if not len(rows):
            return
        self.parts.append(rows.replace(features=None, classes=None, pictures=None, maps=None))
        if "pictures" in rows:
            self._keep_worst(rows.only("scores", "ids", "pictures", "maps"))
        if "features" in rows and len(rows := rows[rows.columns["usable"]]):
            self.by_prediction.add(rows.features, rows.columns.get("classes"))
            if "labels" in rows and len(rows := rows[rows.columns["judged"]]):
                self.by_label.add(rows.features, rows.labels)

    def merge(self, other: Self) -> None:
        self.parts += other.parts
        self.by_prediction.merge(other.by_prediction)
        self.by_label.merge(other.by_label)
        for pictures in other.pictures:
            self._keep_worst(pictures)
        for name, theirs in other.pixels.items():
            self.pixels[name] = theirs.merged(self.pixels[name]) if name in self.pixels else theirs

    def append(self, other: Self, place: int) -> None:
        """Merge the rows of the loader at `place`, to come after those of earlier loaders."""
        shifted = copy(other)
        shifted.parts = [part.replace(ids=part.ids + (place << 48)) for part in other.parts]
        self.merge(shifted)

    def _keep_worst(self, rows: Rows) -> None:
        rows = Rows.cat([*self.pictures, rows])
        self.pictures = [
            rows[rows.columns["scores"][:, -1].topk(min(_PICTURES, len(rows))).indices]
        ]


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
        self.head = reader.logit_head()
        self.known, self.unknown = (Findings([*suite.detectors, "combined"]) for _ in range(2))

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
        if may_repeat and ranks.world_size() > 1:
            first, *others = ranks.gathered(self.known.scores if len(self.known) else None)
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
        unknown = block.columns.get("unknown", torch.zeros_like(block.finite))
        judged = ~unknown & ~block.columns.get("ignored", unknown)
        if self.labels == "id":
            require_known_labels(block[judged].only("labels", "ids"))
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
        marked = torch.zeros_like(maps["combined"], dtype=torch.bool)
        counted = ~marked
        if "targets" in block:
            targets, marked, counted = (block.columns[n] for n in ("targets", "unknown", "ignored"))
            counted = ~counted
            if targets.shape[1:] != logits.shape[2:]:
                logits = interpolate(logits, targets.shape[1:], mode="bilinear")
                maps = self.score(Rows(block.task, logits=logits))
            judged = counted & ~marked
            if self.labels == "id":
                require(
                    (targets * judged).amax() < logits.shape[1],
                    f"Some pixels have a label beyond the {logits.shape[1]} classes. Pass it as "
                    "`ignore_index=` or, if they are OOD, as `ood_label=`.",
                )
            wrong = (logits.max(1).indices != targets) & judged
            loss = wrong.flatten(1).sum(1) / judged.flatten(1).sum(1).clamp_min(1)
            kept = kept.replace(
                loss=loss, judged=judged.flatten(1).any(1), marked=marked.flatten(1).any(1)
            )
        for name, scores in maps.items():
            histogram = self.known.pixels.get(name) or ScoreHistogram.empty(scores.device)
            self.known.pixels[name] = histogram.added(
                scores.flatten(), marked.flatten(), counted.flatten()
            )
        if "pictures" in kept:
            kept = kept.replace(maps=_thumbnails(maps["combined"][:, None])[:, 0])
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


def same_rows(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> bool:
    """Whether two sets of scores come from the same rows, in any order and up to rounding."""
    pairs = [(first[name].sort().values, second[name].sort().values) for name in first]
    if len(pairs[0][0]) != len(pairs[0][1]):
        return False
    return all(a.equal(b) for a, b in pairs) or any(
        (a - b).abs().max() < 1e-3 * (a[-1] - a[0]).nan_to_num(0, 0) / 6 for a, b in pairs
    )
