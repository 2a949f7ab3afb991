"""How soon the monitor and its peers find a change, at equal rates of false alarms.

Run `python -m tests.benchmarks.drift DATA`. It needs river, and uses alibi-detect if installed.
"""

import argparse
from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from lightning_ood import DetectorSuite, GuardedModel
from lightning_ood.functional import auroc
from lightning_ood.monitor import DriftMonitor
from tests.benchmarks import drift_peers as peers
from tests.benchmarks.drift_peers import WARM_UP
from tests.benchmarks.quality.electricity import FIRST_FULL_DAY, PRICE_RISES
from tests.benchmarks.quality.scenario import Data
from tests.benchmarks.quality.tables import read_csv
from tests.benchmarks.quality.training import trained

CLEAN_STREAMS, CLEAN_ROWS, FALSE_ALARM_SHARE = 50, 2000, 0.2
"""A fifth of the clean streams may alarm, which is about once in 9,000 rows."""
RUNS, PATIENCE = 50, 300


def guarded(network: nn.Module, x: Tensor, y: Tensor, calibration: Tensor) -> GuardedModel:
    trained(network, Data({"train": x}, {"train": y}), epochs=4)
    return GuardedModel.fit(network, TensorDataset(x, y), calibration)


def scores_of(guard: GuardedModel, x: Tensor) -> np.ndarray:
    return guard.evaluate(x).scores["id"]["combined"].numpy()


def blurred(x: Tensor, sigma: float) -> Tensor:
    weights = (-(torch.arange(-3.0, 4) ** 2) / (2 * sigma**2)).softmax(0)
    return F.conv2d(F.pad(x, (3, 3, 3, 3), "replicate"), weights.outer(weights)[None, None])


def noisy(x: Tensor, sigma: float) -> Tensor:
    return (x + sigma * torch.randn_like(x)).clamp(0, 1)


def fashion(folder: Path) -> tuple[DetectorSuite, np.ndarray, dict[str, tuple[float, np.ndarray]]]:
    """A CNN's suite, its scores of clean images, and each change's share of rows and scores."""
    arrays = np.load(folder / "fashion_mnist_train.npz")
    x, y = torch.from_numpy(arrays["images"])[:, None] / 255, torch.from_numpy(arrays["labels"])
    digits = torch.from_numpy(np.load(folder / "mnist.npz")["test_images"][:2000])[:, None] / 255
    train, calibration, clean = x[y < 8].tensor_split([8000, 9000])
    network = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, 2, 1), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, 64), nn.ReLU(), nn.Linear(64, 8)),
    )
    guard = guarded(network, train, y[y < 8][:8000].long(), calibration)
    score = partial(scores_of, guard)
    changes = {f"blur {s}": (1.0, score(blurred(clean[:2000], s))) for s in (0.45, 0.5, 0.6)}
    changes |= {f"noise {s}": (1.0, score(noisy(clean[:2000], s))) for s in (0.02, 0.04, 0.1)}
    changes["10% bags and boots"] = 0.1, score(x[y >= 8][:2000])
    changes["10% digits"] = 0.1, score(digits)
    return guard.suite, score(clean), changes


def median_delay(contender, streams: np.ndarray) -> float:
    """In rows of the change, up to and including the one that raised the alarm."""
    alarms = [contender.first_alarm(stream) for stream in streams]
    delays = [np.inf if alarm is None else alarm - WARM_UP + 1 for alarm in alarms]
    return np.median([delay for delay in delays if delay > 0])


def print_row(*cells) -> None:
    texts = [
        f"{c:.0f}".replace("inf", f">{PATIENCE}") if isinstance(c, float) else c for c in cells
    ]
    print("|", " | ".join(texts), "|", flush=True)


