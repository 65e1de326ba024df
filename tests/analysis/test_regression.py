"""The rule behind --baseline, on written times."""

import os
from types import SimpleNamespace

import pytest

from hotlap.analysis import baseline
from hotlap.measure.regression import Best, Moment, change_since
from hotlap.measure.yardstick import YARDSTICK, time_yardstick


def run(model, yardstick):
    return Best(model, Moment(yardstick, model))


@pytest.mark.parametrize(
    ("before", "runs", "regressed"),
    [
        pytest.param(run(10, 1), [run(13, 1)], True, id="slower"),
        pytest.param(run(10, 1), [run(10.9, 1)], False, id="within the threshold"),
        pytest.param(run(10, 1), [run(15, 1), run(10.2, 1), run(14, 1)], False, id="one quiet run"),
        pytest.param(run(10, 1), [run(13, 1.6)], False, id="a slow machine now"),
        pytest.param(run(13, 1.6), [run(13, 1)], True, id="a slow machine then"),
        pytest.param(run(13, 1.6), [run(10, 1)], False, id="a slow machine then, and the same model"),
        pytest.param(Best(10, Moment(1.6, 15)), [run(10, 1)], False, id="a quiet spell that the yardstick missed"),
        pytest.param(Best(10), [run(13, 1.6)], True, id="no yardstick"),
        pytest.param(Best(0.002), [Best(0.0026)], False, id="under a microsecond"),
    ],
)
def test_a_regression_is_the_models_and_not_the_machines(before, runs, regressed):
    assert change_since(before, Best.among(runs), 0.1).regressed is regressed


def verdict(before, after):
    change = change_since(before, after, 0.1)
    return "regressed" if change.regressed else "inconclusive" if change.inconclusive else "passed"


def test_a_baseline_that_other_programs_slowed_proves_less():
    starved = Best(40, other_load=0.5, cores=1)
    assert verdict(starved, Best(21, cores=2)) == "passed"
    assert verdict(starved, Best(30, cores=2)) == "inconclusive"
    assert verdict(starved, Best(50, cores=2)) == "regressed"
    assert verdict(starved, Best(40, cores=1)) == "passed"  # it has no use for the core that they took
    assert verdict(starved, Best(40, other_load=0.45, cores=1.1)) == "passed"


def test_the_fastest_call_does_not_speak_for_the_others():
    before = Best(1, by_shape={"small": 1, "large": 9}, mean=6)
    assert verdict(before, Best(1, by_shape={"small": 1, "large": 12}, mean=7)) == "regressed"
    assert verdict(before, Best(1, by_shape={"small": 1, "large": 9.5}, mean=9)) == "passed"
    assert verdict(Best(1, mean=2), Best(1, mean=4)) == "regressed"
    assert verdict(Best(1, mean=2), Best(1, mean=4, other_load=0.5)) == "passed"


def test_other_programs_can_explain_a_long_call_only():
    assert verdict(Best(10), Best(18, other_load=0.5)) == "inconclusive"
    assert verdict(Best(10), Best(30, other_load=0.5)) == "regressed"
    assert verdict(Best(10), Best(10, other_load=0.5)) == "passed"
    assert verdict(Best(18, other_load=0.5), Best(24, other_load=0.5)) == "regressed"
    assert verdict(Best(0.04), Best(0.052, other_load=0.5)) == "regressed"


def judged(monkeypatch, first, later, yardstick=YARDSTICK):
    """Against a baseline of 10 ms, where each further timing takes 3 s."""
    clock, later = SimpleNamespace(now=0), iter(later)
    monkeypatch.setattr(baseline, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def time_again():
        clock.now += 3
        return {"undisturbed": baseline.stored(next(later))}

    earlier = {"undisturbed": {**baseline.stored(run(10, 1)), "yardstick": yardstick}}
    result = {"undisturbed": baseline.stored(first), "notes": []}
    baseline.hold_to(earlier, result, 0.1, time_again)
    return result["baseline"]["regressed"], result["baseline"]["runs"]


def test_timing_goes_on_while_the_verdict_is_in_doubt(monkeypatch):
    assert judged(monkeypatch, run(10.5, 1), []) == (False, 1)
    assert judged(monkeypatch, run(13, 1), [run(13, 1)] * 9) == (True, 3)
    assert judged(monkeypatch, run(16, 1.5), [*[run(16, 1.5)] * 4, run(10, 1)]) == (False, 6)
    assert judged(monkeypatch, run(11.5, 1), [run(11.5, 1)] * 9) == (True, 8)


def test_other_work_is_waited_out(monkeypatch):
    short = change_since(Best(0.04), Best(0.056, other_load=0.6), 0.1)
    assert short.regressed and not short.beyond_doubt
    crowded = Best(18, other_load=0.5)
    assert judged(monkeypatch, crowded, [*[crowded] * 15, Best(10)]) == (False, 17)
    assert judged(monkeypatch, crowded, [*[crowded] * 15, Best(14), Best(14)]) == (True, 17)


def test_another_yardstick_excuses_nothing(monkeypatch):
    assert judged(monkeypatch, run(13, 1.6), []) == (False, 1)
    assert judged(monkeypatch, run(13, 1.6), [run(13, 1.6)] * 2, "tanh, numpy 1.0") == (True, 3)


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="threads cannot be pinned here")
def test_the_yardstick_leaves_the_caller_unpinned():
    cores = os.sched_getaffinity(0)
    assert time_yardstick(0) is None and time_yardstick(1) > 0 and time_yardstick(2) > 0
    assert os.sched_getaffinity(0) == cores
