"""Setting a suite's p-values from held-out data."""

import warnings
from dataclasses import replace

from lightning_ood import distributed
from lightning_ood.checks import NotHeldOutError
from lightning_ood.engine.data import Source
from lightning_ood.engine.loaders import shared_indices
from lightning_ood.engine.passes import Engine
from lightning_ood.engine.results import DatasetResults, RowResults
from lightning_ood.engine.scoring import Fitted, score_source
from lightning_ood.suite.suite import fit_of, with_fit


def calibrate(
    engine: Engine, fitted: Fitted, source: Source | None, reference: Source | None = None
) -> Fitted:
    """On the source's rows that are surely ID and held out. With none, the suite stays as it is."""
    if source is None:
        return fitted
    with distributed.together():  # Augmentation hides these from the hashes.
        trained_on = shared_indices(source.loader, reference and reference.loader)
    source = replace(source, calibrates=True, without=trained_on)
    scored, fit = score_source(engine, fitted, source), fit_of(fitted.suite)
    with distributed.together():
        try:
            table = usable(scored.known, bool(fit.tuned))
            fit = fit.calibrated(table.scores, table.outputs)
        except NotHeldOutError as error:  # The scores are still good.
            warnings.warn(f"{error} Until then, nothing can be flagged.", stacklevel=2)
    whole = None if any(distributed.gathered(bool(trained_on))) else scored
    return Fitted(with_fit(fitted.suite, fit), fitted.reader, (source, whole))


def usable(results: DatasetResults, needs_labels: bool) -> RowResults:
    table = results.table if len(results) else None
    if table is not None and table.targets is not None:
        table = table[table.targets.judged if needs_labels else ~table.targets.unknown]
    if table is None or not len(table):
        raise NotHeldOutError(
            "The calibration data has no ID rows that are held out of the reference. Pass some."
        )
    if not table.finite.all():
        raise ValueError("The model gave NaN or infinite values for some calibration rows.")
    return table
