"""Making a self-contained plan from a study's files."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np

from hotlap.backends.recipe import Recipe
from hotlap.errors import InputError
from hotlap.files import file_digest, folder_digests
from hotlap.model.generate import generate_samples
from hotlap.model.signature import shapes_of
from hotlap.plans import probes
from hotlap.plans.plan import Plan, this_machine
from hotlap.plans.route import Route
from hotlap.search.hosted import Prober
from hotlap.search.session import OutOfTime, Session, new_worker
from hotlap.search.subject import SOURCE_FOLDER
from hotlap.search.worker import WorkerError


def assemble(session: Session, routes: list[Route], last: Recipe, folder: Path) -> Plan:
    draft = session.draft([*routes, Route(last, session.subject.source_model)])
    folders = {SOURCE_FOLDER, *(route.model.split("/")[0] for route in routes if route.model)}
    files = {name: digest for part in folders for name, digest in folder_digests(draft.folder, part).items()}
    return replace(draft, files=files, machine=this_machine()).copy_to(folder, link=True)


def with_probes(session: Session, plan: Plan, real_error: float) -> Plan:
    """Add generated inputs, and each route's error on them, for the plan to check itself with elsewhere."""
    subject = session.subject
    plain = all(spec.type.startswith("tensor") and spec.dtype.kind in "fiubO" for spec in subject.signature.inputs)
    if len(plan.routes) == 1 or not plain or not subject.signature.inputs:
        return plan
    shapes = {name: shape for name, shape in session.evidence.shape_counts[0][0].items() if shape and all(shape)}
    try:
        feeds = generate_samples(subject.signature, subject.table_sizes, shapes=shapes, count=3).feeds
    except InputError:
        return plan
    for name, (low, high, _) in plan.routes[0].bounds.items():
        for feed in feeds:
            if name in shapes_of(feed) and plan.routes[0].recipe.lossy and math.isfinite(low):
                centre, spread = ((low + high) / 2, (high - low) / 8) if feed[name].dtype.kind == "f" else (0, 1)
                feed[name] = np.clip(feed[name] * spread + centre, low, high).astype(feed[name].dtype)
    probes.write_probes(plan.folder / probes.FILE, feeds)
    files = {**plan.files, probes.FILE: file_digest(plan.folder / probes.FILE)}
    facts = {"tolerance": session.tolerance, "kinds": session.evidence.kinds, "real_error": real_error}
    plan = replace(plan, files=files, probes=facts)
    try:
        with new_worker(subject).host(Prober) as worker:
            errors = worker.call("errors", plan, session.request.device, timeout=session.time_left())
    except (WorkerError, OutOfTime):
        session.setbacks.add("probes")
        errors = []
    return replace(plan, probes={**facts, "errors": errors})
