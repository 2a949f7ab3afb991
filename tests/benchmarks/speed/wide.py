"""Fits whose cost should follow the rows, as those are far fewer than the features."""

import tempfile
from functools import partial
from pathlib import Path

from lightning_ood import DetectorSuite
from tests.benchmarks.speed.inputs import features
from tests.benchmarks.speed.timing import duration, fastest, row

COLUMNS = ["Fit", "Time", "Peak MB", "File MB", "Under 5 s and 50 MB"]


def _whole(detectors, z, y, head):
    return DetectorSuite(detectors).fit(z, y, head=head)


def _merged(z, y, head):
    suite, other = DetectorSuite(), DetectorSuite()
    for turn, batch in enumerate(zip(z.split(32), y.split(32), strict=True)):
        (other if turn % 2 else suite).update(*batch)
    suite.merge(other)
    return suite.fit(head=head)


def run(device):
    """500 rows of 8,192 features, in 10 classes"""
    z, y, head = features(500, 8192, 10, device)
    fits = {
        "The default": partial(_whole, None, z, y, head),
        "In batches of 32, and merged": partial(_merged, z, y, head),
        "No head": partial(_whole, None, z, y, None),
        "No labels": partial(_whole, None, z, None, head),
        "Neither": partial(_whole, None, z, None, None),
    }
    for name in ("mahalanobis", "relative_mahalanobis", "typicality", "gmm", "vim", "pnml"):
        fits[f"`{name}`"] = partial(_whole, [name], z, y, head)
    for work, fit in fits.items():
        suite, seconds, peak = fastest({work: fit}, least=1)[work]
        with tempfile.TemporaryDirectory() as folder:
            suite.save(path := Path(folder, "suite.safetensors"))
            size = path.stat().st_size / 2**20
        verdict = "yes" if seconds < 5 and size < 50 else "**missed**"
        row(work, duration(seconds), f"{peak:,.0f}", f"{size:.1f}", verdict)
