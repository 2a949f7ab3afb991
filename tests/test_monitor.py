import io
import json
from functools import cache

import numpy as np
import pytest
import torch
from scipy.signal import lfilter
from torch import nn

from lightning_ood import DetectorSuite, GuardedModel, NotFittedError
from lightning_ood.monitor import DriftMonitor


def autoregressive(rng, rows, correlation):
    start, innovations = rng.normal(size=1), rng.normal(size=rows)
    scale = (1 - correlation**2) ** 0.5
    return lfilter([scale], [1, -correlation], innovations, zi=correlation * start)[0]


def copies(rng, rows):
    return rng.normal(size=rows // 5).repeat(5)


def windows(rng, rows):
    return np.convolve(autoregressive(rng, rows + 15, 0.9) ** 2, np.ones(16), "valid")


SCORES = {
    "independent": lambda rng, rows: rng.normal(size=rows),
    "discrete": lambda rng, rows: rng.poisson(1, rows),
    "copies": copies,
    "near copies": lambda rng, rows: copies(rng, rows) + 0.2 * rng.normal(size=rows),
    "AR(1)": lambda rng, rows: autoregressive(rng, rows, 0.9),
    "AR(1) distances": lambda rng, rows: autoregressive(rng, rows, 0.9) ** 2,
    "AR(1) windows": windows,
}


@cache
def suite_with(calibration_rows, seed=0):
    rows = np.random.default_rng(seed).normal(size=(200 + calibration_rows, 2))
    return DetectorSuite(["mahalanobis"]).fit(rows[:200]).calibrate(rows[200:])


def p_values(scores, calibration):
    return 1 - np.sort(calibration).searchsorted(scores) / (len(calibration) + 1)


def changing(seed=0, at=3000, rows=4000, shift=1.0, share=1.0, kind="independent"):
    """P-values among 1,000 calibration rows, of which a share moves from row `at` on."""
    rng = np.random.default_rng(seed)
    scores = SCORES[kind](rng, rows)
    scores[at:] += shift * (rng.random(rows - at) < share)
    return p_values(scores, rng.normal(size=1000))


def after(stream, calibration_rows=1000, **options):
    monitor = DriftMonitor(suite_with(calibration_rows), **options)
    monitor.update(stream)
    return monitor


def run_lengths(kind, calibration_rows, promised, rows, runs, shuffled=False):
    """The rows for each false alarm. Every run has a calibration set of its own."""
    rng, monitor = np.random.default_rng(0), DriftMonitor(suite_with(calibration_rows), promised)
    watched = alarms = 0
    for _ in range(runs):
        spacing = 1 if shuffled else 20
        calibration = SCORES[kind](rng, spacing * calibration_rows)[::spacing]
        monitor.reset()
        alarms += monitor.update(p_values(SCORES[kind](rng, rows), calibration))
        watched += monitor.alarmed_at or rows
    return watched / max(alarms, 1)


@pytest.mark.parametrize("calibration_rows", [100, 1000, 10_000])
@pytest.mark.parametrize("kind", SCORES)
def test_false_alarms_are_as_rare_as_promised(kind, calibration_rows):
    assert run_lengths(kind, calibration_rows, promised=5000, rows=5000, runs=15) > 5000


@pytest.mark.parametrize("kind", ["copies", "AR(1) windows"])
def test_calibration_rows_may_hide_their_dependence(kind):
    assert run_lengths(kind, 500, promised=10_000, rows=5000, runs=25, shuffled=True) > 10_000


@pytest.mark.parametrize("spacing", [1, 40])
def test_a_suite_on_overlapping_windows(spacing):
    """Calibrated on consecutive windows, and on windows that are far apart."""

    def series(rows):
        return np.lib.stride_tricks.sliding_window_view(autoregressive(rng, rows + 7, 0.9), 8)

    rng = np.random.default_rng(0)
    suite, false_alarms = DetectorSuite(["mahalanobis"]).fit(series(3000)), 0
    for _ in range(10):
        monitor = DriftMonitor(suite.calibrate(series(1000 * spacing)[::spacing]))
        false_alarms += monitor.update(suite.p_value(series(10_000)))
        assert monitor.update(suite.p_value(2 * series(200)))
    assert false_alarms <= 1


@pytest.mark.parametrize("kind", ["independent", "copies"])
def test_a_small_calibration_set_lasts_on_long_streams(kind):
    assert run_lengths(kind, 100, promised=100_000, rows=50_000, runs=15) > 100_000


@pytest.mark.parametrize(
    ("change", "most_rows"),
    [
        ({"shift": 9}, 4),
        ({"shift": 1}, 40),
        ({"shift": 0.5}, 150),
        ({"shift": 9, "share": 0.1}, 60),
        ({"shift": 1, "kind": "copies"}, 200),
        ({"shift": 2, "kind": "AR(1)"}, 200),
        ({"shift": 9, "at": 0}, 25),
        ({"shift": 9, "share": 0.1, "at": 0}, 200),
    ],
)
def test_changes_are_found_soon_and_dated(change, most_rows):
    at = change.get("at", 3000)
    monitors = [after(changing(seed, **change)) for seed in range(9)]
    assert all(monitor.alarmed for monitor in monitors)
    assert 0 <= np.median([monitor.alarmed_at - at for monitor in monitors]) < most_rows
    assert np.median([abs(monitor.change_began_at - at) for monitor in monitors]) <= most_rows / 4


def test_a_slow_drift_is_not_learned_as_normal():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=50_000) + np.linspace(0, 0.5, 50_000)
    assert after(p_values(scores, rng.normal(size=1000))).alarmed


