"""Setting a suite's p-values from held-out data."""

import warnings
from dataclasses import replace

import torch

from lightning_ood import distributed
from lightning_ood.checks import NotFittedError, NotHeldOutError
from lightning_ood.credibility.naming import columns_of
from lightning_ood.data.loaders import shared_indices
from lightning_ood.data.sources import Source
from lightning_ood.engine.core import Engine
from lightning_ood.engine.options import Options
from lightning_ood.engine.outliers import tuned_on
from lightning_ood.engine.results import DatasetResults, RowResults
from lightning_ood.engine.scoring import Fitted, score_source
from lightning_ood.report.report import PREDICTION
from lightning_ood.suite.fit import Fit
from lightning_ood.suite.suite import DetectorSuite, fit_of, with_columns, with_fit
from lightning_ood.suite.threshold import require_classes
from lightning_ood.suite.tuning import Tuned


def calibrate(
    engine: Engine,
    fitted: Fitted,
    source: Source | None,
    reference: Source | None = None,
    outliers: Source | None = None,
) -> Fitted:
    """Apply the options for flagging, and calibrate on the source's held-out ID rows, if any.

    With `outliers`, some of the held-out rows tune the combined score instead.
    """
    suite = _with_options(fitted.suite, engine.options)
    if source is None:
        _require_no_need(fitted.suite, suite, outliers)
        return fitted._replace(suite=suite)
    # Find overlap with the reference by index, as augmentation hides it from the hashes.
    with distributed.together():
        trained_on = shared_indices(source.loader, reference and reference.loader)
    source, fit = replace(source, calibrates=True, without=trained_on), fit_of(suite)
    spent = torch.empty(0, dtype=torch.long)
    if suite.per_class:
        require_classes(fit.example)
    if outliers is not None:
        fit, spent = tuned_on(engine, fitted.reader, fit, source, outliers)
    scored = score_source(engine, Fitted(with_fit(suite, fit), fitted.reader), source)
    with distributed.together():
        try:
            table = usable(scored.known, bool(fit.tempered))
            fit = calibrated(fit, table[~torch.isin(table.ids, spent)], suite.per_class)
        except NotHeldOutError as error:  # The suite can still score.
            warnings.warn(f"{error} Until then, nothing can be flagged.", stacklevel=2)
    whole = None if any(distributed.gathered(bool(trained_on))) else scored
    return Fitted(with_fit(suite, fit), fitted.reader, (source, whole))


def calibrated(fit: Fit, table: RowResults, per_class: bool, relearn: bool = False) -> Fit:
    predicted = table.details[PREDICTION] if per_class else None
    return fit.calibrated(table.scores, table.outputs, predicted, relearn)


def _with_options(suite: DetectorSuite, options: Options) -> DetectorSuite:
    suite = with_columns(suite, columns_of(options.reference_data))
    for name in ("alpha", "per_class", "confidence"):
        if (value := getattr(options, name)) is not None:
            setattr(suite, name, value)
    return suite


def _require_no_need(before: DetectorSuite, after: DetectorSuite, outliers: Source | None) -> None:
    """Raise if the options need calibration data, in a job that has none."""
    is_untuned = outliers is not None and not isinstance(fit_of(before).combiner, Tuned)
    if is_untuned or (before.calibration and before.per_class != after.per_class):
        raise NotFittedError(
            f"`{'tuning_data' if is_untuned else 'per_class'}` needs held-out ID data, and this "
            "job has none. Pass `calibration_data=`."
        )


def usable(results: DatasetResults, needs_labels: bool) -> RowResults:
    """The rows to calibrate on: the ID ones or, with `needs_labels`, those that have a target."""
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
