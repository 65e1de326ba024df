"""Mixed precision: from a recipe that is fast and too wrong, find the fastest mix of its layers that is right."""

import tempfile
from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from hotlap.backends.interface import ModeCosts
from hotlap.backends.recipe import Recipe, Step
from hotlap.backends.registry import backend_of
from hotlap.search.allocation import Mix, ladder
from hotlap.search.state import SearchState
from hotlap.search.trial import Trial
from hotlap.system.files import json_digest
from hotlap.system.worker import WorkerError

if TYPE_CHECKING:
    from hotlap.rewrites.rewriter import Rewriter

_WORTH_TRYING = 1.03
_AIM, _FUTILE = 0.97, 0.97
_MOST_TRIALS = 5
_PROBING_SHARE, _MOST_PROBING_SECONDS = 0.2, 90.0
_MODE_WORDS = {"rows": "scaled by row", "groups": "scaled by group", "fp32": "in fp32"}


def mix_precisions(state: SearchState, tolerance: float) -> None:
    if not state.split.held_out:  # made-up inputs do not show which layers matter
        return
    roots = [trial for trial in state.trials.values() if trial.speed and _is_root(trial.recipe)]
    for root in sorted(roots, key=lambda trial: -trial.speed):
        if any(_outclasses(other, root) for other in roots):
            continue
        if not root.passes(tolerance) and root.speed > _WORTH_TRYING * _best_speed(state, tolerance):
            try:
                _descend(state, root, tolerance)
            except WorkerError as error:
                state.setbacks.add(f"mixing {root.recipe.key}")
                state.notes.append(f"Could not mix precisions in '{root.recipe.name}': {error}")


def _outclasses(one: Trial, other: Trial) -> bool:
    """Of two recipes in one family, the one as fast and more exact will also give the better mixes."""
    (step, measured_as), (other_step, other_measured_as) = map(_step_names, (one.recipe, other.recipe))
    if one.recipe.backend == other.recipe.backend:
        comparable = step == other_step and _split(one.recipe)[1].get("precision") == _split(other.recipe)[1].get(
            "precision"
        )
    else:  # a rewrite with no forms of its own also rounds what lies between the layers, which no mix takes back
        comparable = step == measured_as == other_measured_as != other_step
    return comparable and one.speed * _WORTH_TRYING >= other.speed and one.needed_tolerance < other.needed_tolerance


def _step_names(recipe: Recipe) -> tuple[str, str]:
    """Of its mixable rewrite, and of the one that measures that one's errors."""
    name = _split(recipe)[1]["name"]
    return name, backend_of(recipe).mixable_rewrites[name]


def _is_root(recipe: Recipe) -> bool:
    step = _split(recipe)[1]
    return recipe.lossy and bool(step) and step.get("default", "static") == "static" and ", " not in recipe.name


def _split(recipe: Recipe) -> tuple[list[Step], Step, list[Step]]:
    """The step whose layers can be mixed, if any, with the steps before and after it."""
    for at, step in enumerate(recipe.rewrites):
        if step["name"] in backend_of(recipe).mixable_rewrites:
            return recipe.rewrites[:at], step, recipe.rewrites[at + 1 :]
    return recipe.rewrites, {}, []


def _best_speed(state: SearchState, tolerance: float) -> float:
    if state.request.goal != "latency":  # a slower mix may still be the smallest, or the best under load
        return 1.0
    return max((trial.speed for trial in state.passing() if trial.passes(tolerance)), default=0.0)


