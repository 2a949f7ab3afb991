"""Bets against a stream's p-values, and alarms when the winnings are too large to be luck."""

import base64
import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from lightning_ood.checks import Array, as_tensor, require_positive
from lightning_ood.detectors.catalogue import COMBINED
from lightning_ood.monitor import bets
from lightning_ood.monitor.dependence import AT_FIRST, stream_dependence
from lightning_ood.suite.suite import DetectorSuite, fit_of
from lightning_ood.suite.threshold import calibration_sizes

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_VERSION = 1
_MOST_CELLS = 20_000
_RECENT = 8192
"""How many rows are kept, to measure their dependence and to plot them."""
_LONGEST_STRETCH = 1024

_for_each_bet = partial(np.full, len(bets.CHANGES))


@dataclass
class _State:
    """A monitor's state. The first five arrays have one entry for each bet.

    A stretch is a run of rows over which `dependence` is held fixed.
    """

    dependence: float
    rows: int = 0
    stretch_end: int = 8
    """The row at which the dependence is next measured. It does not depend on the batches."""
    alarmed_at: int | None = None

    paid: np.ndarray = field(default_factory=lambda: _for_each_bet(0.0))
    """The sum of the payoffs of all rows."""
    wealth: np.ndarray = field(default_factory=lambda: _for_each_bet(0.0))
    """The log of what a unit staked at the start of this stretch has become."""
    stakes: np.ndarray = field(default_factory=lambda: _for_each_bet(-np.inf))
    """The log of the sum of `exp(-wealth)` before each row, when one more unit was staked."""
    trough: np.ndarray = field(default_factory=lambda: _for_each_bet(0.0))
    trough_at: np.ndarray = field(default_factory=lambda: _for_each_bet(0, np.int64))
    """`trough` is the least `wealth` so far, and `trough_at` the row that followed it."""

    cells: np.ndarray = field(default_factory=lambda: np.zeros(_RECENT, np.uint16))
    evidence: np.ndarray = field(default_factory=lambda: np.zeros(_RECENT, np.float16))
    """Ring buffers of the latest rows' cells and log evidence, with row `i` at `i % _RECENT`."""


