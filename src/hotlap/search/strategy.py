"""What to try, and in what order: the promising first, so that a short budget still buys most of the gain."""

import math
from dataclasses import replace

from hotlap.backends.interface import Scene
from hotlap.backends.recipe import Recipe
from hotlap.backends.registry import backend_of
from hotlap.errors import DeviceError
from hotlap.hardware.cpu import cpu_info
from hotlap.model.reshaped import can_stack
from hotlap.rewrites.survey import GraphSummary
from hotlap.search.mixed import mix_precisions
from hotlap.search.routing import common_shapes
from hotlap.search.state import SearchState
from hotlap.search.trial import Trial
from hotlap.system.files import json_digest
from hotlap.system.worker import WorkerError

_LONG_SHOT = 2.0
"""Recipes that promise less wait until the better ones have been refined."""
_WORTH_VARYING = 1.25
_LEAST_STEP = 0.98
_MOST_FROM_PRECISION, _MOST_FROM_FORM = 3.5, 1.5
"""What a runtime has been seen to gain over its own full precision: with a lower one, and with another graph."""
_INT8_ERROR = 30
"""Against int16's, with most layers in int8. It has been 20 to 150 times as much with all of them."""
_MOST_FROM_SOME_INT8 = 1.2
"""Over full precision, with only the few layers in int8 that so small a tolerance then allows."""
_BATCHES = (4, 16, 64, 256)
_LONGEST_CALL = 2.0


def explore(state: SearchState, pending: list[Recipe]) -> None:
    """Run trials until none is worth running. `pending` holds the proposals not yet reached if time runs out."""
    for recipe in state.source.ready:
        state.attempt(recipe)
    scene = read_scene(state)
    proposals = [with_checks(recipe, scene.survey) for recipe in state.source.propose(scene)]
    proposals = [recipe for recipe in proposals if recipe.backend not in state.request.without]
    pending += sorted(proposals, key=lambda recipe: -recipe.promise)
    for least_promise in (_LONG_SHOT, 0.0):
        while pending and pending[0].promise >= least_promise:
            _try(state, scene, pending[0])
            pending.pop(0)
        mix_precisions(state, state.tolerance)
        vary_leaders(state, scene)


def _try(state: SearchState, scene: Scene, recipe: Recipe) -> None:
    try:
        passed = [(trial.recipe, trial.speed) for trial in state.passing()]
        reason = state.source.refusal(recipe, replace(scene, passed=passed)) or _cannot_catch_up(state, recipe)
    except DeviceError as lack:
        state.conclude(Trial(recipe, "unavailable", str(lack)))
    else:
        state.skip(recipe, reason) if reason else state.attempt(recipe)


def with_checks(recipe: Recipe, survey: GraphSummary) -> Recipe:
    """Every recipe needs them but the source's own runtime, with its own operators and precision."""
    exact = [step for step in recipe.rewrites if step in survey.exact_rewrites]
    backend = backend_of(recipe)
    is_plain = backend.is_faithful and not recipe.lossy and exact == recipe.rewrites
    needs_checks = recipe.lossy and survey.has_unreached_parts if backend.has_own_checks else survey.needs_checks
    if not needs_checks or is_plain or backend.takes != "onnx":
        return recipe
    return replace(
        recipe, rewrites=[*(exact or [{"name": "clean"}]), {"name": "checks"}, *recipe.rewrites[len(exact) :]]
    )


def read_scene(state: SearchState) -> Scene:
    state.progress.stage("Reading the graph")
    try:
        survey = state.build("survey")
    except WorkerError as error:
        state.setbacks.add("survey")
        survey = GraphSummary(notes=[f"The graph could not be rewritten ({error}), so it was only run as it is."])
    state.notes += survey.notes
    state.table_sizes |= survey.table_sizes
    split, signature = state.split, state.source.signature
    # Rewrites spare what feeds an output that the graph shows to be random; they cannot spare any other.
    blind = split.kinds != state.source.output_kinds or split.has_blind_output
    # With the noise scaled to 0 every output is checked, but on values that nothing should be fitted to.
    is_silenced = {*state.source.output_kinds.values()} == {
        "unverifiable"
    } and "unverifiable" not in split.kinds.values()
    may_round = not blind or (is_silenced and not split.has_blind_output)
    return Scene(
        survey,
        signature,
        cpu_info(),
        state.request.device,
        state.request.goal,
        state.latency,
        may_lose_precision=bool(split.held_out) and state.tolerance > 0 and not blind,
        # A route cannot hold a sequence's values to the range that was calibrated on.
        may_calibrate=bool(split.calibration) and all(spec.is_tensor for spec in signature.inputs),
        has_common_shapes=signature.is_dynamic and bool(common_shapes(split)),
        is_strict=state.is_strict,
        may_round=bool(split.held_out or split.generated) and state.tolerance > 0 and may_round,
        module=state.source.module_traits,
    )


