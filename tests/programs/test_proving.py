"""How often a program is timed, with scripted timings."""

import itertools
import math
from unittest import mock

import pytest

from hotlap.measure.ratio import unpaired_ratio
from hotlap.programs.proving import Proof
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
