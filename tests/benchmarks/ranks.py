"""The bytes that a rank sends, receives and holds to merge statistics of ImageNet's size.

    python -m tests.benchmarks.ranks [RANKS ...]

Real processes over gloo count the tensors that they hand to torch. Each has full statistics, which
is the worst case. A model of the two trees must agree with every rank's count, and then gives the
figures up to 1,024 ranks. It needs Linux, and 1.5 GB of memory for each process.
"""

import os
import pickle
import re
import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from lightning_ood import OODAUROC, distributed
from lightning_ood.engine.results import DatasetResults
from lightning_ood.rows import Head, Rows
from lightning_ood.statistics.marginals import Marginals
from lightning_ood.statistics.seen import KEPT
from lightning_ood.suite.combine import DEFAULT_RULE, as_combiner
from lightning_ood.suite.fitting import Recipe, add_rows

WIDTH, CLASSES, ROWS = 2048, 1000, 5200
VIEWS = {"input": 192, "layer1": 256, "layer2": 512, "layer3": 1024}
CPU = torch.device("cpu")

TOLERANCE = 0.01  # Of the model, as a share of one whole statistic.


def random_rows(count):
    views = {name: torch.randn(count, width) for name, width in VIEWS.items()}
    return Rows(
        features=torch.randn(count, WIDTH), labels=torch.arange(count) % CLASSES, views=views
    )


def full_marginals():
    marginals = Marginals()
    marginals.add(torch.randn(CLASSES, WIDTH), torch.arange(CLASSES))
    return marginals


def fit():
    """The default detectors' statistics, and the moments for credibility."""
    rows = random_rows(ROWS)
    head = Head(torch.randn(CLASSES, WIDTH), torch.zeros(CLASSES))
    reference = add_rows(None, Recipe(None, as_combiner(DEFAULT_RULE)), rows, head).to(CPU)
    many = Rows(features=torch.randn(2 * KEPT, 16), hashes=torch.randint(2**62, (2 * KEPT,)))
    reference.seen.update(many)
    return [reference, full_marginals()], lambda each: distributed.merged(each, CPU)


def evaluation():
    """The moments of one labelled dataset. Its scores add a few numbers for each row."""
    results = DatasetResults()
    results.by_prediction, results.by_label = full_marginals(), full_marginals()
    return [results], lambda each: distributed.merged(each, CPU)


def bounded_auroc():
    metric = OODAUROC(bounded=True)
    metric.update(torch.randn(2**21), torch.rand(2**21) < 0.5)
    return [metric], OODAUROC.sync


CASES = {"A fit": fit, "An evaluated dataset": evaluation, "A bounded AUROC": bounded_auroc}


def count_traffic(traffic):
    """A collective counts as if it went straight to every other rank, which none exceeds."""

    def between_two(send, operations):
        for each in operations:
            traffic["sent" if each.op is dist.isend else "received"] += each.tensor.nbytes
        return send(operations)

    def among_all(send, *arguments, **options):
        size = next(each for each in arguments if isinstance(each, torch.Tensor)).nbytes
        traffic.update(dict.fromkeys(["sent", "received"], size * (dist.get_world_size() - 1)))
        return send(*arguments, **options)

    for name in ("batch_isend_irecv", "all_reduce", "all_gather", "broadcast"):
        counting = between_two if name == "batch_isend_irecv" else among_all
        for module in (dist, distributed_c10d):
            setattr(module, name, partial(counting, getattr(module, name)))


def memory(kind):
    return 1024 * int(re.search(rf"{kind}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def run(rank, ranks, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    torch.manual_seed(rank)
    count_traffic(traffic := Counter())
    found = {}
    for name, make in CASES.items():
        values, merge = make()
        size = sum(len(pickle.dumps(each)) for each in values)
        traffic.clear()
        Path("/proc/self/clear_refs").write_text("5")  # The peak starts anew.
        before = memory("VmRSS")
        values = [merge(each) for each in values]
        found[name] = size, traffic["sent"], traffic["received"], size + memory("VmHWM") - before
    Path(folder, str(rank)).write_bytes(pickle.dumps(found))
    dist.barrier()
    dist.destroy_process_group()


def measured(ranks):
    """For each case, a line for each rank: one statistic's size, then sent, received and held."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, (ranks, folder), ranks)
        found = [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(ranks)]
    return {name: np.array([each[name] for each in found], float) for name in CASES}


def modelled(ranks):
    """How many statistics each rank sends and receives, and how many it joins to its own."""
    rank = np.arange(ranks)
    joined, passed_on = (np.clip(ranks - 1 - 2 * place, 0, 2) for place in (rank, -rank % ranks))
    return passed_on + (rank > 0), joined + (rank > 0), joined


def main(counts):
    # Freed blocks then leave the process at once, so that its size is what it holds.
    os.environ |= {"OMP_NUM_THREADS": "1", "MALLOC_MMAP_THRESHOLD_": "4000000"}
    report({ranks: measured(ranks) for ranks in counts})


def report(runs):
    print("| The most on any rank, in MB | Ranks | Sent | Received | Both | Held |")
    print("|---" * 6 + "|")
    error = spread = 0
    for name in CASES:
        lines, peaks = {}, {}
        for ranks, found in runs.items():
            size, *traffic, held = found[name].T
            *messages, joined = modelled(ranks)
            error = max(error, np.abs(traffic / size - messages).max())
            for parts, peak in zip(joined, held, strict=True):
                peaks.setdefault(parts, []).append(peak)
            lines[f"{ranks}"] = *traffic, held
        # By the model, what a rank holds depends only on how many parts it joins.
        spread = max(spread, *(1 - min(each) / max(each) for each in peaks.values()))
        for ranks in (64, 1000, 1024):
            sent, received = size.max() * np.array(modelled(ranks)[:2])
            lines[f"{ranks:,}, by the model"] = sent, received, [*map(max, peaks.values())]
        for ranks, (sent, received, held) in lines.items():
            cells = (f"{max(each) / 1e6:.0f}" for each in (sent, received, sent + received, held))
            print(f"| {name}, {size.max() / 1e6:.0f} MB | {ranks} | {' | '.join(cells)} |")
    print(f"\nThe model's traffic is out by at most {error:.2%} of a statistic.")
    print(f"Ranks that join as many parts differ in what they hold by at most {spread:.0%}.")
    assert error < TOLERANCE


if __name__ == "__main__":
    main([int(each) for each in sys.argv[1:]] or [2, 4, 8])