def compare_on_images(folder: Path) -> None:
    suite, pool, changes = fashion(folder)
    rng = np.random.default_rng(0)
    clean, streams = rng.choice(pool, (CLEAN_STREAMS, WARM_UP + CLEAN_ROWS)), []
    for share, scores in changes.values():
        rows = rng.choice(pool, (RUNS, WARM_UP + PATIENCE))
        changed = (rng.random(rows.shape) < share) & (np.arange(rows.shape[1]) >= WARM_UP)
        streams.append(np.where(changed, rng.choice(scores, rows.shape), rows))

    print_row("Detector", "Clean streams with an alarm", *changes)
    pooled = [np.r_[pool, scores] for _, scores in changes.values()]
    print_row("AUROC", "", *(f"{auroc(s, np.arange(len(s)) >= len(pool)):.2f}" for s in pooled))
    ours, best = peers.monitor(suite), {}
    contenders = [ours, *peers.river_peers(suite), *peers.alibi_peers(suite)]
    for family, variants in groupby(contenders, lambda each: each.family):
        best[family] = np.inf
        for each in variants:
            measured = each.tune(clean, FALSE_ALARM_SHARE)
            delays = [median_delay(each, runs) for runs in streams]
            print_row(f"{family} ({each.variant})", f"{measured:.0%}", *delays)
            best[family] = np.minimum(best[family], delays)
    for family, delays in best.items():
        print_row(f"{family}, at its best", "", *delays)
    oracles = [peers.oracle(pool, scores, share) for share, scores in changes.values()]
    for each in oracles:
        each.tune(clean, FALSE_ALARM_SHARE)
    print_row("CUSUM that is told the change", "", *map(median_delay, oracles, streams))
    print(f"The monitor was tuned to rows_between_false_alarms={10**ours.level:.0f}.")
    ours.level = 5
    measured, delays = (
        peers.false_alarm_share(ours, clean),
        [median_delay(ours, s) for s in streams],
    )
    print_row("DriftMonitor, by default", f"{measured:.0%}", *delays)


def watch_electricity(folder: Path, first_day: int, last_day: int) -> None:
    """Of the given days, a third each trains, calibrates and is watched. Later days follow."""
    days = read_csv(folder / "electricity.csv").unflatten(0, (-1, 48))
    train, calibration, control = (
        days[first_day + i : last_day : 3].flatten(0, 1) for i in range(3)
    )
    x, y = train[:, :PRICE_RISES], train[:, PRICE_RISES].long()
    network = nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 2))
    guard = guarded(network, x, y, calibration[:, :PRICE_RISES])
    stream = torch.cat([control, days[last_day:].flatten(0, 1)])[:, :PRICE_RISES]
    p_values = guard(stream).p_value.numpy()

    print(f"\nDays {first_day} to {last_day}: {len(control)} rows of them, then the later days.")
    monitor, start, early = DriftMonitor(guard.suite), 0, []
    while monitor.update(p_values[start:]) and start + monitor.alarmed_at < len(control):
        start, early = start + monitor.alarmed_at + 1, [*early, start + monitor.alarmed_at]
        monitor.reset()
    print(f"DriftMonitor: early alarms at {early}; from row {start}: {monitor}")
    if early:
        flagged = (p_values[:start] <= 0.05).mean()
        print(f"Up to the last of those, {flagged:.0%} of the rows were flagged.")
    print(f"It counts {monitor.dependence:.0f} rows as one.")
    for detector in (peers.drift.ADWIN(), peers.drift.KSWIN(seed=0)):
        alarms = []
        for row, p_value in enumerate(p_values.tolist()):
            detector.update(p_value)
            alarms += [row] * detector.drift_detected
            if alarms and alarms[-1] >= len(control):
                break
        count = sum(row < len(control) for row in alarms)
        print(f"{type(detector).__name__}: {count} early alarms; the next at row {alarms[count:]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    folder = parser.parse_args().data
    torch.manual_seed(0)
    compare_on_images(folder)
    for period in ((0, FIRST_FULL_DAY), (FIRST_FULL_DAY, 2 * FIRST_FULL_DAY)):
        torch.manual_seed(0)
        watch_electricity(folder, *period)
