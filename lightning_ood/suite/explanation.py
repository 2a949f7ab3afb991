"""Why a row scores as it does."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from lightning_ood.detectors import KNN
from lightning_ood.detectors.catalogue import NOVELTY, SHIFT
from lightning_ood.functional.numerics import exact
from lightning_ood.functional.rarity import Rarity
from lightning_ood.rows import INPUT, Rows
from lightning_ood.statistics.base import moved
from lightning_ood.suite.combine import kind_of, least_spreads
from lightning_ood.suite.fit import INPUT_ARGUMENT, Fit

FEATURES, COLUMN = "features", "column"


def explanation(
    fit: Fit, scores: Mapping[str, Tensor], found: Mapping[str, Tensor]
) -> dict[str, np.ndarray]:
    """Table columns that explain rows: `cause`, `view`, and what is `found`, as by `compared`."""
    columns = _causes(fit, scores) if fit.calibration else {}
    columns |= {name: each.cpu().numpy() for name, each in found.items()}
    if COLUMN in columns and (names := fit.names.get(INPUT_ARGUMENT)):
        columns[COLUMN] = np.array(names, object)[columns[COLUMN]]
    return columns


@exact()
def compared(fit: Fit, rows: Rows, is_table: bool) -> dict[str, Tensor]:
    """Each row's nearest stored reference row and, for a table, the column most to blame."""
    banks = [each for each in fit.detectors.values() if isinstance(each, KNN)]
    if not banks:
        return {}
    bank = min(banks, key=lambda each: each.view != (INPUT if is_table else None))
    own = rows.outputs().to(fit.device, fit.example.dtype).view(bank.view)
    if "features" not in own:
        return {}
    found = {}
    if is_table and bank.view == INPUT:
        found[COLUMN] = bank.blame(own).argmax(1)
    if bank.ids is not None:
        found["neighbour"] = bank.ids[bank.nearest(own)]
    return moved(found, rows.device)


@exact()
def _causes(fit: Fit, scores: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    """Each row's `cause`, the larger part of `combined`, and the `view` that shows it most."""
    counted = [fit.detectors[name] for name in fit.combiner.names]
    usual = torch.stack([fit.calibration_of(each.name) for each in counted]).double()
    found = torch.stack([scores[each.name] for each in counted]).to(usual)
    evidence = Rarity.fit(usual, least_spreads(counted, usual)).evidence(found, heavy_tail=True)
    weights = usual.new_tensor([[each.influence or 1] for each in counted]).log()
    evidence, kinds = evidence + weights, np.array([kind_of(each) for each in counted], object)
    if SHIFT in scores:
        of_shift = torch.tensor(kinds == SHIFT, device=fit.device)
        lead = weights[of_shift].max() - weights[~of_shift].max()
        is_shift = scores[SHIFT].to(usual) + lead >= scores[NOVELTY].to(usual)
        evidence = evidence.where(of_shift[:, None] == is_shift, -torch.inf)
    strongest = evidence.argmax(0).cpu().numpy()
    views = np.array([each.view or FEATURES for each in counted], object)
    return {"cause": kinds[strongest], "view": views[strongest]}
