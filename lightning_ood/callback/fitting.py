"""Fitting and calibrating a suite on the model's present weights."""

import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from lightning_ood.callback.findings import Findings
from lightning_ood.callback.intake import Intake
from lightning_ood.callback.running import Runner, cloned, naming
from lightning_ood.callback.settings import Settings
from lightning_ood.callback.sources import Source
from lightning_ood.checks import require
from lightning_ood.credibility import CredibilityProfile
from lightning_ood.fitting import choose
from lightning_ood.model.discovery import discover
from lightning_ood.model.reader import Reader
from lightning_ood.model.tasks import as_targets, require_usual_targets
from lightning_ood.rows import Rows, Task
from lightning_ood.scoring import OUTPUTS
from lightning_ood.statistics import ranks
from lightning_ood.statistics.marginals import Marginals
from lightning_ood.suite import DetectorSuite


class ReferenceIntake(Intake):
    """Feeds a new suite, and the moments for its credibility profile."""

    def __init__(self, settings: Settings, reader: Reader) -> None:
        super().__init__(settings, reader)
        task = reader.layout.task
        self.suite = DetectorSuite(settings.detectors, alpha=settings.alpha or 0.05, task=task)
        self.head = reader.logit_head
        self.marginals = Marginals()

    def _take(self, block: Rows) -> None:
        require_usual_targets(block)
        if "unknown" in block:
            dropped = block.columns["unknown"] | block.columns["ignored"]
            if block.task == "segmentation":
                dropped = interpolate(dropped[:, None].float(), block.logits.shape[2:])[:, 0]
                block = block.replace(usable=dropped == 0)
            elif dropped.any() and not len(block := block[~dropped]):
                return
        require(
            block.finite.all(),
            "The model gave NaN or infinite values for some reference rows. Remove those rows; if "
            "it is all of them, training diverged.",
        )
        rows = block.only(*OUTPUTS, "labels", "ids", "usable")
        self.suite.update_rows(rows, self.head)
        if "features" in rows:
            classified = rows.task in ("multiclass", "binary")
            labels = rows.columns.get("labels") if classified else None
            if classified and labels is None:
                labels = rows.with_logits(self.head).predicted
            self.marginals.add(rows.features, labels)


def probe(runner: Runner, batch: Any, task: Task | None = None) -> Reader:
    """Find the model's layout on one batch."""
    settings, targets = runner.settings, None
    hints = replace(settings.hints, task=settings.hints.task or task)
    if hints.task is None and (found := settings.targets(batch)) is not None:
        targets = _without(as_targets(found), {settings.ignore_index, settings.ood_label})
    layout = discover(runner.module, lambda: runner.forward(cloned(batch)), batch, targets, hints)
    return Reader(runner.module, layout, hints.pool)


def _without(targets: Tensor, labels: set[float | None]) -> Tensor:
    """Without the rows that hold only one of these labels, and so say nothing of the task."""
    rows = torch.atleast_1d(targets)
    for label in labels - {None}:
        rows = rows[rows.double().ne(label).unsqueeze(-1).flatten(1).any(1)]
    return rows


def probe_together(runner: Runner, source: Source, task: Task | None = None) -> Reader:
    """The same layout on every rank, even one without rows."""
    with ranks.together():
        batch = runner.first_batch(source)
        with naming(source):
            layout = None if batch is None else probe(runner, batch, task).layout
    layout = next(filter(None, ranks.gathered(layout)), None)
    if layout is None:
        raise ValueError(f"{source.name!r} has no rows. Pass data that has some.")
    return Reader(runner.module, layout, runner.settings.hints.pool)


def rehearse(runner: Runner, batch: Any, others: list[Source]) -> Reader:
    """Go through a fit on one batch, so that a mistake in the set-up shows now."""
    reader = probe(runner, batch)
    intake = ReferenceIntake(runner.settings, reader)
    rows = runner.read(reader, batch)
    intake(rows, batch, torch.arange(len(rows)))
    intake.flush()
    described = intake.described(rows, batch).only(*OUTPUTS, "labels")
    choose(runner.settings.detectors, described, intake.head is not None)
    make_profile(runner.settings, reader, intake.marginals)
    for source in others:
        if (other := runner.first_batch(source)) is None:
            continue
        with naming(source):
            runner.read(reader, other)
    return reader


def fit_suite(runner: Runner, source: Source, task: Task | None) -> tuple[DetectorSuite, Reader]:
    """One pass over the reference data, whatever the number of detectors."""
    reader = probe_together(runner, source, task)
    intake = ReferenceIntake(runner.settings, reader)
    runner.run(source, reader, intake)
    with ranks.together():
        intake.flush()
    marginals = ranks.merged(intake.marginals, runner.device) or Marginals()
    suite = intake.suite.fit(head=intake.head, across_ranks=True).to(runner.device)
    suite.profile = make_profile(runner.settings, reader, marginals.to("cpu"))
    return suite, reader


def make_profile(
    settings: Settings, reader: Reader, marginals: Marginals
) -> CredibilityProfile | None:
    if not len(marginals.classes):
        return None
    return CredibilityProfile(marginals, settings.feature_importance, head=reader.feature_head())


def calibrate(suite: DetectorSuite, findings: Findings) -> None:
    """On the rows that are surely ID. With none, the suite stays uncalibrated."""
    table = findings.table if len(findings) else None
    if table is not None and "marked" in table:
        table = table[~table.columns["marked"]]
    if table is None or not len(table):
        warnings.warn(
            "The calibration data has no ID rows, so nothing can be flagged.", stacklevel=2
        )
        return
    if not table.columns["usable"].all():
        raise ValueError("The model gave NaN or infinite values for some calibration rows.")
    if suite.fitted.tuned and "judged" in table:
        table = table[table.columns["judged"]]
    scores = findings.scores_in(table)
    suite.calibrate_scores(scores, table.only("logits", "members", "labels", "ids"))
