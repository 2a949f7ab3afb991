"""Drawing rows of an indexed loader in an order that depends on neither batches nor ranks."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_ood import distributed
from lightning_ood.data import loaders
from lightning_ood.data.loaders import Selection
from lightning_ood.data.shares import Share, from_selection, in_turn, own_part, selected
from lightning_ood.data.sources import Source
from lightning_ood.statistics.sampling import scramble

_TOO_MANY, _PLENTY = 2**28, 2**22


class Lottery:
    """Draws rows in the order of their keys, the hashes of their ids by which banks sample too.

    A bank therefore holds the same rows as it would after a full pass. Memory grows with the
    number of rows drawn. Every rank must make the same calls.

    Attributes:
        total: The number of items on all ranks together.
        is_batched: Whether each item of the dataset is a whole batch, and not a row.
    """

    def __init__(self, source: Source, shared: bool) -> None:
        self._source, self._shared = source, shared
        self._selection = selected(source, shared)
        indices = self._selection.indices()
        self.is_batched = distributed.on_all(
            source.loader.batch_sampler is None and not self._selection.is_grouped
        )
        self.total = len(indices) if shared else distributed.reduced(len(indices), int.__add__)
        # Indices that are not integers are numbered by their position.
        self._names = indices if isinstance(indices, list) else []
        self._places = {name: place for place, name in enumerate(self._names)}
        self._numbers = range(len(indices)) if self._names else indices
        if len(indices) > _TOO_MANY:  # A length that stands for "endless" would take hours to hash.
            places = (scramble(torch.arange(_PLENTY)) % len(indices)).unique()
            self._numbers = loaders.taken(self._numbers, places.numpy())

    def draw(self, count: int, after: Tensor | None = None) -> Tensor:
        """The ids of the first `count` rows, or of the next ones `after` the row with that id."""

        def first(*parts: Tensor) -> Tensor:
            ids = torch.cat(parts)
            return ids[scramble(ids).argsort()[:count]]

        drawn = torch.empty(0, dtype=torch.long)
        for chunk in loaders.chunks(self._numbers):
            ids = self._ids(loaders.as_array(chunk))
            keys = scramble(ids)
            wanted = torch.ones_like(ids).bool() if after is None else keys > scramble(after)
            if len(drawn) == count:
                wanted &= keys < scramble(drawn[-1])
            drawn = first(drawn, ids[wanted])
        return drawn if self._shared else distributed.reduced(drawn, first)

    def share(self, ids: Tensor | None = None, start: int = 0) -> Share:
        """This rank's share of the rows with these ids, or of all rows."""
        selection = self._selection if ids is None else self._only(ids)
        return from_selection(self._source, self._shared, selection, start)

    def items(self, ids: Tensor) -> Share:
        """Like `share`, but with one id for each dataset item, however many rows it gives."""
        own = own_part(self._only(ids), self._shared)

        def batches() -> Iterator[tuple[Any, Tensor]]:
            for batch, indices in own.batches():
                indices = indices if isinstance(indices, list) else [indices]
                yield batch, self._ids(np.array([self._places.get(i, i) for i in indices]))

        return Share(batches(), own.length)

    def _ids(self, numbers: np.ndarray) -> Tensor:
        return torch.tensor(numbers) if self._shared else in_turn(torch.tensor(numbers))

    def _only(self, ids: Tensor) -> Selection:
        if not self._shared:
            world = distributed.world_size()
            ids = ids[ids % world == distributed.rank()] // world
        numbers = np.sort(ids.numpy())
        return self._selection.only(loaders.taken(self._names, numbers) if self._names else numbers)
