"""A plan's check of itself on another machine, with generated inputs: it keeps none of the user's samples."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from hotlap.hardware.cpu import cpu_info
from hotlap.measure.error import measure_accuracy
from hotlap.model.sample_files import read_arrays
from hotlap.model.signature import Feed
from hotlap.plans.model import Model
from hotlap.plans.plan import DamagedPlan, Plan
from hotlap.plans.route import Route

FILE = "probes.npz"
_SLACK = 1.5
"""Generated inputs are harder on a lossy recipe than real ones, so it is held to its first error on them."""


def write_probes(path: Path, feeds: list[Feed]) -> None:
    arrays: dict[str, Any] = {
        f"{call}.{position}": value.astype(str) if value.dtype.kind == "O" else value
        for call, feed in enumerate(feeds)
        for position, value in enumerate(feed.values())
    }
    with path.open("wb") as file:
        np.savez(file, **arrays)


def read_probes(plan: Plan) -> list[Feed]:
    names = plan.signature.input_names
    arrays = plan.use(FILE, read_arrays)
    calls = range(len(arrays) // len(names))
    return [{name: arrays[f"{call}.{position}"] for position, name in enumerate(names)} for call in calls]


def probe_error(plan: Plan, route: Route, build: Callable[[Plan], Model]) -> float:
    """The route's error against the plan's source. Raises when either cannot run."""
    feeds, outputs = read_probes(plan), []
    for alone in (plan.routes[-1], route):
        # Listed twice, so that it is built for its buckets, and no other route can answer for it.
        model = build(replace(plan, routes=[alone.unlimited(), alone]))
        outputs.append([model.run(None, feed) for feed in feeds])
    accuracy = measure_accuracy(plan.signature.output_names, outputs[0], outputs[1], plan.probes["kinds"])
    return accuracy.error if math.isfinite(accuracy.least_tolerance) else math.inf


def failure_here(plan: Plan, route: Route, first_error: float | None, build: Callable[[Plan], Model]) -> str | None:
    """Why a route cannot be trusted on this machine, or None if it can. It had `first_error` where it was tuned."""
    if first_error is None or FILE not in plan.files or not plan.probes.keys() >= {"tolerance", "kinds"}:
        return "it has no generated inputs to check itself on"
    full_range = any(step.get("narrow") is False for step in route.recipe.rewrites)
    if full_range and not cpu_info().has_int8_dot_product:
        return "its int8 weights would saturate on a CPU without VNNI"
    try:
        error = probe_error(plan, route, build)
    except DamagedPlan:
        raise
    except Exception as failure:
        return (str(failure).strip() or type(failure).__name__).splitlines()[0].rstrip(".")
    tolerance = plan.probes["tolerance"]
    # The error on real inputs presumably grows as that on the probes does, and it has only so much room.
    room = tolerance / max(plan.probes.get("real_error", 0), tolerance / _SLACK, 1e-30)
    allowed = max(tolerance, room * first_error)
    return None if error <= allowed else f"its error on the probes is {error:.2g}, over {allowed:.2g}"
