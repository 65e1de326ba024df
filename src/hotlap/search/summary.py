"""A search's result as the JSON that `Model.report` and `--json` give."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from hotlap.measure.error import looks_like_class_scores
from hotlap.search.trial import Trial, describe_trial, finite
from hotlap.sources.request import DEFAULT_TOLERANCE

if TYPE_CHECKING:
    from hotlap.search.confirm import Rejected, Verdict
    from hotlap.search.state import SearchState

_ROUND_TOLERANCES = (0.001, 0.01, 0.02, 0.03, 0.05, 0.1, 0.2)
_WORTH_A_HINT = 1.1


def summarize(state: "SearchState", verdict: "Verdict", rejections: dict[str, "Rejected"]) -> dict[str, Any]:
    tolerance, winner, split = state.tolerance, verdict.winner, state.split
    assert winner.accuracy and winner.speedup and winner.latency
    rows = {key: describe_trial(trial, tolerance) for key, trial in state.trials.items()}
    for key, rejection in rejections.items():
        rows[key].update(status=rejection.status, reason=str(rejection))
    baseline_key = state.source.baseline.key
    won = not verdict.baseline_won
    winner_row = {**describe_trial(winner, tolerance), "status": "ok", "reason": None}
    rows[winner.recipe.key if won else baseline_key] = winner_row
    rows[baseline_key]["latency_ms"] = verdict.baseline_latency * 1e3
    notes = [*state.notes, *verdict.notes]
    if winner.accuracy.unverifiable:
        notes.append(
            f"Could not check {', '.join(map(repr, winner.accuracy.unverifiable))}: the source's own output is random "
            "or holds no finite value. Nothing lossy was used on it."
        )
    if rows[baseline_key]["status"] == "inaccurate":
        notes.append(
            f"The baseline itself is wrong ({rows[baseline_key]['reason']}), so the fastest correct recipe won."
        )
    if split.max_drop and (faster := _lost_to_the_labels(state, winner, rejections)):
        notes.append(
            f"'{faster.recipe.name}' gave {faster.speed:.1f}×, but its drop in accuracy was not shown to be within "
            "the limit. More labels would narrow the interval, or a larger --max-drop may admit it."
        )
    seconds, budget = state.executor.now() - state.started, state.budget
    if not state.complete:
        advice = "Run the same command again" if state.has_news else "It got no further, so raise the budget"
        notes.append(f"The search was cut short, so this is the best so far. {advice} to resume.")
    if state.executor.now() > state.last_moment + 1:
        notes.append(
            f"Took {seconds:.0f} s, over the budget of {budget:.3g} s: the source is always loaded and checked."
        )
    report = {
        "model": state.source.name,
        "goal": state.request.goal,
        "metric": "custom" if callable(state.request.metric) else state.request.metric,
        "tolerance": None if _is_all_exempt(winner) else tolerance,
        "speedup": winner.speedup.value,
        "speedup_interval": [winner.speedup.low, winner.speedup.high],
        "error": winner_row["error"],
        "unlike_error": finite(max(verdict.unlike_errors.values(), default=None)),
        "unlike_errors": {kind: finite(error) for kind, error in verdict.unlike_errors.items()},
        "fast_route_share": verdict.fast_share,
        "fast_route_sizes": verdict.plan.routes[0].size_limits(),
        "device": winner.recipe.device,
        "baseline_won": not won,
        "winner": winner_row,
        "baseline": rows[baseline_key],
        "trials": list(rows.values()),
        "outputs": _outputs(state, winner),
        "unverifiable": winner.accuracy.unverifiable,
        "samples": {
            "generated": split.generated,
            "calibration": len(split.calibration),
            "selection": len(split.selection),
            "held_out": len(split.held_out),
        },
        "rounds_ms": {role: [seconds * 1e3 for seconds in rounds] for role, rounds in verdict.rounds.items()},
        "looser": [] if split.max_drop else _looser(state, winner),
        "complete": state.complete,
        "resumed_trials": state.resumed,
        "seconds": seconds,
        "budget": budget,
        "notes": notes,
        "machine": verdict.plan.machine,
        **winner.details,
    }
    if verdict.drop:
        report |= {"accuracy": verdict.drop.to_json(), "max_drop": split.max_drop}
        report["samples"]["labels"] = verdict.drop.total
    if state.loop and winner.drift:
        report["state"] = state.loop.state.links
        report["closed_loop"] = {
            **{"streams": len(state.loop.replays), "steps": state.loop.steps, "longest": state.loop.longest},
            **{"error": finite(winner.drift.error), "end_error": finite(winner.drift.end_error)},
        }
    if state.request.goal == "throughput":
        recipe = winner.recipe
        rows_per_call = next((shape[0] for shape in split.shape_counts[0][0].values() if shape), 1)
        report["throughput"] = {
            "batch": recipe.batch * rows_per_call,
            "callers": recipe.callers,
            "samples_per_s": 1 / winner.latency,
            "baseline_samples_per_s_one_at_a_time": 1 / state.latency,
        }
    return report


def _is_all_exempt(winner: Trial) -> bool:
    return bool(winner.accuracy and winner.accuracy.exempt and not winner.accuracy.judged)


def _lost_to_the_labels(state: "SearchState", winner: Trial, rejections: dict[str, "Rejected"]) -> Trial | None:
    """The fastest recipe that only the limit on the drop kept from winning."""

    def is_barred(key: str, trial: Trial) -> bool:
        if key in rejections:
            return rejections[key].by_labels
        return not trial.passes(state.tolerance) and trial.drop_aside.passes(state.tolerance)

    speed = _WORTH_A_HINT * max(state.trials.get(winner.recipe.key, winner).speed, winner.speed)
    barred = [trial for key, trial in state.trials.items() if trial.speed >= speed and is_barred(key, trial)]
    return max(barred, key=lambda trial: trial.speed, default=None)


def _outputs(state: "SearchState", winner: Trial) -> list[dict[str, Any]]:
    assert winner.accuracy
    examples = dict(zip(state.split.output_names, state.split.selection.reference[0], strict=True))
    rows = []
    for output in winner.accuracy.outputs:
        row: dict[str, Any] = {
            key: getattr(output, key) for key in ("name", "error", "worst_sample", "worst_channel", "cosine")
        }
        shape = getattr(examples[output.name], "shape", (0,))
        if output.top1_total and (looks_like_class_scores(output.name, shape) or state.request.metric == "top1"):
            row.update(top1_changed=output.top1_changed, top1_total=output.top1_total)
        rows.append(row)
    return rows


def _looser(state: "SearchState", winner: Trial) -> list[dict[str, Any]]:
    """Round tolerances at which a recipe already tried would be clearly faster."""
    hints: list[dict[str, Any]] = []
    # Both speeds come from the trials, so that the confirmation's fresher timing does not skew the comparison.
    speed = state.trials.get(winner.recipe.key, winner).speed
    for tolerance in _ROUND_TOLERANCES if state.request.goal in ("latency", "throughput") else ():
        failed = [t for t in state.trials.values() if not t.passes(state.tolerance)]
        trials = [
            t for t in failed if (replace(t, unlike=None) if tolerance > DEFAULT_TOLERANCE else t).passes(tolerance)
        ]
        best = max(trials, key=lambda trial: trial.speed, default=None)
        if best and best.speed >= _WORTH_A_HINT * max(speed, winner.speed):
            hints.append({"tolerance": tolerance, "speedup": best.speed, "recipe": best.recipe.name})
            speed = best.speed
    return hints
