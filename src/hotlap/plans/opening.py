"""Turning a plan into a Model on this machine."""

import logging
from dataclasses import replace
from typing import Any

from hotlap.backends.providers import backend as providers
from hotlap.backends.providers.selection import log_once
from hotlap.backends.request import DeviceRequest
from hotlap.errors import DeviceError
from hotlap.plans.model import Model
from hotlap.plans.plan import Plan, this_machine
from hotlap.plans.route import Route

log = logging.getLogger("hotlap")

_ABOUT_THE_DEVICE = {
    *("device_name", "provider", "options", "lower_precision"),
    *("memory_limit_bytes", "compile_cache", "device_notes", "placement"),
}


def open_onnx_plan(plan: Plan, request: DeviceRequest) -> Model:
    plan = fitted_to_this_machine(plan, request)
    try:
        return Model._from_plan(plan, request)
    except DeviceError as error:
        first = plan.routes[0]
        if not _is_on_a_provider(first):
            raise
        if not request.allows_cpu:
            raise DeviceError(f"The plan {plan.folder} cannot use {request.choice} here: {error}") from error
        note = f"The plan {plan.folder.name} runs on the CPU, as '{first.recipe.name}' failed: {error}"
        return Model._from_plan(_with_routes(plan, _on_the_cpu(plan), note, {first.recipe.name: str(error)}), request)


def fitted_to_this_machine(plan: Plan, request: DeviceRequest) -> Plan:
    """The plan as tuned or, on another machine or device, with only the routes that pass their probes there."""
    choice, first = request.choice, plan.routes[0].recipe
    if choice.is_plain_cpu and _is_on_a_provider(plan.routes[0]) and first.device != "cpu":
        note = f"The plan {plan.folder.name} was tuned for {first.name}. On the CPU it runs untuned."
        return _with_routes(plan, _on_the_cpu(plan), note, {})
    if first.device == "cpu":
        honoured = request.allows_cpu
    else:
        honoured = choice.kind is None or choice.kind in first.device.partition(":")[0]  # gpu takes in igpu
    if not honoured and not _is_on_a_provider(plan.routes[0]):
        raise DeviceError(
            f"The plan {plan.folder} was tuned for {first.device}, not {choice}. Tune it for that device."
        )
    changes = _differences(plan.machine, this_machine()) + _device_differences(plan.routes[0], request)
    if not changes:
        return plan
    from hotlap.plans.probes import failure_here

    failures = {
        route.recipe.name: failure
        for index, route in enumerate(plan.routes[:-1])
        if (failure := failure_here(plan, index, request))
    }
    routes = [route for route in plan.routes[:-1] if route.recipe.name not in failures]
    if failures and not request.allows_cpu and not routes and plan.routes[-1].recipe.device == "cpu":
        raise DeviceError(f"The plan {plan.folder} cannot use {choice} here: {next(iter(failures.values()))}.")
    verdict = "; ".join(
        f"'{name}' is not used, because {failure}; the source's precision replaces it"
        for name, failure in failures.items()
    ) or ("It passed its probes here" if routes else "It runs the source itself")
    note = f"The plan {plan.folder.name} was tuned elsewhere ({', '.join(changes)}). {verdict}."
    plan = _with_routes(plan, routes, f"{note} Tune here for the best speed.", failures)
    return replace(plan, report={**plan.report, "tuned_elsewhere": True})


def _is_on_a_provider(route: Route) -> bool:
    return route.recipe.backend == providers.NAME


def _on_the_cpu(plan: Plan) -> list[Route]:
    return [route for route in plan.routes[:-1] if not _is_on_a_provider(route)]


def _with_routes(plan: Plan, routes: list[Route], note: str, failures: dict[str, str]) -> Plan:
    """The plan with only these routes before its last, and a report that says so."""
    (log_once if _is_on_a_provider(plan.routes[0]) else log.warning)(note)
    kept = [*routes, plan.routes[-1]]
    report = {key: value for key, value in plan.report.items() if key not in _ABOUT_THE_DEVICE}
    report |= {"device": kept[0].recipe.device, "notes": [*report.get("notes", []), note]}
    if lost := [route.recipe for route in plan.routes if _is_on_a_provider(route) and route.recipe.name in failures]:
        report["fallbacks"] = [
            {"device": recipe.device, "provider": recipe.options["provider"], "reason": failures[recipe.name]}
            for recipe in lost
        ]
    errors = [
        error for route, error in zip(plan.routes, plan.probes.get("errors", []), strict=False) if route in routes
    ]
    return replace(plan, routes=kept, report=report, probes={**plan.probes, "errors": errors})


def _differences(then: dict[str, Any], now: dict[str, Any]) -> list[str]:
    then, now = ({**machine, **machine.get("runtimes", {})} for machine in (then, now))
    # The last three only build plans.
    compared = [key for key in now if key not in ("runtimes", "hotlap", "nncf", "onnx")]
    return [
        "other vector instructions" if key == "features" else f"{key} {then.get(key)}, now {now[key]}"
        for key in compared
        if then.get(key) != now[key]
    ]


def _device_differences(route: Route, request: DeviceRequest) -> list[str]:
    if not _is_on_a_provider(route):
        return []
    try:
        now = providers.identity(providers.pairing_of(route.recipe, request.choice))
    except DeviceError:
        if not request.allows_cpu:
            raise
        return []  # building it says why, and falls back
    return _differences(route.recipe.options["made_on"], now)
