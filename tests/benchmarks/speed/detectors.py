"""Each detector that pytorch-ood has too, with a profile of where its time goes."""

from functools import partial

import torch
from torch.profiler import profile

from lightning_ood import DetectorSuite
from lightning_ood.functional.numerics import inner
from tests.benchmarks.peers import pairs
from tests.benchmarks.speed.inputs import features, queries
from tests.benchmarks.speed.timing import duration, fastest, ranked_alike, rounded, row

NOTES = """
Each is fitted on 20,000 rows and scores 5,000, with 512 features and 100 classes. One that learns
nothing from the rows is fitted on one. "Over bare" is our time over that of our products alone, and
the target is 2x the peer or at most 1.3x over bare. The three columns after it are from
`torch.profiler`, which adds time of its own and does not see NumPy's sorts.

A detector that misses its target spends the rest on Python, and on passes over memory that eager
PyTorch cannot fuse. Two of those are checks that the peer does not make: every row is searched for
NaN, and every reference row is hashed so that it cannot calibrate. `vim` and `pnml` also need an
eigendecomposition, which counts for nothing in "bare"."""

COLUMNS = [
    *("Detector", "Ours, ms", "pytorch-ood, ms", "Ratio", "Over bare", "Target"),
    *("Products, ms", "Factorising, ms", "Other tensor work, ms", "Our peak MB", "Agreement"),
]
PRODUCTS = {"mkldnn_convolution", "mm", "addmm", "addmm_", "bmm", "mv", "addmv_"}
FACTORISING = {"_linalg_eigh", "linalg_cholesky_ex", "linalg_solve_triangular", "linalg_qr"}


def _profiled(call, device):
    """The fastest of a few runs: its ms in products, factorising and all else, and its FLOP."""
    runs = []
    for _ in range(5):
        with profile(with_flops=True) as profiler:
            call()
        spent, events = [0, 0, 0], profiler.key_averages()
        for event in (event for event in events if event.key.startswith("aten::")):
            name = event.key.removeprefix("aten::")
            own = event.self_cpu_time_total if device == "cpu" else event.self_device_time_total
            spent[0 if name in PRODUCTS else 1 if name in FACTORISING else 2] += own / 1e3
        runs.append(spent)
    # The profiler also counts a FLOP for each element that is added or multiplied.
    flop = sum(event.flops for event in events if event.key not in ("aten::add", "aten::mul"))
    return min(runs, key=sum), flop


def run(device):
    """Each detector"""

    def ours(detector):
        # A detector that learns nothing from the rows needs just one, and the peer's gets none.
        rows = slice(None if detector.statistics() else 1)
        return DetectorSuite([detector]).fit(z[rows], y[rows], head=head).score(x)["combined"]

    def theirs(fit):
        return fit(z, y)(x)

    (z, y, head), x = features(20_000, 512, 100, device), queries(5000, 512, 100, device)
    a, b = torch.randn(2048, 1024, device=device), torch.randn(1024, 1024, device=device)
    product, product_flop = partial(torch.mm, a, b.T), 2 * len(a) * b.numel()
    for name, (detector, fit) in pairs(*head).items():
        calls = {"ours": partial(ours, detector), "theirs": partial(theirs, fit)}
        # The machine's rate drifts, so it is measured beside each detector.
        own, peer, large = fastest(calls | {"product": product}).values()
        spent, flop = _profiled(calls["ours"], device)
        bare = large.seconds * flop / product_flop
        ratio, over_bare = peer.seconds / own.seconds, own.seconds / bare
        row(
            f"`{name}`",
            *(rounded(run.seconds * 1e3) for run in (own, peer)),
            *(f"{rounded(each)}x" for each in (ratio, over_bare)),
            "met" if ratio >= 2 or over_bare <= 1.3 else "**missed**",
            *(f"{each:,.1f}" for each in spent),
            f"{own.megabytes:,.0f}",
            # The peer's differs by design: see docs/detectors.md.
            "" if name == "gmm" else ranked_alike(own.result, peer.result),
        )
    passes = {"": lambda: (inner(x, *head).max(1), (x - z.mean(0)).norm(dim=1))}
    floor = duration(fastest(passes)[""].seconds)
    print(f"\nThe product, maximum, mean and radius of `fdbd` and `nci` alone take {floor}.")
    rates = fastest({"`torch.mm`": product, "ours": partial(inner, a, b)}).items()
    found = ", ".join(f"{name} {product_flop / run.seconds / 1e9:,.0f}" for name, run in rates)
    print(f"A large float32 product, in GFLOP/s: {found}.")
    print(NOTES)
