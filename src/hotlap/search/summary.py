"""A search's result as the JSON that `Model.report` and `--json` give."""

import time
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from hotlap.measure.error import looks_like_class_scores
from hotlap.search.request import DEFAULT_TOLERANCE
from hotlap.search.trial import Trial, describe_trial, finite

if TYPE_CHECKING:
    from hotlap.search.confirm import Rejected, Verdict
    from hotlap.search.session import Session

_ROUND_TOLERANCES = (0.001, 0.01, 0.02, 0.03, 0.05, 0.1, 0.2)
_WORTH_A_HINT = 1.1


def summarize(session: "Session", verdict: "Verdict", rejections: dict[str, "Rejected"]) -> dict[str, Any]:
    tolerance, winner, evidence = session.tolerance, verdict.winner, session.evidence
    assert winner.accuracy and winner.speedup and winner.latency
    rows = {key: describe_trial(trial, tolerance) for key, trial in session.trials.items()}
    for key, rejection in rejections.items():
        rows[key].update(status=rejection.status, reason=str(rejection))
    baseline_key = session.subject.baseline.key
    won = not verdict.baseline_won
    winner_row = {**describe_trial(winner, tolerance), "status": "ok", "reason": None}
    rows[winner.recipe.key if won else baseline_key] = winner_row
    rows[baseline_key]["latency_ms"] = verdict.baseline_latency * 1e3
    notes = [*session.notes, *verdict.notes]
    if winner.accuracy.unverifiable:
        notes.append(
            f"Could not check {', '.join(map(repr, winner.accuracy.unverifiable))}: the source's own output is random "
            "or holds no finite value. Nothing lossy was used on it."
        )
    if rows[baseline_key]["status"] == "inaccurate":
        notes.append(
            f"The baseline itself is wrong ({rows[baseline_key]['reason']}), so the fastest correct recipe won."
        )
    seconds, budget = time.monotonic() - session.started, session.budget
    if not session.complete:
        notes.append("The search was cut short, so this is the best so far. Run the same command again to resume.")
    if time.monotonic() > session.last_moment + 1:
        notes.append(
            f"Took {seconds:.0f} s, over the budget of {budget:.3g} s: the source is always loaded and checked."
        )
    report = {
        "model": session.subject.name,
        "goal": session.request.goal,
        "metric": "custom" if callable(session.request.metric) else session.request.metric,
        "tolerance": tolerance,
        "speedup": winner.speedup.value,
        "speedup_interval": [winner.speedup.low, winner.speedup.high],
        "error": winner_row["error"],
        "unlike_error": finite(max(verdict.unlike_errors.values(), default=None)),
        "unlike_errors": {kind: finite(error) for kind, error in verdict.unlike_errors.items()},
        "fast_route_share": verdict.fast_share,
        "device": winner.recipe.device,
        "baseline_won": not won,
        "winner": winner_row,
        "baseline": rows[baseline_key],
        "trials": list(rows.values()),
        "outputs": _outputs(session, winner),
        "unverifiable": winner.accuracy.unverifiable,
        "samples": {
            "generated": evidence.generated,
            "calibration": len(evidence.calibration),
            "selection": len(evidence.selection),
            "held_out": len(evidence.held_out),
        },
        "rounds_ms": {role: [seconds * 1e3 for seconds in rounds] for role, rounds in verdict.rounds.items()},
        "looser": _looser(session, winner),
        "complete": session.complete,
        "resumed_trials": session.resumed,
        "seconds": seconds,
        "budget": budget,
        "notes": notes,
        "machine": verdict.plan.machine,
        **winner.details,
    }
    if session.request.goal == "throughput":
        recipe = winner.recipe
        rows_per_call = next((shape[0] for shape in evidence.shape_counts[0][0].values() if shape), 1)
        report["throughput"] = {
            "batch": recipe.batch * rows_per_call,
            "callers": recipe.callers,
            "samples_per_s": 1 / winner.latency,
            "baseline_samples_per_s_one_at_a_time": 1 / session.latency,
        }
    return report


def _outputs(session: "Session", winner: Trial) -> list[dict[str, Any]]:
    assert winner.accuracy
    examples = dict(zip(session.evidence.output_names, session.evidence.selection.reference[0], strict=True))
    rows = []
    for output in winner.accuracy.outputs:
        row: dict[str, Any] = {
            key: getattr(output, key) for key in ("name", "error", "worst_sample", "worst_channel", "cosine")
        }
        shape = getattr(examples[output.name], "shape", (0,))
        if output.top1_total and (looks_like_class_scores(output.name, shape) or session.request.metric == "top1"):
            row.update(top1_changed=output.top1_changed, top1_total=output.top1_total)
        rows.append(row)
    return rows


def _looser(session: "Session", winner: Trial) -> list[dict[str, Any]]:
    """Round tolerances at which a recipe already tried would be clearly faster."""
    hints: list[dict[str, Any]] = []
    # Both speeds come from the trials, so that the confirmation's fresher timing does not skew the comparison.
    speed = session.trials.get(winner.recipe.key, winner).speed
    for tolerance in _ROUND_TOLERANCES if session.request.goal in ("latency", "throughput") else ():
        failed = [t for t in session.trials.values() if not t.passes(session.tolerance)]
        trials = [
            t for t in failed if (replace(t, unlike=None) if tolerance > DEFAULT_TOLERANCE else t).passes(tolerance)
        ]
        best = max(trials, key=lambda trial: trial.speed, default=None)
        if best and best.speed >= _WORTH_A_HINT * max(speed, winner.speed):
            hints.append({"tolerance": tolerance, "speedup": best.speed, "recipe": best.recipe.name})
            speed = best.speed
    return hints
