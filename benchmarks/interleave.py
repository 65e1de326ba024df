"""A stopwatch that shares no code with hotlap's own, so that it can check hotlap's figures."""

import random
import statistics
import time

import numpy as np

SPIN_DOWN = 0.08  # ONNX Runtime's idle threads spin for about 40 ms


def check(what, value, met, target):
    print(f"{'met   ' if met else 'MISSED'} {what}: {value} (target {target})", flush=True)


def calls(path, batch=1):
    arrays = dict(np.load(path))
    count = len(next(iter(arrays.values())))
    return [{name: array[row : row + batch] for name, array in arrays.items()} for row in range(0, count, batch)]


def speedups(contestants, feeds, rounds=11, seconds=0.15):
    """By name: the median of the rounds' ratios to the first contestant, and the median latency in seconds."""
    first = next(iter(contestants.values()))
    first(feeds[0])
    start = time.perf_counter()
    first(feeds[0])
    count = max(2, int(seconds / (time.perf_counter() - start)))
    times = {name: [] for name in contestants}
    for number in range(rounds):
        batch = [feeds[(number * count + at) % len(feeds)] for at in range(count)]
        for name in random.Random(number).sample(list(contestants), len(contestants)):
            run = contestants[name]
            time.sleep(SPIN_DOWN)
            for feed in batch[: 1 + count // 8]:
                run(feed)
            start = time.perf_counter()
            for feed in batch:
                run(feed)
            times[name].append((time.perf_counter() - start) / count)
    base = next(iter(times.values()))
    return {
        name: (statistics.median(b / t for b, t in zip(base, own, strict=True)), statistics.median(own))
        for name, own in times.items()
    }


def error(expected, run, feeds):
    got = np.array([run(feed) for feed in feeds], np.float64)
    return float(np.linalg.norm(got - expected) / np.linalg.norm(expected))
