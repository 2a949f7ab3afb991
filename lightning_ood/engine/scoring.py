"""Scoring a dataset, block by block."""

from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_ood import distributed
from lightning_ood.data.sources import Labels, Source
from lightning_ood.detectors.catalogue import COMBINED
from lightning_ood.engine.blocks import Block, BlockConsumer
from lightning_ood.engine.core import Engine
from lightning_ood.engine.previews import Excerpter, Excerpts
from lightning_ood.engine.results import DatasetResults, RowResults, Scored, same_rows
from lightning_ood.engine.sweep import sweep
from lightning_ood.functional.binned import ScoreHistogram
from lightning_ood.model.reader import Reader
from lightning_ood.report.report import LABEL, PREDICTION, TUNED
from lightning_ood.rows import Rows
from lightning_ood.suite.detect import Scores, per_row
from lightning_ood.suite.explanation import compared
from lightning_ood.suite.fit import TUNED_ON
from lightning_ood.suite.suite import DetectorSuite, fit_of
from lightning_ood.tasks.targets import Targets


class Fitted(NamedTuple):
    """A suite for the model's present weights, and how to read the model for it."""

    suite: DetectorSuite
    reader: Reader
    calibration: tuple[Source, Scored | None] | None = None
    """The data that the suite was just calibrated on, and its results if they are reusable."""


