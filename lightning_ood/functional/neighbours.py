"""Exact search for the largest inner products."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_ood.functional.numerics import inner, squared_length, tiles
from lightning_ood.private import is_exporting

# Just under the size at which glibc maps fresh pages for each tile, which would double the time.
_TILE = 8_000_000
_GROUP = 32
# Computing one chosen pair's product costs as much as this many pairs within a matrix product.
_PAIR_COST = 128
# Below this many multiplications, the plain product is faster than the many steps of pruning.
_LEAST_PRUNED = 2**24


class Index(NamedTuple):
    """Finds the largest of `query @ point + offset` over the points.

    Real features vary along few axes. A row's sketch is its coordinates on those axes, and the
    length of the remainder. By Cauchy-Schwarz the product of two sketches is an upper bound on that
    of their rows, so this cheap product rules out nearly every point, and never a true result.
    """

    points: Tensor
    offsets: Tensor
    sketch: Sequence[Tensor] = ()
    """The orthonormal axes and the points' sketches, or empty where pruning would save no time."""

    def best_sketch(self, k: int) -> Sequence[Tensor]:
        """The fastest sketch for a top-`k` search, if any helps. Points must be in random order."""
        (count, width), points = self.points.shape, self.points
        if count * width < 2**22 or width < 64 or count < 8 * _PAIR_COST * (k + 1):
            return ()
        trial, sample = points[-32:], slice(-4128, -32)
        floors = self._plain(trial, k + 1)[0][:, -1:]  # Each trial point also finds itself.
        widest = min(width // 4, 512)
        axes = _main_axes(points[:4096], widest - 2)

        def cost(axes: Tensor) -> float:
            """The cost relative to a plain search. OOD rows leave about twice as many survivors."""
            bounds = _bounds(trial, axes, _sketches(points[sample], axes, self.offsets[sample]))
            survivors = 2 * float((bounds >= floors).float().mean())
            return (len(axes) + 32) / width + _PAIR_COST * survivors

        costs = {size - 2: cost(axes[: size - 2]) for size in (widest, widest // 2, widest // 4)}
        size = min(costs, key=costs.__getitem__)
        if not costs[size] < 0.6:
            return ()
        return [axes[:size], _sketches(points, axes[:size], self.offsets, -count % _GROUP)]

    def search(self, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Each query's `k` largest values in falling order, and the positions of their points."""
        k = min(k, len(self.points))
        # The number of survivors depends on the data, which would force a GPU sync or break export.
        prunes = bool(self.sketch) and queries.is_cpu and not is_exporting()
        prunes = prunes and queries.shape[0] * self.points.numel() > _LEAST_PRUNED
        found = []
        for tile in tiles(queries.shape[0], len(self.points), _TILE):
            pruned = self._pruned(queries[tile], k) if prunes else None
            prunes = pruned is not None  # Rows that defeat the bounds tend to come together.
            found.append(pruned or self._plain(queries[tile], k))
        if len(found) == 1:
            return found[0]
        return torch.cat([values for values, _ in found]), torch.cat([at for _, at in found])

    def _plain(self, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
        return _top(inner(queries, self.points, self.offsets), k)

    def _pruned(self, queries: Tensor, k: int) -> tuple[Tensor, Tensor] | None:
        """Search by pruning groups, then single points. None if the bounds rule out too few."""
        groups = _bounds(queries, *self.sketch).T.unflatten(0, (-1, _GROUP))
        maxima, groups = groups.amax(1).T.contiguous(), groups.permute(2, 0, 1)
        bounds, likely = _top(maxima, 2 * k + 1)
        if not bounds.isfinite().all():
            return None
        # The k-th best value among any subset of points is a lower bound on the k-th best of all.
        each = torch.arange(len(queries))[:, None]
        points = likely * _GROUP + groups[each, likely].argmax(2)
        values = self._values(queries, each.expand_as(points), points)
        floors = values.minimum(bounds).topk(k).values[:, -1:]

        affordable = groups.numel() // _PAIR_COST
        asked, group = (maxima >= floors).nonzero().unbind(1)
        if len(asked) > affordable:
            return None
        pair, member = (groups[asked, group] >= floors[asked]).nonzero().unbind(1)
        if len(pair) > affordable:
            return None
        asked, points = asked[pair], group[pair] * _GROUP + member

        # Each query's survivors fill a row of a table, from the left.
        starts = torch.searchsorted(asked, each)
        places = torch.arange(len(asked)) - starts[asked, 0]
        table = floors.new_full((len(queries), int(places.max()) + 1), -torch.inf)
        table[asked, places] = self._values(queries, asked, points)
        top = table.topk(k)
        return top.values, points[starts + top.indices]

    def _values(self, queries: Tensor, asked: Tensor, points: Tensor) -> Tensor:
        """The exact values of chosen pairs, given the positions of their queries and points."""
        step = max(1, 2**18 // queries.shape[1])
        pairs = zip(asked.flatten().split(step), points.flatten().split(step), strict=True)
        products = [
            self.points.index_select(0, point).mul_(queries.index_select(0, query)).sum(1)
            for query, point in pairs
        ]
        return torch.cat(products).view(points.shape) + self.offsets[points]


def _main_axes(rows: Tensor, count: int) -> Tensor:
    """Rough principal axes, by subspace iteration. Any orthonormal axes keep the search exact."""
    axes, columns = rows[:count], rows.T.contiguous()
    for _ in range(2):
        axes = torch.linalg.qr(inner(columns, inner(axes, rows))).Q.T.contiguous()
    return axes


def _sketches(rows: Tensor, axes: Tensor, last: Tensor, padding: int = 0) -> Tensor:
    """Each row's coordinates, remainder's length and `last`. Padding rows get a bound of -inf."""
    coordinates = inner(rows, axes)
    # The margin is far above the rounding of this difference, and of the sketches' product.
    missed = (1 + 1e-4) * squared_length(rows) - squared_length(coordinates)
    sketches = pad(coordinates, (0, 2, 0, padding))
    sketches[: len(rows), -2], sketches[: len(rows), -1] = missed.clamp_min(0).sqrt(), last
    sketches[len(rows) :, -1] = -torch.inf
    return sketches


def _bounds(queries: Tensor, axes: Tensor, sketches: Tensor) -> Tensor:
    ones = queries.new_ones(len(queries))  # In the product, this 1 multiplies a point's offset.
    return inner(_sketches(queries, axes, ones), sketches)


def _top(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`values.topk(k)`, but faster: only the `k` groups with the best maxima can hold the top."""
    if torch.compiler.is_compiling() or values.numel() < 2**14:
        return values.topk(k)
    if (size := math.isqrt(values.shape[1] // k)) < 8:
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
