"""From a sample's keys back to its rows' ids."""

from torch import Tensor


def ids_of(keys: Tensor) -> Tensor | None:
    """The inverse of `scramble`. None for keys that were made from values, which give no index."""
    for shift, factor in ((31, 1), (27, -7723592293110705685), (30, -4658895280553007687)):
        keys = keys * ((pow(factor, -1, 2**64) + 2**63) % 2**64 - 2**63)
        for step in (shift, 2 * shift):
            keys = keys ^ ((keys >> step) & (2 ** (64 - step) - 1))
    ids = keys + 7046029254386353131
    return ids if ((ids >= 0) & (ids < 2**48)).all() else None
