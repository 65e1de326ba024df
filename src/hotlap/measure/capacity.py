"""The highest rate of arrivals at which a bound on the p99 holds."""

from collections.abc import Callable
from dataclasses import dataclass

from hotlap.measure.load import Turn

_CLOSE_ENOUGH = 1.07
_LOWEST_SHARE = 1 / 17  # of the ceiling; below it next to nothing queues, and a trial takes very long
_STEP_BACK = 0.8
_CONFIRMATIONS = 4


@dataclass(frozen=True)
class RateTrial:
    rate: float
    turn: Turn
    held: bool


def holds(turn: Turn, bound: float) -> bool:
    return not turn.abandoned and (turn.demand or 0) < 1 and turn.latencies.quantile(0.99) <= bound


def highest_rate(try_rate: Callable[[float], Turn], ceiling: float, bound: float) -> list[RateTrial]:
    """Bisect below `ceiling`, the rate of callers that never pause. If the last trial held, its rate is the answer.

    That trial is a fresh one: the best of several noisy trials is flattered by luck.
    """
    trials: list[RateTrial] = []

    def held(rate: float) -> bool:
        turn = try_rate(rate)
        trials.append(RateTrial(rate, turn, holds(turn, bound)))
        return trials[-1].held

    low, high = 0.0, ceiling
    while high > low * _CLOSE_ENOUGH and (middle := (low + high) / 2) >= ceiling * _LOWEST_SHARE:
        low, high = (middle, high) if held(middle) else (low, middle)
    for step in range(_CONFIRMATIONS if low else 0):
        if held(low * _STEP_BACK**step):
            break
    return trials
