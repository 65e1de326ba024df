"""Turning a module's plan into a drop-in, on this machine and with or without the module."""

import logging
import math
from dataclasses import replace
from typing import Any

import torch

from hotlap.backends import pytorch
from hotlap.backends.pytorch import devices
from hotlap.backends.pytorch.options import Options
from hotlap.backends.request import DeviceRequest
from hotlap.errors import DeviceError, InputError, brief
from hotlap.model.pytorch.digest import weights_digest
from hotlap.model.pytorch.interface import Interface
from hotlap.model.pytorch.loading import open_module
from hotlap.plans.module_model import TunedModule
from hotlap.plans.module_router import ModuleRouter
from hotlap.plans.module_source import (
    FORMAT_VERSION,
    HOW_TO_GIVE_MODULE,
    ONNX_FILE,
    Live,
    needs_module,
    stand_in,
    without_module,
)
from hotlap.plans.plan import Plan, this_machine
from hotlap.plans.route import Route

log = logging.getLogger("hotlap")

_MACHINE_FACTS = ("cpu", "arch", "features", "system")


def as_it_is(plan: Plan, request: DeviceRequest, live: Live | None = None) -> TunedModule:
    """The plan's routes with no questions asked, for a plan that was just made or is being checked."""
    interface = live.interface if live else Interface.from_json(plan.extra["interface"], [])
    return TunedModule(ModuleRouter(plan, request, live and (lambda: live)), interface)


def open_module_plan(plan: Plan, request: DeviceRequest, module: Any = None) -> TunedModule:
    """`module` is the one that was tuned. It answers the calls that the plan does not cover."""
    if plan.extra.get("version") != FORMAT_VERSION:
        raise InputError(f"{plan.folder} was written by a newer hotlap. Upgrade hotlap.")
    missing: list[str] = []
    interface = Interface.from_json(plan.extra["interface"], missing)
    live, notes = None, []
    if module is not None:
        live = Live(open_module(module).module, interface)
        if weights_digest(live.module) != plan.extra["weights"]:
            raise InputError(
                f"The module's weights or layers differ from those that {plan.folder} was tuned for. Tune again."
            )
    if missing:
        names = ", ".join(dict.fromkeys(missing))
        notes.append(
            f"Results are look-alikes of {names}, with the same fields. Import it before loading to get the class."
        )
    plan = _on_a_device_that_is_here(plan, request, notes)
    if live is None:
        plan = _without_module(plan, request, notes)
    plan = _fitted(plan, request, live, notes)
    for note in notes:
        log.warning(note)
    plan = replace(plan, report={**plan.report, "notes": list(dict.fromkeys([*plan.report.get("notes", []), *notes]))})
    model = TunedModule(ModuleRouter(plan, request, live and (lambda: live)), interface)
    model.report["device"] = _device_in_use(plan, live)
    return model


def _device_in_use(plan: Plan, live: Live | None) -> str:
    first = plan.routes[0].recipe
    on_onnx = live is None and needs_module(first) and stand_in(plan, plan.extra["device"]) == ONNX_FILE
    return "cpu" if on_onnx else first.device


def _keeping(plan: Plan, routes: list[Route | None]) -> Plan:
    """The plan with each tuned route replaced by its entry, or dropped for None."""
    errors = plan.probes.get("errors") or [None] * len(routes)
    kept = [(route, error) for route, error in zip(routes, errors, strict=True) if route]
    probes = {**plan.probes, "errors": [error for _, error in kept]}
    return replace(plan, routes=[*(route for route, _ in kept), plan.routes[-1]], probes=probes)


