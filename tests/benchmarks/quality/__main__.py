"""The default detectors on trained networks with raw inputs, beside the best of their peers.

    python -m tests.benchmarks.quality DATA_FOLDER [SCENARIO ...] [--cache FOLDER]

Near (unseen classes or ranges), far (other data) and shift (corrupted inputs) are AUROC. Broken is
the share flagged of the least flagged set of faulty inputs. A peer is pytorch-ood's unless it is
named `sklearn`. Without pytorch-ood installed, only this library is measured.

Needs scikit-learn, and timm and transformers for the two pretrained networks.
"""

import argparse
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from tests.benchmarks.quality import report
from tests.benchmarks.quality.catalogue import SCENARIOS, build
from tests.benchmarks.quality.default import measure_default
from tests.benchmarks.quality.scenario import Scenario


def cached(folder: Path | None, name: str, make: Callable[[], Any]) -> Any:
    if folder is None:
        return make()
    path = folder / f"{name}.pt"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        torch.save(make(), unfinished := path.with_suffix(".part"))
        unfinished.rename(path)
    return torch.load(path, weights_only=False)


def scenario_of(name: str, folder: Path, cache: Path | None) -> tuple[Scenario, float]:
    """And its network's skill."""

    def build_and_test():
        scenario = build(name, folder)
        return scenario, scenario.skill()

    return cached(cache, name, build_and_test)


def measure(name: str, folder: Path, cache: Path | None) -> report.Result:
    scenario, skill = scenario_of(name, folder, cache)
    peers = {}
    if find_spec("pytorch_ood"):
        from tests.benchmarks.quality.rivals import measure_peers

        peers = cached(cache, f"{name}_peers", lambda: measure_peers(scenario))
    data, ours = scenario.data, measure_default(scenario)
    return report.Result(name, skill, data.is_regression, data.is_tabular, ours, peers)


def arguments(description: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="holds the files that this package lists")
    parser.add_argument("scenarios", nargs="*", help=f"by default all: {', '.join(SCENARIOS)}")
    parser.add_argument(
        "--cache",
        type=Path,
        help="keeps the scenarios and the peers' figures as pickles; empty it if either changes",
    )
    args = parser.parse_intermixed_args()
    if unknown := [name for name in args.scenarios if name not in SCENARIOS]:
        parser.error(f"no such scenario: {', '.join(unknown)}. Choose from {', '.join(SCENARIOS)}.")
    args.scenarios = args.scenarios or list(SCENARIOS)
    return args


def main() -> None:
    args, results = arguments(__doc__), []
    print(report.header())
    for name in args.scenarios:
        results.append(measure(name, args.folder, args.cache))
        print(report.row(results[-1]), flush=True)
    print(report.row_of_means(results), report.best_single_peers(results), sep="\n\n")


if __name__ == "__main__":
    main()
