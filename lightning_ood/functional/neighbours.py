"""Exact search for the largest inner products."""

import torch
from torch import Tensor

from lightning_ood.functional.numerics import inner, tiles

_GROUP = 32


def largest_products(
    queries: Tensor, bank: Tensor, k: int, offset: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The `k` largest of `queries @ bank.T + offset` in each row, falling, and their columns."""
    found = [
        _top(inner(queries[tile], bank, offset), min(k, len(bank)))
        for tile in tiles(queries.shape[0], len(bank), budget=2**24)
    ]
    return torch.cat([values for values, _ in found]), torch.cat([index for _, index in found])


def _top(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`values.topk(k)`, but faster: only the `k` groups with the best maxima can hold the top."""
    groups = values.shape[1] // _GROUP
    if groups <= 4 * k:
        return values.topk(k)
    whole = groups * _GROUP
    best = values[:, :whole].unflatten(1, (_GROUP, groups)).amax(1).topk(k, sorted=False).indices
    members = best[:, :, None] + torch.arange(0, whole, groups, device=values.device)
    rest = torch.arange(whole, values.shape[1], device=values.device).expand(values.shape[0], -1)
    columns = torch.cat([members.flatten(1), rest], 1)
    top = values.gather(1, columns).topk(k)
    return top.values, columns.gather(1, top.indices)


def kth_distance(queries: Tensor, bank: Tensor, half_norms: Tensor, k: int) -> Tensor:
    """The distance to the `k`-th nearest row of `bank`, given minus half its squared lengths."""
    _, nearest = largest_products(queries, bank, k, half_norms)
    # The products only choose the row. Subtracting it keeps the digits that they cancel.
    return torch.linalg.vector_norm(queries - bank[nearest[:, -1]], dim=1)