def _on_a_device_that_is_here(plan: Plan, request: DeviceRequest, notes: list[str]) -> Plan:
    tuned_for, choice = plan.routes[0].recipe, request.choice
    if choice.is_auto:
        elsewhere = False
    elif tuned_for.backend == pytorch.NAME:
        device = tuned_for.options["device"]
        elsewhere = (
            not choice.is_plain_cpu
            if device == "cpu"
            else device != devices.requested_gpu(request, torch.device(device))
        )
    else:
        elsewhere = tuned_for.device == "cpu" and not request.allows_cpu
        elsewhere |= not tuned_for.device.startswith(choice.kind or "")
    if elsewhere:
        raise DeviceError(
            f"The plan {plan.folder} was tuned for {tuned_for.device}, and cannot run on {choice} here. "
            "Tune it for that device."
        )

    def absent(route: Route) -> bool:
        return route.recipe.backend == pytorch.NAME and not devices.is_present(route.recipe.options["device"])

    if not any(map(absent, plan.routes)):
        return plan
    notes.append(f"The plan was tuned for {tuned_for.device}, which torch does not find here, so it runs on the CPU.")
    plan = _keeping(plan, [None if absent(route) else route for route in plan.routes[:-1]])
    last = replace(plan.routes[-1], recipe=Options().recipe())
    return replace(plan, routes=[*plan.routes[:-1], last], extra={**plan.extra, "device": "cpu"})


def _without_module(plan: Plan, request: DeviceRequest, notes: list[str]) -> Plan:
    if note := without_module(plan):
        if stand_in(plan, plan.extra["device"]) is None:
            raise InputError(note)
        if not request.allows_cpu and _device_in_use(plan, None) != plan.routes[0].recipe.device:
            raise DeviceError(note)
        notes.append(note)
    return _keeping(plan, [None if needs_module(route.recipe) else route for route in plan.routes[:-1]])


def _fitted(plan: Plan, request: DeviceRequest, live: Live | None, notes: list[str]) -> Plan:
    """On another machine, only the routes that pass their probes there."""
    if not any(route.recipe.backend == pytorch.NAME for route in plan.routes[:-1]):
        from hotlap.plans.opening import fitted_to_this_machine

        return fitted_to_this_machine(plan, request) if plan.routes[:-1] else plan
    from hotlap.plans.probes import failure_here

    here = this_machine()
    same_torch = plan.extra["machine"] == devices.describe(plan.extra["gpu"])
    if same_torch and all(plan.machine.get(fact) == here[fact] for fact in _MACHINE_FACTS):
        return plan
    routes: list[Route | None] = []
    verdicts = []
    for index, route in enumerate(plan.routes[:-1]):
        if route.recipe.backend != pytorch.NAME:
            failure = failure_here(plan, index, request)
        elif live is None:
            failure = "it is machine code, and compiling it again needs the module"
        else:
            options = Options.of(route.recipe)
            route = replace(route, recipe=replace(options, compiler=options.compiler and "inductor").recipe())
            failure = _failure_against_eager(plan, route, request, live)
        if failure and route.recipe.device != "cpu" and not request.choice.is_auto and plan.extra["device"] == "cpu":
            raise DeviceError(f"The plan {plan.folder} cannot use {request.choice} here: {failure}.")
        routes.append(None if failure else route)
        verdicts.append(f"'{route.recipe.name}' " + (f"is not used: {failure}" if failure else "passed its probes"))
    notes.append(f"The plan {plan.folder.name} was tuned on other hardware or another torch. {'; '.join(verdicts)}.")
    plan = _keeping(plan, routes)
    if live is None and not plan.routes[:-1] and stand_in(plan, plan.extra["device"]) is None:
        raise InputError(f"{notes[-1]} Load it with {HOW_TO_GIVE_MODULE}.")
    return plan


def _failure_against_eager(plan: Plan, route: Route, request: DeviceRequest, live: Live) -> str | None:
    from hotlap.measure.error import measure_accuracy
    from hotlap.plans import probes

    if probes.FILE not in plan.files:
        return "it has no generated inputs to check itself on"
    feeds = probes.read_probes(plan)
    reference = replace(plan.routes[-1], recipe=Options(plan.extra["device"], "fp32").recipe())
    try:
        models = [as_it_is(replace(plan, routes=[each, each]), request, live) for each in (reference, route)]
        expected, outputs = ([model.run(None, feed) for feed in feeds] for model in models)
    except Exception as error:
        return brief(error).rstrip(".")
    accuracy = measure_accuracy(plan.signature.output_names, expected, outputs, plan.probes["kinds"])
    passed = accuracy.error <= plan.probes["tolerance"] and math.isfinite(accuracy.least_tolerance)
    return None if passed else f"its error on the probes is {accuracy.error:.2g}"