def test_rows_like_the_calibration_rows_never_count_as_a_change():
    assert not after(np.r_[np.ones(5000), changing(shift=0)]).alarmed


def test_batches_and_types_do_not_matter():
    stream = changing(at=1200, rows=1500)
    expected = after(stream).state_dict()
    assert expected["alarmed_at"] >= 1200
    cuts = np.sort(np.random.default_rng(0).integers(1500, size=60))
    for batches in (
        stream.tolist(),
        [[], *(batch.tolist() for batch in np.split(stream, cuts))],
        torch.tensor(stream, dtype=torch.float32, requires_grad=True)[:, None].split(32),
    ):
        monitor = DriftMonitor(suite_with(1000))
        assert [monitor.update(batch) for batch in batches][-1] is True
        assert monitor.state_dict() == expected


def test_an_alarm_stands_until_reset():
    monitor = after(changing())
    found = monitor.alarmed_at, monitor.change_began_at
    assert monitor.update(np.ones(9000))
    assert (monitor.rows, monitor.alarmed_at, monitor.change_began_at) == (13_000, *found)
    monitor.reset()
    assert monitor.state_dict() == after([]).state_dict()
    assert monitor.change_began_at is None


def through_torch(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def through_json(state):
    return json.loads(json.dumps(state, allow_nan=False))


@pytest.mark.parametrize("stored", [through_torch, through_json])
@pytest.mark.parametrize("stop", [0, 9010, 9900])
def test_state_survives_a_restart(stored, stop, tmp_path):
    stream = changing(at=9000, rows=10_000, kind="copies")
    suite_with(1000).save(tmp_path / "suite.safetensors")
    restarted = DriftMonitor(DetectorSuite.load(tmp_path / "suite.safetensors"))
    restarted.load_state_dict(stored(after(stream[:stop]).state_dict()))
    assert restarted.update(stream[stop:])
    assert restarted.state_dict() == after(stream).state_dict()


def test_state_does_not_grow():
    short, long = (after(changing(at=rows, rows=rows)).state_dict() for rows in (10, 20_000))
    assert len(json.dumps(long)) < len(json.dumps(short)) + 50


def test_foreign_state_is_refused():
    state = after(changing()).state_dict()
    with pytest.raises(ValueError, match="another `suite`"):
        DriftMonitor(suite_with(1000, seed=1)).load_state_dict(state)
    with pytest.raises(ValueError, match="another `rows_between_false_alarms`"):
        DriftMonitor(suite_with(1000), 5000).load_state_dict(state)
    with pytest.raises(ValueError, match="not a DriftMonitor's state"):
        after([]).load_state_dict({"weight": 1})


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([0.5, 3.0], "not scores"),
        ([float("nan")], "found nan"),
        ([True, False], "is_ood"),
        (np.full((4, 2), 0.5), "one value a row"),
        (None, "missing"),
    ],
)
def test_other_input_is_refused_and_changes_nothing(given, message):
    monitor = after([0.5])
    with pytest.raises(ValueError, match=message):
        monitor.update(given)
    assert monitor.rows == 1


def test_mistaken_arguments_are_named():
    with pytest.raises(NotFittedError, match="not calibrated"):
        DriftMonitor(DetectorSuite().fit(torch.randn(100, 2)))
    with pytest.raises(ValueError, match="1 / rate"):
        DriftMonitor(suite_with(100), 1e-5)
    with pytest.raises(TypeError, match=r"guard\.suite"):
        DriftMonitor(nn.Identity())


def test_it_watches_a_guard():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3)), torch.randn(2400, 8)
    guard = GuardedModel.fit(model, x[:1000], x[1000:2000], task="multiclass")
    monitor, video = DriftMonitor(guard.suite), x[2000:].repeat_interleave(5, dim=0)
    assert not monitor.update(guard(video).p_value)
    assert monitor.update(guard(2 * video[:200]).p_value)
    with pytest.raises(ValueError, match=r"Pass its `\.p_value`"):
        monitor.update(guard(video))


def test_the_plot_ends_at_the_alarm():
    stream = changing(at=9000, rows=20_000)
    monitor = after(stream)
    upper, lower = monitor.plot().axes
    rows, drawn = upper.lines[0].get_data()
    assert rows[-1] == monitor.alarmed_at
    np.testing.assert_allclose(drawn, stream[rows])
    assert lower.lines[0].get_ydata()[-1] > 99_000
    after([]).plot().savefig(io.BytesIO())
