"""Carrying a suite over to the same network merged, fused or quantised."""

import warnings
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from lightning_ood import distributed
from lightning_ood.data.sources import Source
from lightning_ood.detectors.catalogue import COMBINED
from lightning_ood.engine.calibration import calibrated, usable
from lightning_ood.engine.core import Engine, naming
from lightning_ood.engine.reference import provenance
from lightning_ood.engine.runtime import Runtime
from lightning_ood.engine.scoring import Fitted, score_source
from lightning_ood.functional.calibration import p_value_among
from lightning_ood.model.batches import last_key
from lightning_ood.model.binding import layout_by_hints, renamed, saved_layout
from lightning_ood.model.hints import Hints
from lightning_ood.model.hooks import submodules
from lightning_ood.model.layout import Layout
from lightning_ood.model.probes import Probes
from lightning_ood.model.reader import Reader
from lightning_ood.rows import INPUT, PROBED
from lightning_ood.suite.combine import MeanOfScores
from lightning_ood.suite.detect import Scores
from lightning_ood.suite.fit import Fit
from lightning_ood.suite.suite import DetectorSuite, fit_of, with_fit

Adapt = Callable[[Any], Any] | None


def reader_for(
    runtime: Runtime, suite: DetectorSuite, layout: Layout, hints: Hints, adapt: Adapt
) -> Reader:
    """A reader that uses the suite's saved head, as a quantised layer's weights cannot be read."""
    detectors = fit_of(suite).detectors.values()
    probes = Probes(layout, detectors, hints.extra_scores, runtime.precision)
    reader = Reader(runtime.model, layout, hints.pool, adapt, probes)
    reader.logit_head = None if layout.scale is None else fit_of(suite).head
    return reader


def adopted(engine: Engine, suite: DetectorSuite, source: Source, adapt: Adapt) -> DetectorSuite:
    """The suite for the engine's model, calibrated on `source`. Every rank must call this."""
    model, hints = engine.runtime.model, engine.options.hints
    suite = suite.to(engine.runtime.device)
    adapt = None if engine.options.forward else adapt
    reading = partial(reader_for, engine.runtime, suite, hints=hints, adapt=adapt)
    with engine.runtime.undisturbed():
        with distributed.together():
            if (layout := saved_layout(suite)) is None:
                layout = layout_by_hints(model, suite, hints)
            else:
                layout = _relocated(engine, layout, fit_of(suite), source, reading)
        layout = distributed.from_rank(layout)
        reader, fit = reading(layout), _with_views(fit_of(suite), layout)
        unjoined = MeanOfScores.of_raw_scores(fit.detectors.values(), fit.device)
        scoring = Fitted(with_fit(suite, fit._replace(combiner=unjoined)), reader)
        scored = score_source(engine, scoring, replace(source, calibrates=True))
    table = usable(scored.known, bool(fit.tempered))
    _require_recognised(fit, table.scores)
    relearn = any(_has_moved(fit, name, table.scores) for name in fit.combiner.names)
    suite = with_fit(suite, calibrated(fit, table, suite.per_class, relearn))
    suite.provenance = suite.provenance and provenance(engine, reader)
    return suite