class ScoringPass(BlockConsumer):
    """Scores one source on this rank."""

    def __init__(self, engine: Engine, fitted: Fitted, source: Source) -> None:
        super().__init__(engine.options, fitted.reader)
        self.fit, self.runtime, self.labels = fit_of(fitted.suite), engine.runtime, source.labels
        self.known, self.unknown = DatasetResults(), DatasetResults()
        self.hashes = source.calibrates or TUNED_ON in self.fit.seen
        self._excerpter = Excerpter(self.reader.layout, source.loader, self.runtime.owners)
        self._highest: dict[DatasetResults, Excerpts] = {}

    def score(self, rows: Rows) -> Scores:
        fit = self.fit
        return fit.score(fit.conform(rows.replace(logits=None) if fit.head else rows))

    def finish(self, may_repeat: bool = False) -> Scored:
        """Score the remaining rows, and return the merged results of all ranks.

        Args:
            may_repeat: The ranks may all have seen the same rows, which then count once.
        """
        with distributed.together():
            self.flush()
            for part in self.known.parts:  # Checked late for dense tasks, whose blocks are batches.
                self._require_usual(part.targets)
            with self.runtime.undisturbed():
                for results, excerpts in self._highest.items():
                    results.add_previews(self._excerpter.previews(excerpts))
        if may_repeat and distributed.world_size() > 1:
            seen = self.known or self.unknown
            own = seen.to("cpu").table.scores if seen else None
            first = distributed.from_rank(own)
            if distributed.on_all(bool(first and own and same_rows(first, own))):
                return distributed.from_rank(Scored(self.known.to("cpu"), self.unknown.to("cpu")))
        merged = (
            distributed.merged(each, self.runtime.device) for each in (self.known, self.unknown)
        )
        return Scored(*((each or DatasetResults()).to("cpu") for each in merged))

    def block_of(self, rows: Rows, batch: Any) -> Block:
        block = Block(rows)
        if self.labels is Labels.ID:
            block = super().block_of(rows, batch)
        elif self.labels is Labels.OTHER or not self.task.labelled:
            # Data other than the ID loader need not have targets.
            with suppress(ValueError, LookupError, TypeError, AttributeError):
                block = super().block_of(rows, batch)
        return block.replace(excerpts=self._excerpter(rows, batch))

    def _take(self, block: Block) -> None:
        scores = self.score(block.rows)
        block = block.replace(rows=block.rows.with_logits(self.reader.logit_head))
        if self.task.dense:
            self._keep(self.known, block, scores)
            return
        self._require_usual(block.targets)
        unknown = None if block.targets is None else block.targets.unknown
        if self.labels is Labels.FOREIGN or unknown is None or not unknown.any():
            self._keep(self.known, block, scores)
            return
        for results, chosen in ((self.known, ~unknown), (self.unknown, unknown)):
            if chosen.any():
                self._keep(results, block[chosen], {n: each[chosen] for n, each in scores.items()})

    def _keep(self, results: DatasetResults, block: Block, scores: Scores) -> None:
        """Add a scored block's per-row results, pixel counts, moments and excerpts to `results`."""
        rows, targets, each_row = block.rows, block.targets, per_row(scores)
        aligned, maps = self.task.aligned(rows, targets), None
        if self.task.dense:
            scores = self._score_pixels(aligned, scores if aligned is rows else None)
            _count_pixels(results, scores, targets, self.task.counted(aligned, targets))
            is_image = block.excerpts is not None and block.excerpts.kind == "image"
            if is_image and scores and scores[COMBINED].ndim == 3:
                maps = self._excerpter.thumbnails(scores[COMBINED][:, None])[:, 0]
        results.parts.append(
            RowResults(
                rows.ids,
                each_row,
                rows.finite,
                None if targets is None else targets.by_row(),
                None if targets is None else self.task.loss(aligned, targets),
                self.task.measures(rows, targets),
                self._details(rows, targets),
                rows.replace(features=None, views={})
                if self.fit.tempered
                else Rows(hashes=rows.hashes),
            )
        )
        rows = rows.view(self.reader.layout.profiled)
        if "features" in rows:
            results.update(rows[block.rows.finite])
            if (
                targets is not None
                and "labels" in rows
                and len(labelled := rows[block.rows.finite & targets.judged])
            ):
                results.by_label.add(labelled.features, labelled.labels)
        if block.excerpts is not None:
            scored = block.excerpts.replace(
                ids=block.rows.ids, scores=each_row[COMBINED], maps=maps
            )
            self._highest[results] = scored.highest(self._highest.get(results))

    def _details(self, rows: Rows, targets: Targets | None) -> dict[str, Tensor]:
        details = {}
        if (predicted := self.task.prediction(rows)) is not None:
            labels = torch.full_like(predicted, torch.nan, dtype=torch.float64)
            if targets is not None:
                labels = targets.values.flatten().double().where(~targets.ignored, labels)
            details = {LABEL: labels, PREDICTION: predicted}
        if (tuned_on := self.fit.seen.get(TUNED_ON)) is not None:
            details[TUNED] = torch.isin(rows.hashes, tuned_on.to(rows.device))
        return details | compared(self.fit, rows, self.reader.layout.is_table)

    def _score_pixels(self, rows: Rows, known: Scores | None) -> Scores:
        """The score maps of the detectors without a view, and their `combined` map."""
        fit = self.fit.without_views()
        if fit.example.views:
            return {}
        if known is None:
            return fit.score(fit.conform(rows))
        maps = {name: known[name] for name in fit.detectors}
        return maps | fit.combiner(maps)

    def _require_usual(self, targets: Targets | None) -> None:
        if self.labels is Labels.ID and targets is not None:
            targets.require_usual(self.task.name)


def score_source(engine: Engine, fitted: Fitted, source: Source) -> Scored:
    """Score a source in a pass of our own, or reuse the results of calibrating on it."""
    calibrated_on, scored = fitted.calibration or (None, None)
    same = calibrated_on is not None and calibrated_on.loader is source.loader
    if same and scored and not fit_of(fitted.suite).tempered:
        return scored
    consumer = ScoringPass(engine, fitted, source)
    sweep(engine, source, fitted.reader, consumer)
    return consumer.finish()


def _count_pixels(
    results: DatasetResults, maps: Scores, targets: Targets | None, counted: Tensor | None
) -> None:
    for name, scores in maps.items():
        unknown = torch.zeros_like(scores).bool() if targets is None else targets.unknown
        histogram = results.pixels.get(name) or ScoreHistogram.empty(scores.device)
        results.pixels[name] = histogram.added(
            scores.flatten(), unknown.flatten(), None if counted is None else counted.flatten()
        )
