"""The dependence of a set of scores: how many of them are worth one independent score.

Each estimate is exactly 1 unless the scores show dependence at a significance of about 0.1%.
"""

import numpy as np
import scipy

_NEIGHBOURS = 32


def serial_dependence(scores: np.ndarray, expected: float = 1.0) -> float:
    """The dependence from similar neighbouring rows, as in overlapping windows or video frames.

    A short set hides its dependence, so even a weak sign of any gives at least `expected`.
    """
    count = len(scores)
    if count < 8 or (scores[1:] >= scores[:-1]).all() or (scores[1:] <= scores[:-1]).all():
        return 1.0  # Sorted scores have lost their order.
    ranks = scipy.stats.rankdata(scores) - (count + 1) / 2
    significance = ranks[1:] @ ranks[:-1] / (ranks @ ranks) * count**0.5
    least = min(expected, count) if significance > 1 else 1.0
    # Independent rows that are sorted by class or source are no nearer to the next row than to one
    # a little further on.
    lag = min(max(count // 16, 3), 8)
    near, far = (np.abs(ranks[step:] - ranks[:-step]).mean() for step in (1, lag))
    if significance < 3.1 or far < near * (1 + 2 / count**0.5):
        return least
    # A few lasting level changes are drift, but would pass for a long memory. So remove them.
    time = whole = _correlation_time(ranks)
    level, changes = ranks, set()
    for least_gain in (4, 8, 12):
        changes.add(likeliest_change(level))
        level = centred_between(ranks, sorted(changes))
        if least_gain * (remaining := _correlation_time(level)) < whole:
            time = remaining
            break
    # The KS test counts rows on each side of a threshold, which correlate less than ranks (0.7).
    # The second factor makes up for centring, which shortens the apparent memory of a short set.
    return min(max((1 + 0.7 * (time - 1)) * (1 + 6 * time / count), least), count)


def likeliest_change(values: np.ndarray) -> int:
    """The index of the first value after the step in the mean that explains the most variance."""
    before = np.arange(1, len(values))
    gains = (values - values.mean()).cumsum()[:-1] ** 2 / (before * before[::-1])
    return int(gains.argmax()) + 1


def centred_between(values: np.ndarray, changes: list[int]) -> np.ndarray:
    return np.concatenate([part - part.mean() for part in np.split(values, changes)])


def autocovariances(centred: np.ndarray) -> np.ndarray:
    """The sum of the products of the values at each lag, from lag 0."""
    spectrum = np.abs(np.fft.rfft(centred, 2 << (len(centred) - 1).bit_length())) ** 2
    return np.fft.irfft(spectrum)[: len(centred)]


def _correlation_time(centred: np.ndarray) -> float:
    """The sum of the autocorrelations over all lags, up to the first that is not positive."""
    covariances = autocovariances(centred)
    lags = (covariances <= 0).argmax()
    return float(2 * covariances[:lags].sum() / covariances[0] - 1) if lags else 1.0


def repetition(scores: np.ndarray, others: np.ndarray) -> float:
    """The dependence from copies and near copies, in any order.

    Ties that `others` also has are the repeats of discrete data, and do not count as copies.
    """
    ordered = np.sort(np.nan_to_num(scores, posinf=1e300, neginf=-1e300))
    gaps = np.diff(ordered)
    if not len(gaps):
        return 1.0
    totals = np.pad(gaps.clip(max=1e30), _NEIGHBOURS, "symmetric")
    usual = np.convolve(totals, np.full(_NEIGHBOURS, 1 / _NEIGHBOURS), "valid")
    # About a tenth of independent scores lie this near to the next, whatever their distribution.
    linked = gaps <= 0.1 * np.minimum(usual[: len(gaps)], usual[-len(gaps) :])
    if scipy.stats.binom.sf(linked.sum() - 1, len(gaps), 0.12) > 1e-3:
        return 1.0
    if max(np.isin(scores, others).mean(), np.isin(others, scores).mean()) > linked.mean() / 4:
        return 1.0
    sizes = np.diff(np.flatnonzero(np.r_[True, ~linked, True]))
    # A value that repeats far more often than the others, such as a frozen frame, is drift.
    sizes = sizes[sizes <= 20 * np.quantile(sizes, 0.5, method="lower")]
    return float(sizes @ sizes / sizes.sum())
