"""Timing a call's launches one at a time."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hotlap.native import threads
from hotlap.native.runner import NativeModel, NativeSegment, plain_array
from hotlap.native.schedule import encode, launches_of, place, threads_for


class Timed(NamedTuple):
    label: str
    seconds: float
    multiply_adds: int
    """Before any padding is skipped."""


def stopwatch(model: NativeModel, feed: dict[str, Any]) -> Callable[[], list[Timed]]:
    """A function that makes the call, and gives each launch's time."""
    if (values := model.run(feed)) is None:
        raise RuntimeError("native leaves this call to the source")
    steps: list[tuple[str, int, Callable[[], Any]]] = []
    for segment, call in model.segments:
        arrays = [values[name] for name in segment.inputs]
        label = "ONNX Runtime" if segment.model else "labels"
        steps += _launches(call, arrays) if isinstance(call, NativeSegment) else [(label, 0, partial(call, arrays))]

    def timed() -> list[Timed]:
        times = []
        for label, work, step in steps:
            start = time.perf_counter()
            step()
            times.append(Timed(label, time.perf_counter() - start, work))
        return times

    return timed


def _launches(segment: NativeSegment, arrays: list[Any]) -> list[tuple[str, int, Callable[[], Any]]]:
    arrays = [plain_array(array) for array in arrays]
    launches, outputs = launches_of(*segment.traced(arrays), segment.target)
    memory = (threads.aligned_bytes(place(launches)), *arrays, *(np.empty(view.shape, view.dtype) for view in outputs))

    thread_count = threads_for(launches, segment.thread_count)

    def alone(launch: Any) -> Callable[[], Any]:
        words = encode([launch], segment.target, thread_count, [(each.dtype.name, each.size) for each in memory])
        return partial(lambda _: threads.pool().call((words, *memory)), launch)  # which holds its constants

    return [(launch.label, launch.multiply_adds, alone(launch)) for launch in launches]