def _descend(state: SearchState, root: Trial, tolerance: float) -> None:
    step = _split(root.recipe)[1]

    def costs(unit: Any) -> ModeCosts:
        return backend_of(root.recipe).mode_costs(unit, step)

    if not (units := list(filter(costs, _sensitivities(state, root.recipe)))):
        return
    mixes = ladder(units, step.get("modes", {}), costs)
    recipes = [root.recipe, *(_mixed_recipe(root.recipe, mix, units) for mix in mixes[1:])]
    exact = [t.speed for t in state.trials.values() if t.recipe.backend == root.recipe.backend and not t.recipe.lossy]
    slowest = 1 / max([*exact, 1e-3] if any(exact) else [1.0])
    for _ in range(_MOST_TRIALS):
        tried = {at: state.trials[r.key] for at, r in enumerate(recipes) if r.key in state.trials}
        index = _next_mix(mixes, tried, tolerance)
        if index is None:
            return
        expected = 1 / (1 / root.speed + (slowest - 1 / root.speed) * mixes[index].time_share)
        passed = [mixes[at].time_share for at, trial in tried.items() if trial.passes(tolerance)]
        if passed:  # beside its own kind, the model's estimate is steadier than two noisy timings
            to_beat = 1 / (1 / root.speed + (slowest - 1 / root.speed) * min(passed)) * 1.015
        else:
            to_beat = _best_speed(state, tolerance)
        if expected < to_beat or (trial := state.attempt(recipes[index])).fault:
            return
        # What lies between the layers, or the unlike inputs, can hold an error that no mix takes back.
        if (
            mixes[index].squared_error < mixes[0].squared_error / 2
            and trial.needed_tolerance > _FUTILE * root.needed_tolerance
        ):
            return


def _next_mix(mixes: list[Mix], tried: dict[int, Trial], tolerance: float) -> int | None:
    """The fastest untried mix that should pass, between the last that failed and the first that passed."""
    high = min((at for at, trial in tried.items() if trial.passes(tolerance)), default=len(mixes) - 1)
    low = max(at for at, trial in tried.items() if at < high and not trial.passes(tolerance)) if high else 0
    if high - low < 2:
        return None
    # What the layers' errors add up to is only in proportion to what a trial needs: the nearest trials set the scale.
    known = [(mixes[at].squared_error, tried[at].needed_tolerance ** 2) for at in (low, high) if at in tried]
    (x0, y0), (x1, y1) = known if len(known) == 2 else (known[0], (0.0, 0.0))
    if not y0 < float("inf") or y0 <= y1:
        return (low + high) // 2
    wanted = x1 + (x0 - x1) * ((_AIM * tolerance) ** 2 - y1) / (y0 - y1)
    return next((at for at in range(low + 1, high) if mixes[at].squared_error <= wanted), None)


def _mixed_recipe(root: Recipe, mix: Mix, units: list[Any]) -> Recipe:
    before, step, after = _split(root)
    layers = {unit.name: unit.layers for unit in units}
    step = {**step, "modes": mix.modes}
    counts = Counter(mode for name, mode in mix.modes.items() for _ in layers.get(name, ()))
    words = {**{mode: f"in {mode}" for mode in sorted(counts.keys() - _MODE_WORDS.keys())}, **_MODE_WORDS}
    label = " + ".join(f"{counts[mode]} {words[mode]}" for mode in words if counts[mode])
    return replace(root, name=f"{root.name}, {label}", rewrites=[*before, step, *after])


def _sensitivities(state: SearchState, recipe: Recipe) -> list[Any]:
    """Measured once for a cache entry, so that every tolerance climbs the same ladder and meets the same trials."""
    before, step, _ = _split(recipe)
    probed = {key: value for key, value in step.items() if key not in ("modes", "default", "dialect")}
    probed["name"] = _step_names(recipe)[1]
    name = f"sensitivity-{json_digest([before, probed, state.cache.split_size])[:12]}.json"
    if (stored := state.cache.recall(name)) is None:
        state.progress.stage("Measuring each layer's share of the error")
        seconds = min(_PROBING_SHARE * state.time_left(unlimited=True), _MOST_PROBING_SECONDS)
        stored = state.build("apply", _measure, before, probed, seconds)
        state.cache.store(name, stored)
    return [SimpleNamespace(**unit) for unit in stored]


def _measure(rewriter: "Rewriter", before: list[Step], step: Step, seconds: float) -> list[dict[str, Any]]:
    """Runs in the builder."""
    from hotlap.rewrites.rewriter import rewrite_named
    from hotlap.rewrites.sensitivity import measure

    settings = dict(step)
    rewrite = rewrite_named(settings.pop("name"))
    with tempfile.TemporaryDirectory(".partial", dir=rewriter.folder) as scratch:
        job = rewriter.job(before, Path(scratch))
        return [asdict(unit) for unit in measure(job, rewrite.forms(job, **settings), seconds)]
