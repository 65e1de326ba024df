"""Making a self-contained plan from the cache entry's files."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np

from hotlap.backends.registry import backend_of
from hotlap.errors import InputError
from hotlap.model.generate import generate_samples
from hotlap.model.signature import shapes_of
from hotlap.plans import probes
from hotlap.plans.plan import Plan
from hotlap.plans.route import Route
from hotlap.search.builder import Prober
from hotlap.search.state import OutOfTime, SearchState
from hotlap.system.files import file_digest, folder_digests
from hotlap.system.worker import WorkerError


def assemble(state: SearchState, routes: list[Route], folder: Path) -> Plan:
    draft = state.draft(routes)
    folders = {route.model.split("/")[0] for route in routes if route.model}
    files = {name: digest for part in folders for name, digest in folder_digests(draft.folder, part).items()}
    whole = replace(draft, files=files, machine=state.executor.machine(), attached=state.source.preprocessing)
    return whole.copy_to(folder, link=True, weights_once=True)


def with_probes(state: SearchState, plan: Plan, real_error: float) -> Plan:
    """Add generated inputs, and each route's error on them, for the plan to check itself with elsewhere."""
    source = state.source
    plain = all(spec.type.startswith("tensor") and spec.dtype.kind in "fiubO" for spec in source.signature.inputs)
    is_portable = all(backend_of(route.recipe).is_portable for route in plan.routes)
    if len(plan.routes) == 1 or is_portable or not plain or not source.signature.inputs:
        return plan
    shapes = {name: shape for name, shape in state.split.shape_counts[0][0].items() if shape and all(shape)}
    try:
        feeds = generate_samples(source.signature, source.table_sizes, shapes=shapes, count=3).feeds
    except InputError:
        return plan
    for name, (low, high, _) in plan.routes[0].bounds.items():
        for feed in feeds:
            if name in shapes_of(feed) and plan.routes[0].recipe.lossy and math.isfinite(low):
                centre, spread = ((low + high) / 2, (high - low) / 8) if feed[name].dtype.kind == "f" else (0, 1)
                feed[name] = np.clip(feed[name] * spread + centre, low, high).astype(feed[name].dtype)
    probes.write_probes(plan.folder / probes.FILE, feeds)
    files = {**plan.files, probes.FILE: file_digest(plan.folder / probes.FILE)}
    facts = {"tolerance": state.tolerance, "kinds": state.split.kinds, "real_error": real_error}
    plan = replace(plan, files=files, probes=facts)
    try:
        with state.executor.start(Prober) as worker:
            errors = worker.call("errors", source, plan, state.request.device, timeout=state.time_left())
    except (WorkerError, OutOfTime):
        state.setbacks.add("probes")
        errors = []
    return replace(plan, probes={**facts, "errors": errors})
