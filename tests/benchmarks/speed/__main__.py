"""Every feature through every interface, beside the fastest peer, in one run.

    python -m tests.benchmarks.speed [SECTION ...] [--device cuda]

Needs the `benchmark` extra and, for `neighbours`, Debian's `dataset-fashion-mnist` and a download
of ResNet-18. Results that disagree with the peer's stop the run.
"""

import argparse
import logging
import warnings

import torch

from tests.benchmarks.speed import detectors, metrics, probes, serving, suite, trainer, wide
from tests.benchmarks.speed.timing import COLUMNS, heading

SECTIONS = {
    "mahalanobis": suite.mahalanobis,
    "neighbours": suite.neighbours,
    "default": suite.default,
    "wide": wide.run,
    "ranking": metrics.ranking,
    "scores": metrics.scores,
    "credibility": metrics.credibility,
    "trainer": trainer.run,
    "serving": serving.run,
    "detectors": detectors.run,
    "probes": probes.run,
}
OWN_COLUMNS = {
    detectors.run: detectors.COLUMNS,
    probes.run: probes.COLUMNS,
    wide.run: wide.COLUMNS,
    serving.run: serving.COLUMNS,
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)}; by default all")
parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
args = parser.parse_args()
warnings.simplefilter("ignore")
logging.disable(logging.WARNING)
with torch.no_grad():
    for section in [SECTIONS[name] for name in args.sections or SECTIONS]:
        torch.manual_seed(0)
        print(f"\n## {section.__doc__}\n")
        heading(OWN_COLUMNS.get(section, COLUMNS))
        section(args.device)