def _cannot_catch_up(state: SearchState, recipe: Recipe) -> str | None:
    passing = state.passing()
    if recipe.device != "cpu" or state.request.goal != "latency" or not passing:
        return None
    siblings = [
        trial
        for trial in state.trials.values()
        if (trial.recipe.backend, trial.recipe.device) == (recipe.backend, recipe.device) and not trial.recipe.lossy
    ]
    if recipe.lossy and siblings and all(trial.fault in ("unavailable", "failed") for trial in siblings):
        return f"{recipe.backend} did not run the model at full precision"
    speed, leader = max((trial.speed for trial in siblings), default=0), passing[0]
    gap = leader.speed / speed if speed and leader.recipe.backend != recipe.backend else None
    if not recipe.lossy:
        # The baseline says little about its runtime on a graph that was rewritten, as to trim padding.
        is_known = backend_of(recipe).takes == "onnx" and any(each.recipe.rewrites and each.speed for each in siblings)
        return f"{recipe.backend} is too far behind" if is_known and gap and gap > _MOST_FROM_FORM else None
    is_too_wrong = "int16" in leader.recipe.name and _INT8_ERROR * leader.needed_tolerance > state.tolerance
    is_too_wrong &= not gap or gap > _MOST_FROM_SOME_INT8
    finer = (trial for trial in state.trials.values() if "int16" in trial.recipe.name and not trial.fault)
    is_too_wrong |= any(state.tolerance < trial.needed_tolerance < math.inf for trial in finer)
    if "int8" in recipe.name and state.is_strict and is_too_wrong:
        return "the error of int16 shows that int8 needs a larger tolerance"
    # In so short a call the time goes to the call itself, which no precision shortens. AMX has no such limit.
    reach = 1.5 if state.latency < 1e-4 else math.inf if "amx_bf16" in cpu_info().features else _MOST_FROM_PRECISION
    return f"{recipe.backend} is too far behind at full precision" if gap and gap > reach else None


def vary_leaders(state: SearchState, scene: Scene) -> None:
    """Climb from the best recipe of each backend that is close to the lead."""
    leaders: dict[str, Trial] = {}
    for trial in state.passing():
        leaders.setdefault(trial.recipe.backend, trial)
    costs = [state.cost(trial) for trial in leaders.values()]
    for leader in leaders.values():
        if state.cost(leader) <= _WORTH_VARYING * costs[0] or scene.goal == "throughput":
            leader = _climb(state, scene, leader)
            if scene.goal == "throughput" and state.request.batch is None and can_stack(scene.signature):
                _grow_batch(state, leader)


def _climb(state: SearchState, scene: Scene, leader: Trial) -> Trial:
    """Try each change once, on whichever recipe leads by then."""
    tried: set[str] = set()
    while untried := [r for r in state.source.vary(leader.recipe, scene) if _change(leader.recipe, r) not in tried]:
        tried.add(_change(leader.recipe, untried[0]))
        trial = state.attempt(untried[0])
        if _improves(state, trial, leader):
            tried.add(_change(trial.recipe, leader.recipe))  # there is no going back
            leader = trial
    return leader


def _change(before: Recipe, after: Recipe) -> str:
    old, new = ({**recipe.to_json(), **recipe.options, "options": None, "name": None} for recipe in (before, after))
    return json_digest({key: value for key, value in new.items() if old.get(key) != value})


def _improves(state: SearchState, trial: Trial, leader: Trial) -> bool:
    return trial.passes(state.tolerance) and state.cost(trial) < _LEAST_STEP * state.cost(leader)


def _grow_batch(state: SearchState, leader: Trial) -> None:
    if leader.recipe.batch > 1:
        return
    single = leader.recipe
    for batch in _BATCHES:
        if batch * state.latency > _LONGEST_CALL:
            return
        trial = state.attempt(replace(single, name=f"{single.name}, batch {batch}", batch=batch))
        if not _improves(state, trial, leader):
            return
        leader = trial