class DriftMonitor:
    """Alarms when a stream's p-values have become lastingly smaller than those of ID rows.

    It takes constant memory, and any batching of a stream gives the same result. It allows for
    the sampling error of the calibration rows, and for rows that resemble their neighbours.

    Args:
        suite: The calibrated suite that gives the p-values, such as `guard.suite`.
        rows_between_false_alarms: A stream that does not change runs at least this long, on
            average, before an alarm.

    Examples:
        >>> rows = np.random.default_rng(0).normal(size=(3000, 8))
        >>> suite = DetectorSuite().fit(rows[:1000]).calibrate(rows[1000:2000])
        >>> monitor = DriftMonitor(suite)
        >>> monitor.update(suite.p_value(rows[2000:2900]))
        False
        >>> monitor.update(suite.p_value(rows[2900:] + 5))
        True
        >>> monitor.change_began_at
        900
    """

    def __init__(self, suite: DetectorSuite, rows_between_false_alarms: float = 100_000) -> None:
        if not isinstance(suite, DetectorSuite):
            raise TypeError(
                f"`suite` must be a DetectorSuite, such as `guard.suite`, found "
                f"{type(suite).__name__}."
            )
        require_positive(rows_between_false_alarms, "rows_between_false_alarms")
        if rows_between_false_alarms <= 1:
            raise ValueError(
                f"`rows_between_false_alarms` is a number of rows above 1, found "
                f"{rows_between_false_alarms}. For a rate of false alarms, pass `1 / rate`."
            )
        calibration = fit_of(suite).calibration_of(COMBINED).float().cpu().numpy()
        self._suite_hash = hashlib.sha256(calibration.tobytes()).hexdigest()
        self._run_length = float(rows_between_false_alarms)
        self._ranks = int(calibration_sizes(fit_of(suite)).min()) + 1
        self._calibration_dependence = float(fit_of(suite).traits[COMBINED].dependence)
        self._cells = min(self._ranks, _MOST_CELLS)
        self._payoffs = bets.payoffs(self._cells)
        self._normal_scores = bets.normal_scores(self._cells)
        self.reset()

    def __repr__(self) -> str:
        if not self.alarmed:
            return f"DriftMonitor({self.rows} rows, no alarm)"
        return (
            f"DriftMonitor({self.rows} rows, alarmed at row {self.alarmed_at} for a change near "
            f"row {self.change_began_at})"
        )

    @property
    def rows(self) -> int:
        """How many rows have come since the last `reset`."""
        return self._state.rows

    @property
    def alarmed(self) -> bool:
        """Whether the monitor has alarmed. An alarm stands until `reset`."""
        return self._state.alarmed_at is not None

    @property
    def alarmed_at(self) -> int | None:
        """The row that raised the alarm, counted from 0."""
        return self._state.alarmed_at

    @property
    def change_began_at(self) -> int | None:
        """The most likely first row of the change, or None before an alarm."""
        state = self._state
        return (
            int(state.trough_at[(state.wealth + state.stakes).argmax()]) if self.alarmed else None
        )

    @property
    def dependence(self) -> float:
        """How many rows currently count as one independent row. Alarm delays grow in proportion."""
        return self._state.dependence

    def update(self, p_values: Array) -> bool:
        """Add one p-value or a batch, in the stream's order. Returns whether it has alarmed."""
        cells, state = bets.cells_of(_as_p_values(p_values), self._cells), self._state
        end = state.rows + len(cells)
        while len(cells) and not self.alarmed:
            room = state.stretch_end - state.rows
            self._bet_on(cells[:room])
            cells = cells[room:]
            if state.rows == state.stretch_end and not self.alarmed:
                self._start_stretch()
        state.rows = end
        return self.alarmed

    def reset(self) -> None:
        """Forget the stream and any alarm."""
        self._state = _State(max(AT_FIRST, self._calibration_dependence))

    def state_dict(self) -> dict[str, Any]:
        """The state as numbers and strings of a fixed size, for `json` or `torch.save`."""
        return self._identity() | {name: _packed(each) for name, each in vars(self._state).items()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume from the `state_dict` of a monitor with the same suite and false-alarm setting."""
        if missing := self.state_dict().keys() - state_dict.keys():
            raise ValueError(f"This is not a DriftMonitor's state: it lacks {sorted(missing)}.")
        for name, own in self._identity().items():
            if state_dict[name] != own:
                raise ValueError(
                    f"The state is of a monitor with another `{name}`: {state_dict[name]}, where "
                    f"this one has {own}. Make the monitor as it was made then, or start afresh."
                )
        likes = vars(self._state).items()
        self._state = _State(**{name: _unpacked(state_dict[name], like) for name, like in likes})

    def plot(self) -> "Figure":
        """Plot the p-values and evidence of the latest 8,192 rows, ending at any alarm."""
        from lightning_ood.plots.stream import stream_figure

        rows = self._recent_rows()
        return stream_figure(
            rows,
            (self._state.cells[rows % _RECENT] + 1) / self._cells,
            np.exp(self._state.evidence[rows % _RECENT].astype(float)),
            self._run_length,
            self.change_began_at,
        )

    def _identity(self) -> dict[str, Any]:
        return {
            "version": _VERSION,
            "suite": f"{self._suite_hash[:16]}/{self._ranks - 1}",
            "rows_between_false_alarms": self._run_length,
        }

    def _recent_rows(self) -> np.ndarray:
        end = self.rows if self.alarmed_at is None else self.alarmed_at + 1
        return np.arange(max(end - _RECENT, 0), end)

    def _bet_on(self, cells: np.ndarray) -> None:
        """Update each bet's Shiryaev-Roberts statistic, `R = (R + 1) e`, up to the first alarm.

        Each sum continues in order from the previous row, so not even rounding depends on batching.
        """
        state, payoffs = self._state, self._payoffs[cells]
        rows = np.arange(state.rows, state.rows + len(cells))
        paid = _running(np.add, state.paid, payoffs)
        # Given the rows so far, a bet's expected payoff is its mean over them and the calibration
        # rows, as in Polya's urn. Dividing by that price cancels the calibration's sampling error.
        # Calibration rows may have been shuffled, so assume that they are at least as dependent as
        # the stream.
        prior = self._ranks * min(1.0, state.dependence / self._calibration_dependence)
        prices = np.maximum((prior + paid[:-1]) / (prior + rows[:, None]), 1)
        wealth = _running(np.add, state.wealth, np.log(payoffs / prices) / state.dependence)
        stakes = _running(np.logaddexp, state.stakes, -wealth[:-1])
        # Only rows after an alarm could overflow.
        evidence = np.exp(np.minimum(wealth[1:] + stakes[1:], 700)).sum(1) / len(bets.CHANGES)

        count, alarms = len(cells), evidence >= self._run_length
        if alarms.any():
            count = int(alarms.argmax()) + 1
            state.alarmed_at = state.rows + count - 1
        lows = wealth[:count].min(0)
        np.copyto(state.trough_at, state.rows + wealth[:count].argmin(0), where=lows < state.trough)
        state.trough = np.minimum(state.trough, lows)
        state.paid, state.wealth, state.stakes = paid[count], wealth[count], stakes[count]
        places = rows[:count] % _RECENT
        state.cells[places], state.evidence[places] = cells[:count], np.log(evidence[:count])
        state.rows += count

    def _start_stretch(self) -> None:
        """Measure the dependence again, and set the row at which the next stretch ends."""
        state = self._state
        recent = self._normal_scores[state.cells[self._recent_rows() % _RECENT]]
        state.dependence = stream_dependence(
            recent, self._normal_scores[0], state.rows, self._calibration_dependence
        )
        state.stretch_end += min(math.ceil(state.rows / 4), _LONGEST_STRETCH)
        # Restart wealth from 0, or it would keep falling until it lost all precision.
        state.stakes, state.trough = state.stakes + state.wealth, state.trough - state.wealth
        state.wealth = np.zeros_like(state.wealth)


def _running(operation: np.ufunc, first: np.ndarray, rest: np.ndarray) -> np.ndarray:
    return operation.accumulate(np.concatenate([first[None], rest]))


def _packed(value: Any) -> Any:
    """An array as text, which keeps every bit and, unlike a list in JSON, `-inf`."""
    return base64.b64encode(value.tobytes()).decode() if isinstance(value, np.ndarray) else value


def _unpacked(value: Any, like: Any) -> Any:
    if not isinstance(like, np.ndarray):
        return value
    return np.frombuffer(base64.b64decode(value), like.dtype).reshape(like.shape).copy()


def _as_p_values(given: Array) -> np.ndarray:
    if hasattr(given, "p_value"):
        raise ValueError("`p_values` is a guard's whole result. Pass its `.p_value`.")
    tensor = as_tensor(given, "p_values")
    if tensor.dtype is torch.bool:
        raise ValueError("`p_values` holds booleans. Pass the p-values, not `is_ood`.")
    if tensor.squeeze().ndim > 1:
        raise ValueError(
            f"`p_values` must hold one value a row, found shape {list(tensor.shape)}. "
            "Give each stream a monitor of its own."
        )
    values = tensor.cpu().double().numpy().reshape(-1)
    if not (valid := (values >= 0) & (values <= 1)).all():
        raise ValueError(
            f"`p_values` must lie from 0 to 1, found {values[~valid][0]}. Pass what "
            "`guard(x).p_value` or `suite.p_value` gives, not scores."
        )
    return values
