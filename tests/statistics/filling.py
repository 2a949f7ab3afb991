"""Statistics filled the hard way."""

import torch


def filled(make, rows, shards=3, size=37):
    """Shuffled, sharded, batched and merged."""
    parts = [make() for _ in range(shards)]
    for part, shard in zip(parts, torch.randperm(len(rows)).chunk(shards), strict=True):
        for batch in shard.split(size):
            part.update(rows[batch])
    total = make()
    for part in parts:
        total.merge(part)
    return total
