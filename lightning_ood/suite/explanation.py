"""Why a row scores as it does."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from lightning_ood.detectors.catalogue import NOVELTY, SHIFT
from lightning_ood.functional.numerics import exact
from lightning_ood.functional.rarity import Rarity
from lightning_ood.suite.combine import kind_of, least_spreads
from lightning_ood.suite.fit import Fit

FEATURES = "features"


@exact()
def causes(fit: Fit, scores: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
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
