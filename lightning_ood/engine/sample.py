"""Reading no more of the reference than a fit needs. `docs/checkpoints.md` gives the figures."""

import math
import random
import sys
from collections import Counter
from dataclasses import replace
from operator import add
from typing import Any, Protocol

import torch
from torch import Tensor

from lightning_ood import distributed
from lightning_ood.data import loaders
from lightning_ood.data.lottery import Lottery
from lightning_ood.data.shares import Share, from_stream, is_shared, limited, seed_for
from lightning_ood.data.sources import Source
from lightning_ood.detectors import Detector
from lightning_ood.engine.blocks import Block
from lightning_ood.engine.core import Engine, naming
from lightning_ood.engine.sweep import sweep, transferred, walk
from lightning_ood.model.reader import Reader
from lightning_ood.rows import Rows
from lightning_ood.statistics import FeatureBank, Moments
from lightning_ood.statistics.sampling import ROWS_A_CLASS
from lightning_ood.tasks.targets import as_targets

# Sample sizes as (rows in all, rows per class, rows per feature). The largest count applies.
SOUND = 4096, 20, 4
AMPLE = 50_000, 100, 32

_LEAST_SEARCHED = 100_000
_LONGEST_ROUND = 2**18
_SECOND_PASS = 2**32  # The first id of the second pass's rows, if they have no indices.


class Consumer(Protocol):
    reader: Reader
    class_counts: Counter[int]

    def __call__(self, rows: Rows, batch: Any, ids: Tensor) -> None: ...

    def block_of(self, rows: Rows, batch: Any) -> Block: ...

    def flush(self) -> None: ...


def sample_size(width: int, classes: int, trained: int | None, detectors: list[Detector]) -> int:
    """The rows to fit on: as many as training saw, within the bounds `SOUND` and `AMPLE`."""
    statistics = [each for detector in detectors for each in detector.statistics().values()]
    if any(isinstance(each, Moments) and each.spread == "class" for each in statistics):
        width *= max(1, classes)
    sound, ample = (max(rows, a * classes, b * width) for rows, a, b in (SOUND, AMPLE))
    ample = max([ample, *(each.size for each in statistics if isinstance(each, FeatureBank))])
    return min(ample, max(sound, trained or ample))


