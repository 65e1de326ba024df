"""Accelerating a program, from its first run to its report. The program is left as it was."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from hotlap.errors import DeviceError, InputError
from hotlap.programs.finding import find_sites
from hotlap.programs.parts import Part
from hotlap.programs.proving import ROUNDS, Proof, repeatable
from hotlap.programs.recording import Survey
from hotlap.programs.results import Leaf, difference, leaves_of
from hotlap.programs.tuning import LEAST_SHARE, Job, Tuner
from hotlap.sources.request import DEFAULT_TOLERANCE, Progress, Request

_STEADY = 0.1  # of the tolerance: threads and GPUs sum in any order
_MOST_FOR_PROOF = 0.35  # of the budget


def search_program(
    app: Any, run: Callable[[], Any], request: Request, progress: Progress, started: float
) -> tuple[list[Part], dict[str, Any]]:
    tolerance = float(DEFAULT_TOLERANCE if request.tolerance is None else request.tolerance)
    request, ends = replace(request, tolerance=tolerance), started + (request.budget or math.inf)
    progress.stage("Running the program")
    reference = leaves_of((first := repeatable(run, find_sites(app)))())  # also loads what is loaded on first use
    if not reference:
        raise InputError("`run` returned nothing that can be checked. Have it return the program's results.")
    survey = Survey(find_sites(app))
    if (seeded := repeatable(run, survey.sites)) is not run and first is run:
        reference = leaves_of(seeded())
    run = seeded
    for site in survey.sites:
        site.settle()
    again = leaves_of(survey.run(run, {site: site.recorder() for site in survey.sites}))
    in_models = survey.share(sum(seconds for stack, seconds in survey.seconds.items() if len(stack) == 1))
    report: dict[str, Any] = {
        **{"speedup": 1.0, "speedup_interval": [1.0, 1.0], "error": 0.0, "tolerance": tolerance},
        **{"run_ms": survey.total * 1e3, "baseline_run_ms": survey.total * 1e3, "outside_share": 1 - in_models},
        **{"reason": _nothing_to_do(survey, in_models, reference, again, tolerance), "notes": []},
    }
    jobs: list[Job] = []
    if not report["reason"]:
        reserve = min(_MOST_FOR_PROOF * (ends - started), 1 + (2 * ROUNDS + 2) * (survey.total + 0.1))
        tuner = Tuner(run, survey, request, progress, ends - reserve)
        tuner.tune_all()
        jobs = tuner.jobs
        report |= _prove(Proof(run, reference, request, progress, ends), tuner)
    for site in survey.sites:
        site.forget()
    kept, left = [job for job in jobs if job.part], [job.describe() for job in jobs if not job.part]
    if not kept:
        report["reason"] = report["reason"] or " ".join(row["reason"] for row in left[:3]) or _SPREAD_THIN
        if not request.device.allows_cpu:
            raise DeviceError(f"Nothing was moved to {request.device.choice}. {report['reason']}")
    report["notes"] += [f"{job.site.name}: {note}" for job in kept if job.part for note in _notes(job.part)]
    report |= {"parts": [job.describe() for job in kept], "left": left, "seconds": time.monotonic() - started}
    return [job.part for job in kept if job.part], report


_SPREAD_THIN = f"No model that can be tuned takes {LEAST_SHARE:.0%} of its time."


def _notes(part: Part) -> list[str]:
    """The module is at hand, so what a plan lacks without it does not matter."""
    return [note for note in part.model.report["notes"] if "module=" not in note]


def _nothing_to_do(
    survey: Survey, in_models: float, reference: list[Leaf], again: list[Leaf], tolerance: float
) -> str | None:
    if not survey.sites:
        return "It holds no torch.nn.Module and no InferenceSession."
    if (found := difference(reference, again, 0.0)).least_tolerance > max(_STEADY * tolerance, 1e-6):
        return (
            f"Its result is random: run again, it {found.explain()}, so nothing could be checked against it. "
            "Call eval() on its modules, switch sampling off, and leave times and ids out of what `run` returns."
        )
    if not survey.calls:
        return "`run` called none of its models. If the program caches answers, switch that off while it is tuned."
    if in_models < LEAST_SHARE:
        return f"Its models take only {in_models:.1%} of its time, so there is nothing to gain."
    return None


def _prove(proof: Proof, tuner: Tuner) -> dict[str, Any]:
    tuned = [job for job in tuner.jobs if job.part]
    right = tuned and proof.right_ones(tuned, tuner)
    kept, timing = proof.helpful_ones(right) if right else ([], None)
    if not timing:
        return {}
    # Again, on a program that has run many times since.
    if not proof.is_within(found := proof.difference(kept)):
        for job in kept:
            job.part, job.reason = None, f"spoils a later run's result, which {found.explain()} when it is tuned"
        return {}
    rounds = len(timing.before)
    return {
        "speedup": timing.speedup.value,
        "speedup_interval": [timing.speedup.low, timing.speedup.high],
        "error": max(
            [found.error, *(job.part.model.report["error"] for job in kept if job.part and job.site.tunes_itself)]
        ),
        "run_ms": statistics.median(timing.after) * 1e3,
        "baseline_run_ms": statistics.median(timing.before) * 1e3,
        "notes": [f"The budget allowed {rounds} timed rounds, so the interval is under 95%."] * timing.is_short,
    }
