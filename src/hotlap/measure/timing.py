"""Timing calls in short turns, which a race interleaves between its contestants."""

import gc
import math
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

Call = tuple[Callable[..., Any], tuple[Any, ...]]
"""A function and its arguments, kept apart so that no wrapper is timed."""

_WARM_SHARE = 0.15
_QUIET_STEP = 0.003
_QUIET_LIMIT = 0.5  # LLVM's OpenMP spins for 200 ms
_WARM_RUNS, _MOST_RUNS, _ENOUGH_SECONDS = 2, 10, 2.0


def take_turn(calls: Sequence[Call], seconds: float, callers: int = 1) -> float:
    """Seconds per call, over whole passes through `calls` that last about `seconds`, after a short warm-up.

    With several callers it is wall time over the calls that they finish together.
    """
    collecting = gc.isenabled()
    gc.disable()
    try:
        _passes(calls[:1], seconds * _WARM_SHARE)
        if callers == 1:
            return statistics.median(_passes(calls, seconds)) / len(calls)
        with ThreadPoolExecutor(callers) as pool:
            turns = list(pool.map(lambda _: _passes(calls, seconds), range(callers)))
        return 1 / sum(len(passes) * len(calls) / sum(passes) for passes in turns)
    finally:
        if collecting:
            gc.enable()


def _passes(calls: Sequence[Call], seconds: float) -> list[float]:
    clock, passes = time.perf_counter, []
    start = clock()
    end = start + seconds
    while True:
        for function, arguments in calls:
            function(*arguments)
        now = clock()
        passes.append(now - start)
        if now >= end:
            return passes
        start = now


def booking_tick() -> float:
    """How often the system books threads' time, in seconds, at the slowest."""
    return 1 / 64 if sys.platform == "win32" else 0.01


def wait_until_quiet() -> None:
    """Return once this process's thread pools have stopped spinning, so that they take no cores from the next turn."""
    deadline = time.monotonic() + _QUIET_LIMIT
    # Another thread's time is booked only at a tick, so calm proves nothing until it has lasted for one.
    calm, enough = 0, math.ceil(booking_tick() / _QUIET_STEP) * (2 if sys.platform == "win32" else 1)
    while calm < enough and time.monotonic() < deadline:
        before = time.process_time()
        time.sleep(_QUIET_STEP)
        calm = calm + 1 if time.process_time() - before < 0.2 * _QUIET_STEP else 0


def peak_memory() -> int:
    """The most memory that this process has held, in bytes."""
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    if sys.platform == "linux":  # there getrusage carries the parent's peak across exec
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def repeat(run: Callable[[], Any]) -> list[Any]:
    """The results of a few runs, after some that warm it up."""
    results, deadline = [run() for _ in range(_WARM_RUNS + 1)], time.monotonic() + _ENOUGH_SECONDS
    while len(results) < _WARM_RUNS + _MOST_RUNS and time.monotonic() < deadline:
        results.append(run())
    return results[_WARM_RUNS:]
