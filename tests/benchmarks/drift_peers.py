"""The monitor and its peers behind one interface: tune on clean streams, then find the first alarm.

A stream is an array of the guard's scores, and each contender turns it into its own input.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec
from itertools import accumulate
from types import SimpleNamespace

import numpy as np
import torch
from river import drift
from scipy import stats

from lightning_ood import DetectorSuite
from lightning_ood.monitor import DriftMonitor

WARM_UP = 1000
"""Every stream starts with this many clean rows."""


@dataclass
class BySetting:
    """Tuned by bisection on the exponent of a setting. A higher `level` gives fewer alarms."""

    family: str
    variant: str
    read: Callable[[np.ndarray], np.ndarray]
    run: Callable[[np.ndarray, float], int | None]
    level: float = 0.0

    def first_alarm(self, stream: np.ndarray) -> int | None:
        return self.run(self.read(stream), self.level)

    def tune(self, clean: np.ndarray, share: float) -> float:
        low, high, measured = -0.5, 16.0, np.nan
        for _ in range(9):
            self.level = (low + high) / 2
            if (found := false_alarm_share(self, clean)) >= share:
                low, measured = self.level, found
            else:
                high = self.level
        self.level = low
        return measured


@dataclass
class ByStatistic:
    """Alarms when the peer's own statistic reaches `level`. It remembers only `window` rows."""

    family: str
    variant: str
    read: Callable[[np.ndarray], np.ndarray]
    statistics: Callable[[np.ndarray], Iterator[float]]
    window: int
    level: float = 0.0

    def trace(self, stream: np.ndarray) -> Iterator[tuple[int, float]]:
        first = WARM_UP - self.window
        rows = enumerate(self.statistics(self.read(stream[first:])), first)
        return ((row, value) for row, value in rows if row >= WARM_UP)

    def first_alarm(self, stream: np.ndarray) -> int | None:
        return next((row for row, value in self.trace(stream) if value >= self.level), None)

    def tune(self, clean: np.ndarray, share: float) -> float:
        peaks = np.array([max(value for _, value in self.trace(stream)) for stream in clean])
        # Where a statistic moves in steps, this takes the one nearest to the share.
        self.level = min(peaks, key=lambda level: (abs((peaks >= level).mean() - share), level))
        return (peaks >= self.level).mean()


def false_alarm_share(contender: BySetting, clean: np.ndarray) -> float:
    """Among the streams that got through the warm-up."""
    alarms = [contender.first_alarm(stream) for stream in clean]
    late = [alarm is not None for alarm in alarms if alarm is None or alarm >= WARM_UP]
    return np.mean(late) if late else 1.0


def inputs(suite: DetectorSuite) -> dict[str, Callable[[np.ndarray], np.ndarray]]:
    def p_value(scores):
        return suite.p_value_of(torch.from_numpy(scores), views=True).numpy()

    return {
        "score": lambda scores: scores.astype(float),
        "p-value": p_value,
        # ADWIN's bound has a term for values in [0, 1], which a large scale takes away.
        "100 x normal score": lambda scores: 100 * stats.norm.isf(p_value(scores).clip(max=0.999)),
        "-log p": lambda scores: -np.log(p_value(scores)),
        "flag at 5%": lambda scores: (p_value(scores) <= 0.05).astype(int),
        "flag at 1%": lambda scores: (p_value(scores) <= 0.01).astype(int),
    }


def monitor(suite: DetectorSuite) -> BySetting:
    def run(p_values, level):
        watcher = DriftMonitor(suite, 10**level)
        watcher.update(p_values)
        return watcher.alarmed_at

    return BySetting("DriftMonitor", "p-value", inputs(suite)["p-value"], run)


