"""What one batch shows before any fit: how to read the model, and mistakes in the set-up."""

from dataclasses import replace
from typing import Any

import torch

from lightning_ood.data.sources import Source
from lightning_ood.engine.core import Engine, naming
from lightning_ood.engine.reference import ReferencePass, make_profile
from lightning_ood.engine.savable import require_savable
from lightning_ood.model.reader import Reader
from lightning_ood.suite.fitting import choose
from lightning_ood.suite.suite import DetectorSuite, fit_of
from lightning_ood.suite.threshold import require_classes


def reader_by_hand(engine: Engine, suite: DetectorSuite, source: Source) -> Reader:
    """A reader for a suite that was fitted on bare features, and so has no saved layout."""
    example, options = fit_of(suite).example, engine.options
    if options.hints.extra_scores:
        raise ValueError("A suite that was fitted by hand has no `extra_scores`. Leave them out.")
    hints = replace(options.hints, views=[], profile_width=0, probing=())
    engine = replace(engine, options=replace(options, hints=hints))
    return engine.probe_source(source, suite.task if "logits" in example else None)


def rehearse(engine: Engine, batch: Any, others: list[Source]) -> Reader:
    """Go through a fit on one batch, so that a mistake in the set-up shows now."""
    reader = engine.probe(batch)
    consumer, rows = ReferencePass(engine.options, reader), engine.read(reader, batch)
    consumer(rows, batch, torch.arange(len(rows)))
    consumer.flush()
    labelled = consumer.block_of(rows, batch).rows
    choose(consumer.recipe, labelled, reader.logit_head is not None)
    if engine.options.per_class:
        require_classes(rows.with_logits(reader.logit_head))
    make_profile(engine.options, reader, consumer.marginals)
    for source in others:
        if (other := engine.first_batch(source)) is not None:
            with naming(source):
                engine.read(reader, other)
    require_savable(consumer.recipe, labelled, reader.logit_head)
    engine.tell_of(reader.layout)
    return reader
