"""The changes that the monitor bets on.

P-values are binned into equal cells, one for each value that a calibration set can give.
"""

import numpy as np
import torch
from torch.special import ndtr, ndtri

CHANGES = (
    *((1.0, shift) for shift in (0.1, 0.2, 0.4, 0.7, 1.2, 2.0, 3.5)),
    *((0.3, shift) for shift in (1.5, 3.0)),
    *((0.1, shift) for shift in (2.0, 3.5)),
    *((share, 3.5) for share in (0.03, 0.01)),
)
"""Each change as (share of rows that move, shift in standard deviations of a normal score)."""


def cells_of(p_values: np.ndarray, cells: int) -> np.ndarray:
    # The slack keeps a p-value in its cell when float32 has rounded it up.
    return np.maximum(np.ceil(p_values * (cells * (1 - 2e-7))).astype(np.intp) - 1, 0)


def payoffs(cells: int) -> np.ndarray:
    """`[cells, changes]`: how much likelier each change makes each cell. Columns average 1."""
    share, shift = torch.tensor(CHANGES, dtype=torch.float64).T
    edges = ndtri(torch.arange(cells + 1, dtype=torch.float64) / cells)
    moved = ndtr(edges[:, None] + shift).diff(dim=0) * cells
    return (1 - share + share * moved).clamp_min(1e-12).numpy()


def normal_scores(cells: int) -> np.ndarray:
    """The standard normal quantile at the middle of each cell."""
    return ndtri((torch.arange(cells, dtype=torch.float64) + 0.5) / cells).numpy()
