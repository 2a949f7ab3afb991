"""Which detectors a suite has when the user names none. `docs/default.md` gives the reasons."""

from collections.abc import Collection

from lightning_ood.detectors import (
    KNN,
    Detector,
    FeatureNorm,
    MahalanobisPlusPlus,
    MutualInformation,
    Perplexity,
)
from lightning_ood.detectors.catalogue import resolve
from lightning_ood.rows import INPUT, PERPLEXITY, PROBED, TABLE_COLUMNS, Rows
from lightning_ood.statistics.sampling import SMALL_BANK

# The influences of shift detectors, relative to 1 for a novelty detector.
_LEADING, _SUPPORTING, _GROSS_ONLY = 10.0, 0.3, 0.01


def default_detectors(rows: Rows, available: Collection[str], input_leads: bool) -> list[Detector]:
    """The task's novelty detectors, and then a shift detector for each view.

    Args:
        input_leads: The input is a few measurements, which say more than the network keeps of them.
    """
    rows = rows.replace(views={n: x for n, x in rows.views.items() if not n.startswith(PROBED)})
    novelty = rows.task.default_detectors(available)
    stages = [each for each in rows.views if each not in (INPUT, PERPLEXITY)]
    usable = [each for each in (*novelty, MutualInformation()) if not each.lacks(available)]
    usable += rows.task.view_detectors(stages)
    shift: list[Detector] = []
    if "features" in rows and "logits" in available:
        # Other detectors see only directions, or mistake huge activations for confidence.
        shift.append(FeatureNorm(influence=_GROSS_ONLY, evidence="shift"))
    elif "features" in rows and rows.task.has_logits:
        is_table = rows.features.shape[1] <= TABLE_COLUMNS and not rows.views
        shift.append(_nearest_row("shift_features", None, _LEADING if is_table else _GROSS_ONLY))
    if PERPLEXITY in rows.views:
        # Fluent text on another subject is no more perplexing, so only the tail tells anything.
        usable.append(Perplexity(tail_only=True))
    for view in (each for each in rows.views if each != PERPLEXITY):
        name = f"shift_{view}"
        shift.append(
            _nearest_row(name, view, _LEADING if input_leads else _SUPPORTING)
            if view == INPUT
            else MahalanobisPlusPlus(0.01, name=name, view=view, influence=_SUPPORTING)
        )
    return resolve((usable or novelty) + shift)


def _nearest_row(name: str, view: str | None, influence: float) -> Detector:
    return KNN(
        normalize=False,
        whiten=True,
        bank_size=SMALL_BANK,
        name=name,
        view=view,
        evidence="shift",
        influence=influence,
    )
