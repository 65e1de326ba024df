"""Finding the calls that a chosen recipe may be trusted with."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from hotlap.model.signature import Feed
from hotlap.plans.route import Route
from hotlap.search.routing import under_load
from hotlap.search.sizes import Resized
from hotlap.search.state import SearchState
from hotlap.search.stress import plain_error
from hotlap.sources.request import DEFAULT_TOLERANCE
from hotlap.system.worker import Worker, WorkerError

_CLEARLY_SLOWER = 0.95
_FEW_CALLS = 1.5
"""A few calls near the samples' sizes err more or less than all the samples by chance. A fault errs far more."""


@dataclass(frozen=True)
class Limited:
    route: Route
    failures: dict[str, str]
    """Why the route is kept from some sizes of an axis."""
    unlike_errors: dict[str, float]
    batch_error: float
    """In the batches that the report tells the user to call it with."""


def baseline_routes(state: SearchState) -> tuple[list[Route], list[str]]:
    """What takes the calls that the winner does not, with notes. Even the baseline can be wrong at other sizes."""
    source = state.source
    route = Route(state.fallback, source.source_model)
    if source.kind == "onnx" and source.last_resort and state.fallback == source.baseline:
        narrowed, failures = state.sizes.narrow(
            route, lambda resized: _failure(state, state.baseline_lane().worker, route, resized), only_failures=True
        )
        if failures:
            notes = [f"At other sizes of '{axis}' the baseline is wrong ({why})." for axis, why in failures.items()]
            return [narrowed, Route(source.last_resort, source.source_model)], notes
    return [route], []


def find_limits(state: SearchState, route: Route, seconds_to_spare: float) -> Limited:
    """Checks that would eat into `seconds_to_spare` are left out, and what they would have admitted is not."""
    stress = state.stress

    def has_time() -> bool:
        state.complete &= (enough := state.has_time(seconds_to_spare))
        return enough

    with state.alone(route) as worker:

        def outputs_if_it_runs(feeds: list[Feed]) -> list[list[Any] | None]:
            try:
                return state.own_outputs(worker, feeds)
            except WorkerError as error:  # as for a batch, on a device that takes only fixed shapes
                state.raise_unless_own_fault(error)
                return [None] * len(feeds)

        def failure(resized: Resized) -> str | None:
            if not has_time():
                return "the budget left no time to check them"
            is_first = resized is next(each for each in state.sizes.resized if each.axis == resized.axis)
            found = _failure(state, worker, route, resized)
            return found or (_slower(state, worker, route, resized) if route.buckets and is_first else None)

        limited = stress.widened(stress.guards.around(route), outputs_if_it_runs, state.tolerance, has_time)
        errors = stress.unlike_errors(limited, partial(state.own_outputs, worker), final=True)
        batch_error = 0.0
        if route.recipe.batch > 1 and (part := state.reference(under_load(state.split.timed, route.recipe)[:2])):
            outputs = worker.call("outputs", part.feeds, timeout=state.time_left())
            batch_error = plain_error(state.split.judge(part, outputs))
        limited, failures = state.sizes.narrow(limited, failure)
    return Limited(limited, failures, errors, batch_error)


def allowed_on_unlike_inputs(state: SearchState, route: Route) -> float:
    if not route.recipe.lossy:  # odd inputs can magnify the last bit, and a real difference is far larger
        return max(state.tolerance, DEFAULT_TOLERANCE)
    return state.tolerance if state.is_strict else 1e30


def _failure(state: SearchState, worker: Worker, route: Route, resized: Resized) -> str | None:
    try:
        accuracy = state.split.judge(
            resized.part, worker.call("outputs", resized.part.feeds, timeout=state.time_left())
        )
    except WorkerError as error:
        state.raise_unless_own_fault(error)
        return str(error)
    allowed = state.tolerance * (_FEW_CALLS if route.recipe.lossy and resized.is_near else 1)
    if plain_error(accuracy) <= allowed:
        return None
    return f"at {resized.size}, {accuracy.explain(state.tolerance)}"


def _slower(state: SearchState, worker: Worker, route: Route, resized: Resized) -> str | None:
    """A recipe that won with fixed shapes may lose without them."""
    if not state.may_win(state.fallback):
        return None
    plain = replace(route.recipe, batch=1, callers=1)
    with state.alone(Route(state.fallback, state.source.source_model)) as source:
        lanes = [state.lane(each, plain, resized.part.feeds[:1]) for each in (source, worker)]
        state.race(lanes, 3)
    return "it is slower than the source there" if lanes[1].speedup_over(lanes[0]).high < _CLEARLY_SLOWER else None
