"""Exact search for the largest inner products."""

import math

import torch
from torch import Tensor

from lightning_ood.functional.numerics import inner, tiles

# Just under the size at which glibc maps fresh pages for each tile, which would double the time.
_TILE = 8_000_000


def largest_products(
    queries: Tensor, bank: Tensor, k: int, offset: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The `k` largest of `queries @ bank.T + offset` in each row, falling, and their columns."""
    found = [
        _top(inner(queries[tile], bank, offset), min(k, len(bank)))
        for tile in tiles(queries.shape[0], len(bank), _TILE)
    ]
    return torch.cat([values for values, _ in found]), torch.cat([index for _, index in found])


def _top(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`values.topk(k)`, but faster: only the `k` groups with the best maxima can hold the top."""
    size = math.isqrt(values.shape[1] // k)
    if size < 8:
        return values.topk(k)
    whole = values.shape[1] // size * size
    # Transposed, as that is how `inner` lays out a large product.
    maxima = values.T[:whole].unflatten(0, (-1, size)).amax(1).T.contiguous()
    best = maxima.topk(k, sorted=False).indices
    members = best[:, :, None] * size + torch.arange(size, device=values.device)
    rest = torch.arange(whole, values.shape[1], device=values.device).expand(values.shape[0], -1)
    columns = torch.cat([members.flatten(1), rest], 1)
    top = values.gather(1, columns).topk(k)
    return top.values, columns.gather(1, top.indices)


def kth_distance(queries: Tensor, bank: Tensor, half_norms: Tensor, k: int) -> Tensor:
    """The distance to the `k`-th nearest row of `bank`, given minus half its squared lengths."""
    _, nearest = largest_products(queries, bank, k, half_norms)
    # The products only choose the row. Subtracting it keeps the digits that they cancel.
    return torch.linalg.vector_norm(queries - bank[nearest[:, -1]], dim=1)