def oracle(clean: np.ndarray, changed: np.ndarray, share: float) -> ByStatistic:
    """CUSUM on the true likelihood ratio of the scores, which no detector can beat by much."""
    edges = np.quantile(clean, stats.norm.cdf(np.linspace(-2, 3.5, 23)))
    before, after = (
        np.bincount(edges.searchsorted(each), minlength=len(edges) + 1) / len(each) + 1e-6
        for each in (clean, changed)
    )
    log_ratios = np.log(1 - share + share * after / before)

    def cusum(steps):
        return accumulate(steps.tolist(), lambda total, step: max(total, 0) + step)

    return ByStatistic("Oracle", "", lambda s: log_ratios[edges.searchsorted(s)], cusum, WARM_UP)


def river_peers(suite: DetectorSuite) -> Iterator[BySetting | ByStatistic]:
    drift.kswin.stats = SimpleNamespace(ks_2samp=_ks_2samp)
    for name, read in inputs(suite).items():
        for least in (2, 5):
            yield BySetting("ADWIN", f"{name}, {least} rows", read, partial(_adwin, least))
    # A test of ranks, which is the same on scores and p-values.
    for size in (10, 30, 100):
        score = inputs(suite)["score"]
        yield ByStatistic("KSWIN", f"{size} rows", score, partial(_kswin, size), 3 * size + 10)


def alibi_peers(suite: DetectorSuite) -> Iterator[ByStatistic]:
    if not find_spec("alibi_detect"):
        return
    from alibi_detect import cd

    cd.fet_online.hypergeom = SimpleNamespace(cdf=_hypergeometric_cdf)
    # Simulating their own thresholds is slow, and `tune` sets others.
    for kind in (cd.CVMDriftOnline, cd.FETDriftOnline):
        kind._configure_thresholds = lambda _: None
    read, reference = inputs(suite), suite.calibration["combined"].numpy()
    quick, sizes = {"ert": 100, "n_bootstraps": 300, "verbose": False}, [5, 25, 100]

    def peer(family, name, window, make):
        detector = make(read[name](reference)[:, None])

        def statistics(values):
            detector.reset_state()
            for value in values:
                found = np.nan_to_num(detector.score(value[None]), nan=-np.inf)
                if family == "FET":  # As its `predict` does, for the smoothing.
                    detector.test_stats = np.where(np.isinf(found), np.nan, found)[None]
                yield found.max()

        return ByStatistic(family, f"{name}, {window} rows", read[name], statistics, window)

    yield peer("CVM", "score", 100, partial(cd.CVMDriftOnline, window_sizes=sizes, **quick))
    for name in ("flag at 5%", "flag at 1%"):
        yield peer("FET", name, 100, partial(cd.FETDriftOnline, window_sizes=sizes, **quick))
    for family, kind in (("MMD", cd.MMDDriftOnline), ("LSDD", cd.LSDDDriftOnline)):
        for size in (10, 50):
            make = partial(kind, window_size=size, backend="pytorch", **quick)
            yield peer(family, "score", size, make)


def _adwin(least_rows: int, values: np.ndarray, level: float) -> int | None:
    """It tests after every row, where by default it would after every 32."""
    detector = drift.ADWIN(10**-level, clock=1, min_window_length=least_rows)
    for row, value in enumerate(values.tolist()):
        detector.update(value)
        if detector.drift_detected:
            return row
    return None


def _kswin(size: int, values: np.ndarray) -> Iterator[float]:
    detector = drift.KSWIN(alpha=0, window_size=3 * size + 10, stat_size=size, seed=0)
    for value in values.tolist():
        detector.update(value)
        yield -detector.p_value


# The peers spend nearly all of their time in two SciPy calls. These give the same numbers.


def _ks_2samp(first: list, second: list, method: str) -> tuple[float, float]:
    both = first + second
    below = [np.sort(each).searchsorted(both, "right") for each in (first, second)]
    return _ks_of_gap(int(np.abs(below[0] - below[1]).max()), len(first))


@cache
def _ks_of_gap(gap: int, size: int) -> tuple[float, float]:
    return tuple(stats.ks_2samp(np.arange(size), np.arange(size) + gap))


def _hypergeometric_cdf(*arguments) -> np.ndarray:
    return np.array([_cached_cdf(*(np.asarray(each).item() for each in arguments))])


_cached_cdf = cache(stats.hypergeom.cdf)
