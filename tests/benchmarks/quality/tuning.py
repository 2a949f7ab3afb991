"""What a few known outliers of one kind do to the detection of each kind.

    python -m tests.benchmarks.quality.tuning DATA_FOLDER [SCENARIO ...] [--cache FOLDER]

The outliers are drawn from one kind's sets, or from the ID test set, and are left out of the
evaluation. Each network is run once, and its rows serve every draw.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import StackDataset

from lightning_ood import GuardedModel
from lightning_ood.rows import Rows
from lightning_ood.suite.fit import Fit, split_off
from lightning_ood.suite.suite import fit_of
from lightning_ood.suite.tuning import tune
from tests.benchmarks.quality.__main__ import cached
from tests.benchmarks.quality.catalogue import SCENARIOS, build
from tests.benchmarks.quality.figures import Areas
from tests.benchmarks.quality.scenario import Scenario, call

SOURCES = (*Areas._fields, "test")


@torch.no_grad()
def read(scenario: Scenario) -> tuple[Fit, dict[str, Rows]]:
    """The default, uncalibrated, and the rows of every set but `train`."""
    data, network = scenario.data, scenario.network
    train, val = (StackDataset(data.inputs[name], data.targets[name]) for name in ("train", "val"))
    guard = GuardedModel.fit(network, train, val, task="regression" if data.is_regression else None)
    fit = fit_of(guard.suite)._replace(calibration={}, traits={}, fallback=None)

    def rows(batch) -> Rows:
        return fit.conform(guard._reader.run(partial(call, network, batch), batch)[1]).clone()

    names = [name for name in data.inputs if name != "train"]
    return fit, {name: Rows.cat([rows(each) for each in scenario.batches(name)]) for name in names}


def draw(sets: dict[str, Rows], source: str, count: int, seed: int) -> dict[str, Tensor]:
    """Which rows of each set are the known outliers: at most half of those of their kind."""
    sizes = [len(rows) * name.startswith(source) for name, rows in sets.items()]
    order = torch.randperm(sum(sizes), generator=torch.Generator().manual_seed(seed))
    chosen = (order < min(count, sum(sizes) // 2)).split(sizes)
    return {name: part for name, part in zip(sets, chosen, strict=True) if len(part)}


def figures(scores: dict[str, Tensor], drawn: dict[str, Tensor]) -> list[float]:
    """The three AUROCs, and the percentage flagged of ID rows and of the hardest broken set."""
    kept = {name: each[~drawn[name]] if name in drawn else each for name, each in scores.items()}

    def flagged(name: str) -> float:
        as_high = (kept["val"] >= kept[name][:, None]).sum(1)
        return 100 * float(((as_high + 1) / (len(kept["val"]) + 1) <= 0.05).float().mean())

    broken = min(flagged(name) for name in kept if name.startswith("broken"))
    return [*Areas.of(kept), flagged("test"), broken]


def measure(fit: Fit, sets: dict[str, Rows], count: int, draws: int) -> np.ndarray:
    """`[source, before and after, figure]`, as the mean over the draws."""
    spent, kept = split_off(len(sets["val"]), fit.device)
    inside, sets = sets["val"][spent[:1024]], sets | {"val": sets["val"][kept]}
    scores = {name: fit.score(rows) for name, rows in sets.items()}
    before = {name: each["combined"] for name, each in scores.items()}

    def trial(source: str, seed: int) -> list[list[float]]:
        drawn = draw(sets, source, count, seed)
        tuned = tune(fit, inside, Rows.cat([sets[name][part] for name, part in drawn.items()]))
        added = [name for name in tuned.combiner.names if name not in fit.detectors]
        after = {
            name: tuned.combiner(
                scores[name] | {each: tuned.only(each).score(rows)[each] for each in added}
            )["combined"]
            for name, rows in sets.items()
        }
        return [figures(before, drawn), figures(after, drawn)]

    return np.mean([[trial(source, seed) for source in SOURCES] for seed in range(draws)], 0)


def line(name: str, found: np.ndarray) -> str:
    before, after = found[:, 0], found[:, 1]
    changes = (" / ".join(f"{x:+.1f}" for x in each[:3]) for each in after - before)
    flagged = f"{after[:, 3].mean():.1f}%", f"{before[0, 4]:.0f}% to {after[:, 4].min():.0f}%"
    return f"| {' | '.join([name, str(Areas(*before[:3, :3].diagonal())), *changes, *flagged])} |"


def summary(results: list[np.ndarray]) -> str:
    mean = np.mean(results, 0)
    before, after = (mean[:3, side, :3].diagonal() for side in (0, 1))
    removed = Areas(*(100 * (after - before) / (100 - before)))
    return f"{line('Mean', mean)}\n\nError removed: {removed}, or {removed.mean:.0f}% on average"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="holds the files that this package lists")
    parser.add_argument("scenarios", nargs="*", help=f"by default all: {', '.join(SCENARIOS)}")
    parser.add_argument("--cache", type=Path, help="shared with `tests.benchmarks.quality`")
    parser.add_argument("--outliers", type=int, default=32)
    parser.add_argument("--draws", type=int, default=5)
    args = parser.parse_intermixed_args()

    def build_and_test(name: str) -> tuple[Scenario, float]:
        scenario = build(name, args.folder)
        return scenario, scenario.skill()

    print(
        "| Scenario | Untuned | Tuned on near | On far | On shift | On ID | ID flagged | Broken |"
    )
    print("|---" * 8 + "|")
    results = []
    for name in args.scenarios or SCENARIOS:
        scenario, _ = cached(args.cache, name, partial(build_and_test, name))
        results.append(measure(*read(scenario), args.outliers, args.draws))
        print(line(name, results[-1]), flush=True)
    print(summary(results))


if __name__ == "__main__":
    main()
