"""Fitting a suite on the model's present weights."""

import time
from collections import Counter
from collections.abc import Iterable
from copy import copy
from dataclasses import asdict
from operator import add

from lightning_ood import distributed
from lightning_ood.checks import require
from lightning_ood.credibility import CredibilityProfile
from lightning_ood.credibility.naming import columns_of
from lightning_ood.data.sources import Source
from lightning_ood.detectors import Detector
from lightning_ood.engine.blocks import Block, BlockConsumer
from lightning_ood.engine.core import Engine
from lightning_ood.engine.options import Options
from lightning_ood.engine.sample import Sample
from lightning_ood.engine.scoring import Fitted
from lightning_ood.fits.origin import left_out
from lightning_ood.model.reader import Reader
from lightning_ood.model.weights import fingerprint
from lightning_ood.rows import INPUT, PROBED
from lightning_ood.statistics.marginals import Marginals
from lightning_ood.statistics.reference import Reference
from lightning_ood.statistics.seen import of_sample
from lightning_ood.suite.combine import DEFAULT_RULE, as_combiner
from lightning_ood.suite.fitting import Recipe, add_rows, fit_reference
from lightning_ood.suite.schema import Provenance
from lightning_ood.suite.suite import DetectorSuite, with_fit
from lightning_ood.tasks.embedding import Embedding


class ReferencePass(BlockConsumer):
    """Fills the detectors' statistics, and the moments for the credibility profile."""

    hashes = True

    def __init__(self, options: Options, reader: Reader) -> None:
        super().__init__(options, reader)
        self.reference: Reference | None = None
        self.marginals = Marginals()
        given = reader.layout.views.get(INPUT)
        rule = as_combiner(options.combiner or DEFAULT_RULE)
        detectors, layer = options.detectors, options.hints.layer
        if detectors and layer and self.task.dense:  # A dense task reads `layer` as a view.
            detectors = [_viewing(each, layer) for each in detectors]
        leads = given is not None and given.leads
        self.recipe = Recipe(detectors, rule, leads, tuple(reader.layout.extra_scores))
        self.class_counts = Counter[int]()
        self.rightly_classified = 0

    def _take(self, block: Block) -> None:
        if block.targets is not None:
            block.targets.require_usual(self.task.name)
        if not len(rows := self.task.reference_rows(block.rows, block.targets)):
            return
        require(
            rows.finite.all(),
            "The model gave NaN or infinite values for some reference rows. Remove those rows; if "
            "it is all of them, training diverged.",
        )
        for name in (*self.reader.layout.probes, *self.reader.layout.extra_scores):
            for view in rows.views_in(PROBED + name).values():
                require(view.isfinite().all(), f"{name!r} is not finite on some reference rows.")
        if "labels" in rows:
            self.class_counts.update(rows.labels.tolist())
        head, views = self.reader.logit_head, rows.views
        if self.options.hints.views is not None and INPUT not in self.options.hints.views:
            # The input may have been read for the profile alone.
            views = {name: each for name, each in views.items() if name != INPUT}
        self.reference = add_rows(self.reference, self.recipe, rows.replace(views=views), head)
        if "features" in (profiled := rows.view(self.reader.layout.profiled)):
            classes = None
            if self.task.softmax:
                predicted = rows.with_logits(head).predicted
                classes = rows.labels if "labels" in rows else predicted
                self.rightly_classified += int((classes == predicted).sum())
            self.marginals.add(profiled.features, classes)


def _viewing(detector: Detector, view: str) -> Detector:
    detector = copy(detector)
    detector.view = detector.view or (view if "features" in detector.needs else None)
    return detector


def fit_on(engine: Engine, source: Source, reader: Reader) -> Fitted:
    """One pass over a sample of the reference data, whatever the number of detectors."""
    options, device = engine.options, engine.runtime.device
    consumer = ReferencePass(options, reader)
    share_read = Sample(engine, source, consumer).read()
    marginals = distributed.merged(consumer.marginals, device) or Marginals()
    right = distributed.reduced(consumer.rightly_classified, add)
    if not (options.hints.task or options.hints.head) and _are_no_logits(reader, marginals, right):
        if options.detectors is None:
            return fit_on(engine, source, engine.probe_source(source, Embedding.name))
        reader.layout.targets_agree = False
    rule = consumer.recipe.rule
    suite = DetectorSuite(
        options.detectors, alpha=options.alpha or 0.05, task=reader.task.name, combiner=rule
    )
    suite.profile = make_profile(options, reader, marginals.to("cpu"))
    fitted = fit_reference(consumer.reference, consumer.recipe, reader.logit_head)
    fitted = fitted._replace(seen=of_sample(fitted.seen, share_read))
    return Fitted(with_fit(suite, fitted.to(device)), reader)


def _are_no_logits(reader: Reader, marginals: Marginals, right: int) -> bool:
    """Whether a supposed classifier has far more outputs than classes, and is seldom right.

    Its output is then an embedding, which one batch could not show while the model was untrained.
    """
    if not reader.task.softmax or not len(marginals.classes):
        return False
    is_wide = reader.layout.outputs >= max(12, 1.5 * (int(marginals.classes[-1]) + 1))
    return is_wide and right < 0.3 * int(marginals.counts.sum())


def provenance(
    engine: Engine, reader: Reader, token: str = "", trained: bool = False, data: Iterable[str] = ()
) -> Provenance:
    return {
        "layout": asdict(reader.layout),
        "weights": fingerprint(reader.model, castable=True),
        "token": token,
        "trained": trained,
        "time": time.time(),
        "left_out": left_out(engine.options),
        "data": list(data),
    }


def make_profile(
    options: Options, reader: Reader, marginals: Marginals
) -> CredibilityProfile | None:
    if not len(marginals.classes):
        return None
    head = None if reader.layout.profiled else reader.feature_head()
    names = columns_of(options.reference_data) if reader.layout.profiled else None
    names = names if names and len(names) == marginals.means.shape[1] else None
    return CredibilityProfile(marginals, options.feature_importance, head=head, feature_names=names)
