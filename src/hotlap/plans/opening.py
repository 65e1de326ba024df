"""Turning a plan into a Model on this machine, with only the routes that may run and are right here."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from hotlap.backends import native
from hotlap.backends.interface import Target
from hotlap.backends.providers import backend as providers
from hotlap.backends.providers.selection import log_once
from hotlap.backends.recipe import Recipe
from hotlap.backends.registry import backend_of
from hotlap.backends.request import DeviceRequest
from hotlap.errors import DeviceError, InputError
from hotlap.model.pytorch import UNTRAINED
from hotlap.plans.carried_code import HOW_TO_ALLOW, foreign_code, refuse_foreign_code
from hotlap.plans.model import Model
from hotlap.plans.plan import DamagedPlan, Plan, this_machine
from hotlap.plans.route import Route
from hotlap.plans.router import Router

log = logging.getLogger("hotlap")

_ABOUT_THE_DEVICE = {
    *("device_name", "provider", "options", "lower_precision"),
    *("memory_limit_bytes", "compile_cache", "device_notes", "placement"),
}
_ABOUT_THE_SEARCH = {
    *("model", "tuned", "goal", "metric", "tolerance", "budget", "machine", "target", "hardware", "notes"),
    *("baseline", "trials", "samples", "unverifiable", "complete", "resumed_trials", "seconds", "state"),
}
"""The keys of a report that stay true whichever route serves. Any other is taken to be about the winner."""
_WINNERS_FIGURES = ("speedup", "speedup_interval", "error")


class Opening:
    """Each step leaves out routes and notes why. `ModuleOpening` adds what only a PyTorch module has."""

    def __init__(self, plan: Plan, request: DeviceRequest) -> None:
        self.stored, self.request = plan, request
        *self.routes, self.last = plan.routes
        self.extra = plan.extra
        self.notes = [note for note in plan.report.get("notes", []) if UNTRAINED in note]
        self.fallbacks: list[dict[str, str]] = []
        self.tuned_elsewhere = False

    @property
    def plan(self) -> Plan:
        return replace(self.stored, routes=[*self.routes, self.last], extra=self.extra)

    @property
    def first(self) -> Route:
        return self.routes[0] if self.routes else self.last

    def open(self) -> Model:
        self.keep_to_the_device()
        self.drop_foreign_code()
        self.drop_unusable()
        self._recheck()
        model = self._start()
        self.stored.check_files_apart_from(self.first.model)
        for note in self.notes:
            (log_once if finds_device(self.stored.routes[0]) else log.warning)(note)
        return model

    def note(self, text: str) -> None:
        self.notes.append(f"The plan {self.stored.folder.name} {text}")

    def drop(self, unwanted: Callable[[Route], bool], device_failure: str | None = None) -> None:
        for route in filter(unwanted, self.routes) if device_failure else ():
            recipe = route.recipe
            provider = recipe.options.get("provider", recipe.backend)
            self.fallbacks.append({"device": recipe.device, "provider": provider, "reason": str(device_failure)})
        self.routes = [route for route in self.routes if not unwanted(route)]

    def keep_to_the_device(self) -> None:
        choice, first = self.request.choice, self.first
        if choice.is_plain_cpu and first.recipe.device != "cpu":
            self.note(f"was tuned for {first.recipe.name}. On the CPU it runs untuned.")
            self.move_to_the_cpu()
        elif not (choice.is_auto or finds_device(first) or self.is_where_asked(first.recipe)):
            raise DeviceError(
                f"The plan {self.stored.folder} was tuned for {first.recipe.device}, not {choice}. "
                "Tune it for that device."
            )

    def is_where_asked(self, recipe: Recipe) -> bool:
        kind = self.request.choice.kind
        if recipe.device == "cpu":
            return self.request.allows_cpu
        return kind is None or kind in recipe.device.partition(":")[0]  # gpu takes in igpu

    def move_to_the_cpu(self, failure: str | None = None) -> None:
        self.drop(lambda route: route.recipe.device != "cpu", failure)

    def drop_foreign_code(self) -> None:
        refuse_foreign_code(self.stored, [self.last], self.request)
        for route in list(self.routes):
            if reason := foreign_code(self.stored, route, self.request):
                self.note(f"runs without '{route.recipe.name}': {reason}. {HOW_TO_ALLOW}")
                self.drop(route.__eq__, reason if route.recipe.device != "cpu" else None)

    def drop_unusable(self) -> None:
        """What else cannot run in this process."""

    def _recheck(self) -> None:
        """On another machine, runtime or driver, keep only the routes that pass their probes."""
        if not (changes := self.changes()):
            return
        verdicts = []
        for route in list(self.routes):
            here, failure = self.rechecked(route)
            if failure:
                self.drop(route.__eq__, failure if finds_device(route) or route.recipe.device != "cpu" else None)
                verdicts.append(f"'{route.recipe.name}' is not used, because {failure}")
            elif here:
                self.routes = [here if each is route else each for each in self.routes]
                verdicts.append(f"'{here.recipe.name}' passed its probes")
        verdicts += ["It runs at the source's own precision"] * (not self.routes)
        self.tuned_elsewhere = True
        self.note(
            ". ".join([f"was tuned elsewhere ({', '.join(changes)})", *verdicts, "Tune here for the best speed."])
        )

    def changes(self) -> list[str]:
        """Only the runtimes that the plan uses count."""
        backends = [backend_of(route.recipe) for route in self.plan.routes]
        if all(backend.is_portable for backend in backends):
            return []
        used = {package for backend in backends for package in backend.packages}
        then, now = (
            {**machine, **{name: machine.get("runtimes", {}).get(name) or "not installed" for name in used}}
            for machine in (self.stored.machine, this_machine())
        )
        return (
            differences(then, now, ["cpu", "arch", "cores", "features", "system", *sorted(used)]) + self._new_driver()
        )

    def _new_driver(self) -> list[str]:
        recipe = self.first.recipe
        try:
            now = backend_of(recipe).identity(recipe, self.request)
        except DeviceError:
            if not self.request.allows_cpu:
                raise
            return []  # building it says why, and falls back
        return differences(recipe.options.get("made_on", {}), now, list(now))

    def rechecked(self, route: Route) -> tuple[Route | None, str | None]:
        """The route as it was checked here, or None if it needed no check; and why it failed, if it did."""
        from hotlap.plans.probes import failure_here

        if self.is_placed(route):
            return route, self._failure_untuned(route)
        return route, failure_here(self.plan, route, self.first_error(route), self.build)

    def is_placed(self, route: Route) -> bool:
        """Whether `load` put it on its device, with no search."""
        return self.stored.report.get("tuned") is False and finds_device(route)

    def _failure_untuned(self, route: Route) -> str | None:
        """It has no probes, and gets the check that `load` gave it at first."""
        from hotlap.model.onnx_file import read_onnx
        from hotlap.plans.device_check import DeviceCheck

        try:
            pairing = providers.pairing_of(route.recipe, self.request.choice)
            runner = Router(replace(self.plan, routes=[route]), self.request).start()
            source = read_onnx(self.stored.checked_path(route.model))
            check = DeviceCheck(source, None, Target(source.path, source.signature, request=self.request))
            details = check.checked(runner, pairing).details
        except DeviceError as error:
            return str(error).rstrip(".")
        return "the CPU gives no answers to compare its own with" if details["error"] is None else None

    def first_error(self, route: Route) -> float | None:
        pairs = zip(self.stored.routes[:-1], self.stored.probes.get("errors", []), strict=False)
        return next((error for each, error in pairs if each is route), None)

    def build(self, plan: Plan) -> Model:
        return Model._from_plan(plan, self.request)

    def settle(self) -> None:
        """Called before each attempt to build, once the routes are chosen."""

    def _start(self) -> Model:
        folder, choice = self.stored.folder, self.request.choice
        while True:
            self.settle()
            first = self.first
            if not (self.request.allows_cpu or finds_device(first) or first.recipe.device != "cpu"):
                raise DeviceError(" ".join([f"The plan {folder} cannot use {choice} here.", *self.notes]))
            try:
                return self.build(replace(self.plan, report=self._report(), stored=self.stored))
            except DeviceError as error:
                if self.routes and first.recipe.backend == native.NAME:  # as where a policy forbids compiling
                    self.note(f"runs without '{first.recipe.name}': {error}")
                    self.drop(lambda route: route.recipe.backend == native.NAME)
                    continue
                if not (self.routes and finds_device(first)):
                    raise
                if not self.request.allows_cpu:
                    raise DeviceError(f"The plan {folder} cannot use {choice} here: {error}") from error
                self.note(f"runs on the CPU, as '{first.recipe.name}' failed: {error}")
                self.drop(first.__eq__, str(error))
                self.routes = [
                    r for r in self.routes if not (finds_device(r) and r.recipe.device == first.recipe.device)
                ]
            except InputError as error:
                if isinstance(error, DamagedPlan) or not self.notes:
                    raise
                raise InputError(" ".join([str(error), *self.notes])) from error

    def keeps_winner(self) -> bool:
        return self.first == self.stored.routes[0]

    def _report(self) -> dict[str, Any]:
        """It claims nothing that this process does not get."""
        tuned, serving = self.stored.report, self.first.recipe
        if self.keeps_winner() and not self.notes:
            return tuned
        if self.keeps_winner():
            report = {key: value for key, value in tuned.items() if key not in _ABOUT_THE_DEVICE}
        else:
            report = {key: value for key, value in tuned.items() if key in _ABOUT_THE_SEARCH}
            report |= {key: None for key in _WINNERS_FIGURES if key in tuned}
            if isinstance(winner := tuned.get("winner"), dict):
                row = {"recipe": serving.name, "device": serving.device, "status": "ok"}
                report |= {"winner": dict.fromkeys(winner) | row, "baseline_won": not self.routes}
                report |= {"outputs": [], "looser": []}
        report |= {"device": serving.device, "notes": list(dict.fromkeys([*tuned.get("notes", []), *self.notes]))}
        found = {"fallbacks": self.fallbacks, "tuned_elsewhere": self.tuned_elsewhere}
        return report | {key: value for key, value in found.items() if value}


def finds_device(route: Route) -> bool:
    return backend_of(route.recipe).finds_device


def differences(then: dict[str, Any], now: dict[str, Any], keys: list[str]) -> list[str]:
    return [
        "other vector instructions" if key == "features" else f"{key} {then.get(key)}, now {now[key]}"
        for key in keys
        if then.get(key) != now[key]
    ]
