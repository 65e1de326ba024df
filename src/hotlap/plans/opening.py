"""Turning a plan into a Model on this machine."""

import logging
from dataclasses import replace
from typing import Any

from hotlap.backends.request import DeviceRequest
from hotlap.errors import DeviceError
from hotlap.plans.model import Model
from hotlap.plans.plan import Plan, this_machine

log = logging.getLogger("hotlap")


def open_onnx_plan(plan: Plan, request: DeviceRequest) -> Model:
    return Model._from_plan(fitted_to_this_machine(plan, request), request)


def fitted_to_this_machine(plan: Plan, request: DeviceRequest) -> Plan:
    """The plan as tuned or, on another machine, with only the routes that pass their probes there."""
    device = plan.routes[0].recipe.device
    if request.choice.kind and not device.startswith(request.choice.kind):
        raise DeviceError(
            f"The plan {plan.folder} was tuned for {device}, not {request.choice}. Tune it for that device."
        )
    changes = _differences(plan.machine, this_machine())
    if not changes:
        return plan
    from hotlap.plans.probes import failure_here

    notes, routes = [], []
    for index, route in enumerate(plan.routes[:-1]):
        if failure := failure_here(plan, index, request):
            if route.recipe.device != "cpu" and not request.choice.is_auto:
                raise DeviceError(f"The plan {plan.folder} cannot use {request.choice} here: {failure}.")
            notes.append(f"'{route.recipe.name}' is not used, because {failure}; the source's precision replaces it")
        else:
            routes.append(route)
    verdict = "; ".join(notes) or ("It passed its probes here" if routes else "It runs the source itself")
    note = f"The plan {plan.folder.name} was tuned elsewhere ({', '.join(changes)}). {verdict}. Tune here for the best speed."
    log.warning(note)
    report = {**plan.report, "notes": [*plan.report.get("notes", []), note], "tuned_elsewhere": True}
    return replace(plan, routes=[*routes, plan.routes[-1]], report=report, probes=_kept_probes(plan, routes))


def _kept_probes(plan: Plan, routes: list[Any]) -> dict[str, Any]:
    errors = [
        error for route, error in zip(plan.routes, plan.probes.get("errors", []), strict=False) if route in routes
    ]
    return {**plan.probes, "errors": errors}


def _differences(then: dict[str, Any], now: dict[str, Any]) -> list[str]:
    then, now = ({**machine, **machine.get("runtimes", {})} for machine in (then, now))
    # The last three only build plans.
    compared = [key for key in now if key not in ("runtimes", "hotlap", "nncf", "onnx")]
    return [
        "other vector instructions" if key == "features" else f"{key} {then.get(key)}, now {now[key]}"
        for key in compared
        if then.get(key) != now[key]
    ]
