"""How often a program is timed and its parts are searched, with scripted timings and winners."""

import itertools
import math
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from hotlap.measure.ratio import unpaired_ratio
from hotlap.programs.proving import Proof
from hotlap.programs.results import leaves_of
from hotlap.programs.tuning import Job, Tuner
from hotlap.sources.request import Request


def timed(turns):
    proof = Proof(lambda: None, [], Request(0.01), mock.Mock(), math.inf)
    with mock.patch.object(proof, "_turn", side_effect=turns):
        return proof._race([], [], 1)


def rounds(before, after, count):
    """The tuned side goes first in every other round."""
    return [each for number in range(count) for each in ((before, after) if number % 2 else (after, before))]


def test_a_slow_program_that_gains_much_runs_three_times():
    timing = timed([*rounds(30, 3, 3), 2, 5])
    assert (timing.before, timing.after) == ([30] * 3, [3, 3, 3, 2, 5]) and not timing.is_short
    assert (timing.speedup.low, timing.speedup.value, timing.speedup.high) == (6, 10, 15)


@pytest.mark.parametrize(("before", "after"), [(1, 0.1), (30, 20)], ids=["quick", "small gain"])
def test_any_other_runs_in_six_pairs(before, after):
    timing = timed(rounds(before, after, 6))
    assert (timing.before, timing.after) == ([before] * 6, [after] * 6)


def test_a_stalled_turn_sends_it_back_to_pairs():
    turns = rounds(30, 3, 6)
    timing = timed([*turns[:6], 3, 40, *turns[6:]])
    assert len(timing.before) == len(timing.after) == 6 and timing.speedup.low == 10


def test_three_timings_against_five_cover_95_percent():
    times, covered = set(range(1, 9)), []
    for three in itertools.combinations(times, 3):  # equally likely, if the two sides are as fast
        ratio = unpaired_ratio(three, [*times - set(three)])
        covered.append(ratio.low < 1 < ratio.high)
    assert 0.95 <= sum(covered) / len(covered) < 1


EXACT = 1e-7


@pytest.mark.parametrize(
    ("errors", "gain", "asked", "kept"),
    [
        ([8e-3, 1e-4], 1, [], 8e-3),
        ([8e-3, 1e-3, 1e-4], 20, [2e-4], 1e-4),
        ([8e-3, 3e-5, EXACT], 1000, [3e-5, 3e-6], EXACT),
        ([8e-3, 1e-3], 20, [2e-4], None),
        ([8e-3, EXACT], 1e6, [3e-5], None),
    ],
)
def test_a_magnified_error_is_searched_away_or_the_part_is_left(monkeypatch, errors, gain, asked, kept):
    """`errors` are those of the model's recipes, the fastest first."""
    site = SimpleNamespace(is_lossy=lambda model: model.report["error"] > EXACT)
    job, tolerances = Job(site, 1.0, 1), []

    def tune(job, request):
        tolerances.append(request.tolerance)
        error = next((each for each in errors if each <= request.tolerance * 1.01), None)
        job.part = error and SimpleNamespace(model=SimpleNamespace(report={"error": error}))

    def run():
        return np.full(8, 1 + gain * job.part.model.report["error"])

    monkeypatch.setattr("hotlap.programs.proving.followed", lambda parts, checks: nullcontext())
    tune(job, request := Request(tolerance=0.01))
    proof = Proof(run, leaves_of(np.ones(8)), request, mock.Mock(), np.inf)
    assert proof.right_ones([job], SimpleNamespace(tune=tune)) == [job] * bool(kept)
    assert tolerances[1:] == asked
    assert job.part.model.report["error"] == kept if kept else "spoils the result" in job.reason


@pytest.mark.parametrize("generates", [True, False])
def test_only_a_generator_is_reported_as_passed_over_when_its_layers_were_searched(generates):
    model, layer = mock.Mock(tunes_itself=generates), mock.Mock()
    survey = SimpleNamespace(seconds={(model,): 1.0, (model, layer): 0.9}, calls={model: 1}, share=float)
    survey.obstacles = {model: "is too old"}
    tuner = Tuner(lambda: None, survey, Request(), mock.Mock(), math.inf)
    tuner.jobs.append(Job(layer, 0.9, 1))
    assert [job.reason for job in tuner._passed_over_in_vain()] == ["is too old"] * generates
