"""A fixed piece of work that involves no runtime, whose time tells how fast the CPU itself is at this moment."""

import contextlib
import os
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

YARDSTICK = f"tanh, numpy {np.__version__}"
"""Times compare only under the same name."""
_VALUES, _REPEATS = 16384, 12
_MOST_CORES = 8
_IDLE, _ONE_CORE = 0.25, 1.25


def time_yardstick(busy_cores: float) -> float | None:
    """Its seconds where a model just ran: on this core or, if the model kept more busy, averaged over the cores.

    None if the model left the CPU idle, whose speed then says nothing about the model's.
    """
    if busy_cores < _IDLE:
        return None
    if sys.platform != "linux" or busy_cores < _ONE_CORE:
        return _seconds()
    cores = sorted(os.sched_getaffinity(0))
    with ThreadPoolExecutor(1) as visitor:  # a thread of its own, so that the caller's is never pinned
        return statistics.fmean(visitor.map(_seconds_on, cores[:: -(-len(cores) // _MOST_CORES)]))


def _seconds_on(core: int) -> float:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # a sandbox may forbid it
            os.sched_setaffinity(0, {core})
    return _seconds()


def _seconds() -> float:
    """Vector arithmetic within the cache, which a lower clock or a busy sibling core slows as it does a model."""
    values = np.linspace(-3, 3, _VALUES, dtype=np.float32)
    results, times = np.empty_like(values), []
    for _ in range(_REPEATS):
        start = time.perf_counter()
        np.tanh(values, results)
        times.append(time.perf_counter() - start)
    return statistics.median(times)
