"""The timing loops and their statistics, on a clock that only the calls move."""

import gc
import threading
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest

from hotlap.measure import load
from hotlap.measure.capacity import highest_rate
from hotlap.measure.latencies import Latencies, calls_needed
from hotlap.measure.load import Turn, closed_loop, open_loop, poisson_arrivals
from hotlap.measure.noise import spread


class Clock:
    now = 0.0

    def read(self):
        self.now += 1e-9
        return self.now

    def spend(self, seconds):
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()

    class Event(threading.Event):
        def wait(self, timeout=None):
            clock.spend(timeout)

    monkeypatch.setattr(load, "time", SimpleNamespace(perf_counter=clock.read, sleep=clock.spend))
    monkeypatch.setattr(load, "threading", SimpleNamespace(**{**vars(threading), "Event": Event}))
    monkeypatch.setattr(load, "_WAKE_EARLY", 0.0)
    return clock


def recorded(seconds):
    latencies = Latencies()
    latencies.add(seconds)
    return latencies


def test_percentiles_match_numpy():
    times = np.random.default_rng(0).lognormal(-7, 1, 20_000)
    latencies = recorded(times[:7000])
    latencies.merge(recorded(times[7000:]))
    expected = np.quantile(times, [0.5, 0.9, 0.95, 0.99, 0.999], method="inverted_cdf")
    assert list(latencies.percentiles().values()) == pytest.approx(expected, rel=1e-3)
    assert (latencies.mean, latencies.slowest) == pytest.approx((times.mean(), times.max()))
    assert sum(count for _, count in latencies.histogram(48)) == 20_000


@pytest.mark.parametrize(("name", "needed"), [("p50", 5), ("p90", 29), ("p95", 59), ("p99", 299), ("p99.9", 2995)])
def test_a_percentile_is_withheld_until_the_sample_supports_it(name, needed):
    assert calls_needed(float(name[1:]) / 100) == needed
    assert recorded([1.0] * (needed - 1)).percentiles()[name] is None
    assert recorded([1.0] * needed).percentiles()[name] == 1.0


def test_each_call_is_timed_and_the_inputs_rotate(clock):
    turn = closed_loop([(clock.spend, (0.001,)), (clock.spend, (0.003,))], count=10, settle=0.02)
    assert turn.latencies.count == 10
    assert (turn.latencies.fastest, turn.latencies.slowest) == pytest.approx((0.001, 0.003), rel=1e-4)
    assert turn.finished / turn.seconds == pytest.approx(500, rel=1e-4)


def test_a_duration_ends_the_loop(clock):
    assert closed_loop([(clock.spend, (0.003,))], seconds=0.1).latencies.count == 34


def test_callers_overlap_and_share_the_count():
    all_inside = threading.Barrier(4)
    assert closed_loop([(all_inside.wait, (60,))], count=12, callers=4).latencies.count == 12


@pytest.mark.parametrize("callers", [1, 3])
def test_a_failing_call_ends_every_caller(callers):
    calls = [(int, ())] * 50 + [(int, ("no number",))]
    with pytest.raises(ValueError, match="no number"):
        closed_loop(calls, seconds=600, callers=callers)
    assert gc.isenabled()


def test_memory_does_not_grow_with_the_calls():
    tracemalloc.start()
    turn = closed_loop([(int, ())], count=5 * load._CHUNK)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert turn.latencies.count == 5 * load._CHUNK
    assert peak < 8 * 8 * load._CHUNK


def test_arrivals_are_poisson():
    gaps = np.diff([at for at, _ in zip(poisson_arrivals(200, 0), range(20_000), strict=False)])
    assert (gaps.mean(), gaps.std()) == pytest.approx((0.005, 0.005), rel=0.03)


def test_the_queue_agrees_with_theory(clock):
    # M/D/1 at a load of 0.6: the mean wait is 0.6 / (2 * 0.4) service times.
    turn = open_loop([(clock.spend, (0.001,))], 600, 30_000)
    assert turn.latencies.mean == pytest.approx(0.00175, rel=0.05)
    assert turn.demand == pytest.approx(0.6, rel=0.01)
    assert turn.finished / turn.seconds == pytest.approx(600, rel=0.03)


def test_a_stall_counts_against_every_call_that_it_delays(clock):
    calls = [(clock.spend, (1.0 if number == 100 else 0.001,)) for number in range(1000)]
    assert closed_loop(calls, count=1000).latencies.quantile(0.95) < 0.002
    assert open_loop(calls, 100, 1000).latencies.quantile(0.95) > 0.3


def test_a_hopeless_schedule_is_abandoned(clock):
    calls = [(clock.spend, (0.01,))]
    by_time, by_tail = open_loop(calls, 1e4, 10**9, time_limit=1), open_loop(calls, 1e4, 1000, p99_limit=0.05)
    assert by_time.abandoned and by_time.finished == 100 and by_time.demand > 1
    assert by_tail.abandoned and by_tail.finished < 20


def test_the_highest_rate_is_found_and_confirmed():
    def server(rate):
        return Turn(recorded([0.02 if rate > 370 else 0.005] * 300), demand=rate / 1000)

    trials = highest_rate(server, 1000, 0.01)
    assert trials[-1].held and 345 < trials[-1].rate <= 370
    assert trials[-1].rate in [trial.rate for trial in trials[:-1]]
    assert not any(trial.held for trial in highest_rate(server, 1000, 0.001))


def test_a_lucky_trial_is_not_the_answer():
    lucky = iter([True])

    def server(rate):
        return Turn(recorded([0.005 if rate < 450 or next(lucky, False) else 0.02] * 300))

    assert highest_rate(server, 1000, 0.01)[-1].rate == 400


def test_spread_tells_a_noisy_run():
    assert spread([10, 10.1, 10.2, 10.1, 30, 10]) < 0.1 < spread([10, 12, 14, 10, 13, 11])
