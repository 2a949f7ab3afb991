"""Timing calls side by side, and printing the tables' rows."""

import ctypes
import re
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from scipy.stats import spearmanr

COLUMNS = ["Work", "Ours", "Beside", "Theirs", "Ratio", "Target", "Our peak MB", "Agreement"]


class Timed(NamedTuple):
    """A call returns this if it knows its time better than the clock around it."""

    result: Any
    seconds: float


class Best(NamedTuple):
    result: Any
    seconds: float
    megabytes: float


def clock():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def _timed(call):
    started = clock()
    result = call()
    return result if isinstance(result, Timed) else Timed(result, clock() - started)


def _first_run(call):
    """With the growth in memory at its peak: the GPU's if it is in use. Needs glibc."""
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return Best(*_timed(call), (torch.cuda.max_memory_allocated() - before) / 2**20)
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _kilobytes("VmRSS")
    return Best(*_timed(call), max(0, _kilobytes("VmHWM") - before) / 2**10)


def _kilobytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def fastest(calls, seconds=2.0, least=3):
    """Each call's best run. They take turns, so that a drift in the machine's speed hits all."""
    first = {name: _first_run(call) for name, call in calls.items()}
    times = {name: [run.seconds] for name, run in first.items()}
    for turn in range(1, 200):
        for name, done in times.items():
            if sum(done) < seconds or (turn < least and sum(done) < 20):
                done.append(_timed(calls[name]).seconds)
    return {name: run._replace(seconds=min(times[name])) for name, run in first.items()}


def close(ours, theirs, tolerance=1e-4):
    ours, theirs = (torch.as_tensor(each).double().cpu() for each in (ours, theirs))
    error = ((ours - theirs).abs() / theirs.abs().clamp_min(1e-2)).max()
    assert error < tolerance, f"results differ by {error:.1e}"
    return f"within {error:.0e}" if error else "equal"


def ranked_alike(ours, theirs):
    if len(ours) == 1:
        return ""
    correlation = spearmanr(ours.cpu(), theirs.cpu()).statistic
    assert correlation > 0.99, f"Spearman is only {correlation:.4f}"
    return f"Spearman {correlation:.4f}"


def rounded(value):
    return f"{float(f'{value:.3g}'):,g}"


def duration(seconds):
    return f"{rounded(seconds)} s" if seconds >= 1 else f"{rounded(seconds * 1e3)} ms"


def row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def heading(columns):
    row(*columns)
    print("|---" * len(columns) + "|")


def compare(work, ours, peers=None, agree=None, target=None, **options):
    """Print ours beside the fastest of `peers`. `target` is for their time over ours."""
    found = fastest({"": ours, **(peers or {})}, **options)
    own, beside, agreement = found.pop(""), [""] * 4, ""
    if found:
        name = min(found, key=lambda name: found[name].seconds)
        ratio = found[name].seconds / own.seconds
        verdict = target and f"{rounded(target)}x{'' if ratio >= target else ', **missed**'}"
        beside = [name, duration(found[name].seconds), f"{rounded(ratio)}x", verdict or ""]
        agreement = agree(own.result, found[name].result) if agree else ""
    row(work, duration(own.seconds), *beside, f"{own.megabytes:,.0f}", agreement)
