"""How many rows of a live stream are worth one independent row.

`functional.dependence` takes a finished set to be independent until it shows otherwise. A monitor
must bet from the first row, so here rows count as dependent until they show otherwise.
"""

import numpy as np

from lightning_ood.functional.dependence import autocovariances, centred_between, likeliest_change

AT_FIRST = 8.0
"""The dependence that is assumed before the stream has shown its own."""


def stream_dependence(recent: np.ndarray, lowest: float, rows: int, expected: float) -> float:
    """Estimate a stream's dependence from its latest rows.

    Args:
        recent: The normal scores of the latest rows' p-values, in stream order.
        lowest: The normal score of a row that lies beyond all calibration rows.
        rows: The length of the whole stream.
        expected: The dependence of the calibration rows.
    """
    measured = 1 + (_correlation_time(recent) - 1) * _slowness_of_rare_rows(recent)
    # A stream must be several times as long as its memory to show it.
    suspected = max(AT_FIRST, expected, min(_from_steps(recent[-512:], lowest), rows / 2, 512))
    return max(measured, suspected / (1 + (rows / (6 * suspected)) ** 2), 1.0)


def _from_steps(scores: np.ndarray, lowest: float) -> float:
    """The correlation time of an AR(1) process with steps this small. A few rows suffice.

    Several lags are tried, as a stream may interleave several sources.
    """
    times = [1.0]
    for lag in range(1, min(len(scores) // 4, 8) + 1):
        later, earlier = scores[lag:], scores[:-lag]
        # Rows beyond the calibration rows share a p-value, however unlike they are.
        steps = (later - earlier)[np.maximum(later, earlier) > lowest]
        times.append(4 * len(steps) / (steps @ steps + 1e-9) - 1)
    return float(max(times))


def _slowness_of_rare_rows(scores: np.ndarray) -> float:
    """How much longer the stream lingers among its small p-values than overall.

    Small p-values raise the alarms, and a distance has twice its average memory far out.
    """
    squares, levels = np.diff(scores) ** 2, scores[1:] + scores[:-1]
    return float(
        np.clip(squares.mean() / (squares[levels <= np.median(levels)].mean() + 1e-9), 1, 2)
    )


def _correlation_time(scores: np.ndarray) -> float:
    """The sum of the autocorrelations over the lags that stand out from noise, with a margin."""
    count = len(scores)
    # A lasting change must not pass for a long memory, so centre each side of it separately.
    levelled = centred_between(scores, [likeliest_change(scores)])
    covariances = autocovariances(levelled)[: count // 4 + 1]
    if covariances[0] < 1e-9:
        return 1.0
    times = 2 * covariances.cumsum() / covariances[0] - 1
    relative_errors = np.sqrt(4 * np.arange(len(times)) / count)
    lag = (times / (1 + 2 * relative_errors)).argmax()
    return float(times[lag] * (1 + relative_errors[lag]))
