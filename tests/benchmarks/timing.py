"""Timing two calls side by side, and printing the table's rows."""

import ctypes
import re
import time
from pathlib import Path

import numpy as np
import torch
from scipy.stats import spearmanr

HEADER = "| Work | Ours | Beside | Theirs | Ratio | Our peak MB | Agreement |\n" + "|---" * 7 + "|"


def _kilobytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def _timed(call):
    started = time.perf_counter()
    result = call()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return result, time.perf_counter() - started


def _first_run(call):
    """The result, the seconds, and the MB by which the process's memory peaked. Needs glibc."""
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _kilobytes("VmRSS")
    return *_timed(call), (_kilobytes("VmHWM") - before) / 1024


def fastest(calls, seconds=2.0, least=2):
    """For each call its result, best time and peak. They take turns, so that drift hits all."""
    first = {name: _first_run(call) for name, call in calls.items()}
    times = {name: [run[1]] for name, run in first.items()}
    for turn in range(1, 200):
        for name, done in times.items():
            if sum(done) < seconds or (turn < least and sum(done) < 15):
                done.append(_timed(calls[name])[1])
    return {name: (result, min(times[name]), peak) for name, (result, _, peak) in first.items()}


def close(ours, theirs, tolerance=1e-4):
    ours, theirs = (torch.as_tensor(each).double().cpu() for each in (ours, theirs))
    error = ((ours - theirs).abs() / theirs.abs().clamp_min(1e-2)).max()
    assert error < tolerance, f"results differ by {error:.1e}"
    return f"within {error:.0e}"


def ranked_alike(ours, theirs):
    correlation = spearmanr(ours.cpu(), theirs.cpu()).statistic if len(ours) > 1 else np.nan
    assert not correlation < 0.99, f"Spearman is only {correlation:.4f}"
    return f"Spearman {correlation:.4f}" if len(ours) > 1 else ""


def duration(seconds):
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def compare(work, ours, peers, agree=None, **options):
    """Print one row: ours beside the fastest of `peers`. The ratio is their time over ours."""
    found = fastest({"": ours, **peers}, **options)
    result, seconds, peak = found.pop("")
    name = min(found, key=lambda name: found[name][1], default="")
    theirs = (
        [duration(found[name][1]), f"{float(f'{found[name][1] / seconds:.3g}'):,g}x"]
        if name
        else ["", ""]
    )
    agreement = agree(result, found[name][0]) if agree else ""
    cells = [work, duration(seconds), name, *theirs, f"{peak:.0f}", agreement]
    print(f"| {' | '.join(cells)} |", flush=True)