def _relocated(
    engine: Engine, layout: Layout, fit: Fit, source: Source, reading: Callable[[Layout], Reader]
) -> Layout:
    """The layout in this model's module names, without the views and probes that it lacks."""
    modules = submodules(engine.runtime.model)

    def rename(name: str) -> str | None:
        """A module's name here. A lost ancestor of the features was a wrapper of the model."""
        found = _counterpart(modules, name)
        return "" if found is None and name in layout.route[:-1] else found

    if (batch := engine.first_batch(source)) is None:
        raise ValueError(f"{source.name!r} has no rows. Pass data that has some.")

    def keeping(views: Collection[str], probes: Collection[str]) -> Layout:
        layers = {layer for name in probes for layer in layout.probes[name]}
        return replace(
            layout,
            views={name: layout.views[name] for name in views},
            profiled=layout.profiled if layout.profiled in views else None,
            probes={name: layout.probes[name] for name in probes},
            layers={name: view for name, view in layout.layers.items() if name in layers},
        )

    def serves(probe: str) -> bool:
        """Whether a probe still works: its layers may be gone, or quantised without gradients."""
        with suppress(ValueError, RuntimeError):
            rows = engine.read(reading(renamed(keeping((), [probe]), rename)), batch)
            expected = fit.example.views_in(PROBED + probe).items()
            return all(rows.views[name].shape[1] == each.shape[1] for name, each in expected)
        return False

    def gives(name: str) -> bool:
        alone = replace(keeping([name], ()), mc_dropout=0)
        found = rename(saved := layout.views[name].module)
        # A branch that was merged into its parent no longer gives a result of its own.
        if found is None or (name != INPUT and last_key(found) != last_key(saved)):
            return False
        reader = reading(renamed(alone, rename))
        with naming(source):
            rows = reader.read(engine.forward_of(reader, batch), batch)[1]
        if rows is None or name not in fit.example.views:
            return rows is not None
        return rows.views[name].shape[1] == fit.example.views[name].shape[1]

    views, probes = [*filter(gives, layout.views)], [*filter(serves, layout.probes)]
    lost = [name for name in layout.views if name in fit.example.views and name not in views]
    if lost := lost + [name for name in layout.probes if name not in probes]:
        warnings.warn(
            f"This model does not run {lost}, so the guard does without those views. To use all "
            "of its layers, fit on it with `GuardedModel.fit`.",
            stacklevel=4,
        )
    return renamed(keeping(views, probes), rename)


def _counterpart(names: Collection[str], saved: str) -> str | None:
    """The module whose name is `saved` without some wrappers, such as `base_model.model`."""
    parts = saved.split(".")

    def places(name: str) -> list[int]:
        """Where `name`'s parts are in the saved name, from the right. Empty if any is missing."""
        left = iter(reversed(range(len(parts))))
        found = [next((n for n in left if parts[n] == part), -1) for part in name.split(".")[::-1]]
        return [] if -1 in found else found

    best = max(names, key=places)
    return best if places(best) else None


def _with_views(fit: Fit, layout: Layout) -> Fit:
    views = [*layout.views, *(PROBED + name for name in (*layout.probes, *layout.extra_scores))]
    detectors = {n: each for n, each in fit.detectors.items() if each.view in (None, *views)}
    if not detectors:
        raise ValueError("This model runs none of the layers that the suite reads.")
    kept = {name: column for view in views for name, column in fit.example.views_in(view).items()}
    return fit._replace(detectors=detectors, example=fit.example.replace(views=kept))


def _require_recognised(fit: Fit, scores: Scores) -> None:
    """Raise if most calibration rows look OOD: p-values would be valid, but detectors blind."""
    plain = fit.without_views()
    if not plain.calibration or plain.example.task.dense:
        return
    if not set(plain.combiner.names) <= set(scores):
        return
    combined = plain.combiner({name: each.to(fit.device) for name, each in scores.items()})
    ranks = p_value_among(combined[COMBINED], plain.calibration[COMBINED])
    if (share := float((ranks <= 0.05).float().mean())) > 0.5:
        raise ValueError(
            f"The suite takes {share:.0%} of `calibration_data` for OOD, so this model has other "
            "weights than it was fitted on, or the data is prepared otherwise. If both are right, "
            "fit on this model with `GuardedModel.fit`."
        )


def _has_moved(fit: Fit, name: str, scores: Scores) -> bool:
    """Whether a detector is gone, or its scores have drifted from the saved calibration."""
    if name not in fit.detectors:
        return True
    with warnings.catch_warnings(action="ignore"):  # SciPy warns of two nearly equal sets.
        return bool(fit.calibration) and bool(fit.drift_p_value(scores[name], name) < 1e-3)
