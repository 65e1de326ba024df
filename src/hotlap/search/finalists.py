"""Putting the best trials in their final order."""

import contextlib
from dataclasses import replace

from hotlap.executors.race import Lane
from hotlap.measure.ratio import LEAST_GAIN
from hotlap.search.state import OutOfTime, SearchState
from hotlap.search.trial import Trial
from hotlap.system.worker import WorkerError

_FINALISTS = 3
_FINALIST_REACH = 1.15
_FINAL_ROUNDS = 9


def rank_finalists(state: SearchState) -> list[Trial]:
    """The passing trials, best first, the closest having been timed against each other in fresh processes."""
    ranked = [trial for trial in state.passing() if keeps_pace(state, trial)]
    baseline = state.trials[state.source.baseline.key]
    entrants = [trial for trial in ranked if trial is not baseline][:_FINALISTS] + [baseline] * (baseline in ranked)
    close = [t for t in entrants if state.cost(t) <= _FINALIST_REACH * state.cost(ranked[0])]
    rest = [trial for trial in ranked if trial not in close]
    if len(close) < 2 or state.request.goal in ("memory", "energy"):
        return ranked
    state.progress.stage(f"Racing {len(close)} finalists")
    try:
        routes = [state.route(trial.recipe)[0] for trial in close]
        state.close()
        with contextlib.ExitStack() as stack:
            lanes = [state.lane(stack.enter_context(state.alone(route)), route.recipe) for route in routes]
            state.race(lanes, _FINAL_ROUNDS)
    except (OutOfTime, WorkerError):
        return ranked
    if close[-1] is baseline:
        # All trials were timed against one process of the baseline, whose luck can hide a gain of several percent.
        close = [replace(t, speedup=lane.speedup_over(lanes[-1])) for t, lane in zip(close, lanes, strict=True)]
    fastest = max(lanes, key=lambda lane: lane.speedup_over(lanes[0]).value)

    def order(pair: tuple[Trial, Lane]) -> tuple[bool, bool, int, float]:
        trial, lane = pair
        ratio = lane.speedup_over(fastest)
        tied = ratio.high >= 1 and ratio.value * LEAST_GAIN >= 1
        # Among ties, the more precise and the plainer recipe is the safer choice.
        return not tied, tied and trial.recipe.lossy, len(trial.recipe.options) if tied else 0, -ratio.value

    return [trial for trial, _ in sorted(zip(close, lanes, strict=True), key=order)] + rest


def keeps_pace(state: SearchState, trial: Trial) -> bool:
    """No goal is bought with speed, unless the baseline itself is out of the running."""
    baseline = state.trials[state.source.baseline.key]
    return baseline not in state.passing() or (trial.speedup is not None and trial.speedup.high >= 1)