class Sample:
    """Gives a consumer a uniform sample of a source, and further rows of any rare class."""

    def __init__(self, engine: Engine, source: Source, consumer: Consumer) -> None:
        self.engine, self.source, self.consumer = engine, source, consumer
        self.reader, most = consumer.reader, engine.options.max_reference_rows
        self.requested = None if most is None or most == "all" else int(most)
        self.classes = max(2, self.reader.layout.outputs) if self.reader.task.softmax else 0
        self.width, self.batch_rows, self.trained = 0, 1, source.trained_rows

    def read(self) -> float:
        """Feed the consumer, and return the share read of the rows that training may have seen."""
        source = self.source
        if self.engine.options.max_reference_rows == "all":
            self._sweep(None)
            return 1.0
        shared = is_shared(source)
        if loaders.is_indexed(source.loader):
            return self._read_indexed(Lottery(source, shared))
        return self._read_stream(shared)

    def _sweep(self, share: Share | None) -> None:
        sweep(self.engine, self.source, self.reader, self.consumer, share)
        with distributed.together():
            self.consumer.flush()

    def _measure(self) -> None:
        """Measure the widest column and the batch size on one batch."""
        engine, source, sizes = self.engine, self.source, None
        with distributed.together():
            if (batch := engine.first_batch(source)) is not None:
                with naming(source):
                    rows = engine.read(self.reader, batch)
                widths = [rows.features.shape[1]] if "features" in rows else []
                widths += [each.shape[1] for each in rows.views.values()]
                sizes = max(widths, default=0), max(1, len(rows))
        self.width, self.batch_rows = distributed.reduced(sizes, max) or (0, 1)
        if self.trained is None and source.stream_limit:
            self.trained = source.stream_limit * self.batch_rows * distributed.world_size()

    def _size(self) -> int:
        detectors = self.engine.options.detectors or []
        return self.requested or sample_size(self.width, self.classes, self.trained, detectors)

    def quota(self) -> int:
        """The least rows wanted of each class. All quotas together take at most a fifth."""
        return max(1, min(ROWS_A_CLASS, self._size() // 5 // max(1, self.classes)))

    def labels(self, batch: Any) -> list[int | None]:
        """Each row's label, found without running the model. Empty if the batch has none."""
        reader, batch = self.reader, transferred(self.engine, self.source, batch)
        get_labels = self.engine.options.get_labels
        if not reader.task.labelled or (found := reader.find_targets(batch, get_labels)) is None:
            return []
        rows = Rows(reader.task, logits=torch.empty(len(as_targets(found)), 0))
        targets = self.consumer.block_of(rows, batch).targets
        assert targets is not None
        pairs = zip(targets.values.tolist(), targets.judged.tolist(), strict=True)
        return [label if judged else None for label, judged in pairs]

    # Data with indices

    def _read_indexed(self, lottery: Lottery) -> float:
        """Read a uniform sample, and then a second one that favours the rows of rare classes."""
        if lottery.is_batched or lottery.total > (self.requested or SOUND[0]):
            self._measure()
        item_rows = self.batch_rows if lottery.is_batched else 1
        count = max(1, self._size() // item_rows)
        if lottery.total <= count:
            self._sweep(lottery.share())
            return 1.0
        first = lottery.draw(count - count // 5 if self.reader.task.labelled else count)
        self._sweep(lottery.share(first))
        counts = distributed.reduced(self.consumer.class_counts.copy(), add)
        self.classes = self.classes or len(counts)  # An encoder's classes are known only now.
        count = max(count, self._size() // item_rows)
        if room := count - len(first):
            reach = lottery.total
            if self.trained is not None:
                reach = max(self.trained, _LEAST_SEARCHED) // item_rows
            quota = self.quota()
            if counts.total() < len(first) * item_rows / 2:  # Most rows have no usable label.
                quota = max(quota, room * item_rows // max(1, self.classes))
            rare = self._rare(lottery, first[-1], counts, quota, reach - len(first))
            usual = lottery.draw(room, first[-1])
            rest = torch.cat([rare, usual[~torch.isin(usual, rare)]])[:room]
            self._sweep(lottery.share(rest, _SECOND_PASS))
        return min(1.0, count / min(lottery.total, (self.trained or math.inf) / item_rows))

    def _rare(
        self, lottery: Lottery, last: Tensor, counts: Counter[int], quota: int, reach: int
    ) -> Tensor:
        """The ids of further rows of classes below the quota. It loads rows, but runs no model."""
        rare, length = list[int](), 1024

        def may_lack() -> bool:
            """Whether a class may be below the quota. Only a classifier's classes are known."""
            known = self.reader.task.softmax
            return not known or any(counts[label] < quota for label in range(self.classes))

        while counts and reach > 0 and may_lack():
            if not len(ids := lottery.draw(min(length, reach), last)):
                break
            found = self._labelled(lottery, ids, counts, quota)
            for item in ids.tolist():
                if any(counts[label] < quota for label in found.get(item, ())):
                    counts.update(found[item])
                    rare.append(item)
            last, reach, length = ids[-1], reach - len(ids), min(4 * length, _LONGEST_ROUND)
        return torch.tensor(rare, dtype=torch.long)

    def _labelled(
        self, lottery: Lottery, ids: Tensor, counts: Counter[int], quota: int
    ) -> dict[int, list[int]]:
        """The labels still below the quota in each of these items, gathered from all ranks."""
        found: dict[int, list[int]] = {}

        def note(batch: Any, items: Tensor) -> None:
            labels = self.labels(batch)
            ids = items.tolist() * (len(labels) if len(items) == 1 else 1)
            if len(ids) == len(labels):  # A collate function may drop rows, or add some.
                for item, label in zip(ids, labels, strict=True):
                    if label is not None and counts[label] < quota:
                        found.setdefault(item, []).append(label)

        walk(self.engine, self.source, lottery.items(ids), note)
        return distributed.reduced(found, dict.__or__)

    # Streams, which can be sampled only by the batch

    def _read_stream(self, shared: bool) -> float:
        source, most = self.source, self.engine.options.max_stream_rows
        length = loaders.length_of(source.loader)
        if distributed.on_all(length is None) and self.requested is None:
            self._sweep(Share(from_stream(source, shared, most)))
            return 1.0
        self._measure()
        ranks = 1 if shared else distributed.world_size()
        room = max(1, self._size() // self.batch_rows // ranks)
        left = limited(length or source.stream_limit or sys.maxsize, source.limit)
        if length is None or source.stream_limit:  # Training saw only the stream's start.
            left = min(left, max(room, source.stream_limit or 0))
        if self.requested is None:  # A rank's shard may report the whole length, and end early.
            room *= ranks
        chooser = _Chooser(self, left, room)
        batches = from_stream(
            replace(source, limit=left), shared, most, chooser if room < left else None
        )
        self._sweep(Share(batches))
        counts = torch.tensor([chooser.kept, chooser.loaded])
        kept, loaded = distributed.reduced(counts, add).tolist()
        return kept / loaded if loaded else 1.0


class _Chooser:
    """Picks `room` of the next `left` batches uniformly, and any batch with a rare class."""

    def __init__(self, sample: Sample, left: int, room: int) -> None:
        self.sample, self.left, self.room = sample, left, room
        self.kept = self.loaded = 0
        self.counts, self.quota = Counter[int](), sample.quota()
        self.lots = random.Random(seed_for(sample.source))

    def __call__(self, batch: Any) -> bool:
        labels = [label for label in self.sample.labels(batch) if label is not None]
        is_drawn = self.lots.random() * (self.left - self.loaded) < self.room - self.kept
        self.loaded += 1
        if not is_drawn and all(self.counts[label] >= self.quota for label in labels):
            return False
        self.counts.update(labels)
        self.kept += 1
        return True
