"""What opening a plan adds for a PyTorch module: its interface, PyTorch's routes, and the module if it is given."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from hotlap.backends import onnxruntime
from hotlap.backends.pytorch import devices
from hotlap.backends.pytorch.options import Options, needs_module, options_if_torch
from hotlap.backends.recipe import Recipe
from hotlap.backends.request import DeviceRequest
from hotlap.errors import InputError, brief
from hotlap.model.pytorch.fingerprint import packages_of
from hotlap.model.pytorch.inputs import read_inputs
from hotlap.model.pytorch.interface import Interface
from hotlap.model.pytorch.loading import open_module
from hotlap.model.pytorch.stored_trees import HOW_TO_SHOW_CONSTANTS, Absent, Access, is_look_alike
from hotlap.model.pytorch.trees import nodes
from hotlap.plans.carried_code import HOW_TO_ALLOW, class_digests, program_digests
from hotlap.plans.manifest import invalid
from hotlap.plans.module.check import ModuleCheck
from hotlap.plans.module.eager import HOW_TO_GIVE_MODULE, ONNX_FILE, PROGRAM_FILE, Live, stand_in, without_module
from hotlap.plans.module.model import TunedModule
from hotlap.plans.opening import Opening, differences
from hotlap.plans.plan import Plan, this_machine
from hotlap.plans.probes import failure_here
from hotlap.plans.route import Route
from hotlap.system import trust

_EXPORT = Route(onnxruntime.BASELINE, ONNX_FILE)


def as_it_is(plan: Plan, request: DeviceRequest, live: Live | None = None) -> TunedModule:
    """The plan's routes with no questions asked, for a plan that was just made or is being checked."""
    interface = live.interface if live else Interface.from_json(plan.extra["interface"], [])
    return TunedModule(plan, request, interface, live and (lambda: live))


class ModuleOpening(Opening):
    def __init__(
        self, plan: Plan, request: DeviceRequest, module: Any, samples: Any, to_inputs: Callable[[Any], Any] | None
    ) -> None:
        """`module` is the one that was tuned. It answers the calls that the plan does not cover."""
        super().__init__(plan, request)
        opened = None if module is None else open_module(module)
        self._interface = self._read_interface(packages_of(opened.module) if opened else None)
        self._live = Live(opened.module, self._interface) if opened else None
        self._calls = read_inputs(opened, samples, to_inputs=to_inputs).calls if opened and samples is not None else []

    def _read_interface(self, packages: set[str] | None) -> Interface:
        folder, missing = self.stored.folder, list[str]()
        trusted = self.request.allow_code or any(map(trust.is_recorded, class_digests(self.extra)))
        try:
            interface = Interface.from_json(self.extra["interface"], missing, Access(trusted, packages))
        except Exception as error:  # its nested trees are beyond the manifest's own check
            raise invalid(folder, f"extra.interface cannot be read ({brief(error)})") from error
        if [port.name for port in interface.inputs] != self.stored.signature.input_names:
            raise invalid(folder, "extra.interface and the signature have different inputs")
        if missing:
            self.notes.append(
                f"Results are look-alikes of {', '.join(dict.fromkeys(missing))}, with the same fields. Import it "
                "before loading to get the class." + ("" if trusted else f" {HOW_TO_ALLOW}")
            )
        return interface

    def keep_to_the_device(self) -> None:
        super().keep_to_the_device()
        used = [route.recipe for route in self.plan.routes if options_if_torch(route.recipe)]
        if absent := [recipe for recipe in used if not devices.is_present(recipe.options["device"])]:
            self.note(f"was tuned for {absent[0].device}, which torch does not find here, so it runs on the CPU.")
            self.move_to_the_cpu("torch does not find it")

    def is_where_asked(self, recipe: Recipe) -> bool:
        if not options_if_torch(recipe) or recipe.device == "cpu":
            return super().is_where_asked(recipe)
        device = recipe.options["device"]
        return device == devices.requested_gpu(self.request, torch.device(device))

    def move_to_the_cpu(self, failure: str | None = None) -> None:
        super().move_to_the_cpu(failure)
        if self.last.recipe.device != "cpu":
            self.last, self.extra = replace(self.last, recipe=Options().recipe()), {**self.extra, "device": "cpu"}

    def drop_foreign_code(self) -> None:
        had_routes = bool(self.routes)
        super().drop_foreign_code()
        if not (self.request.allow_code or all(map(trust.is_recorded, program_digests(self.stored)))):
            if not self._live and stand_in(self.plan, self.extra["device"]) == PROGRAM_FILE:
                self.note(
                    "runs without its exported program, which is code that you did not make on this machine. "
                    + HOW_TO_ALLOW
                )
            self.extra = {**self.extra, "stand_ins": [name for name in self.extra["stand_ins"] if name == ONNX_FILE]}
        if had_routes and not self.routes and self._export_can_beat_eager:
            self.routes = [_EXPORT]

    @property
    def _export_can_beat_eager(self) -> bool:
        if self.extra["device"] != "cpu" or ONNX_FILE not in self.extra["stand_ins"]:
            return False
        trials = [trial for trial in self.stored.report.get("trials", []) if trial["recipe"] == _EXPORT.recipe.name]
        return all(trial["status"] == "ok" and trial["speedup"] > 1 for trial in trials)

    @cached_property
    def _check(self) -> ModuleCheck:
        assert self._live
        return ModuleCheck(self.plan, self._live, self._calls)

    def drop_unusable(self) -> None:
        if not self._live:
            if needs_module(self.first.recipe) and (note := without_module(self.plan)):
                self.notes.append(note)
            self.drop(lambda route: needs_module(route.recipe))
            return
        is_the_same = self._check.require_the_same()
        arguments = [node for tree in self._interface.arguments.trees.values() for node in nodes(tree)]
        if any(is_look_alike(node.cls) for node in arguments) or any(
            isinstance(node.value, Absent) for node in nodes(self._interface.result)
        ):
            self._run_eagerly(f"it cannot rebuild the module's arguments or result. {HOW_TO_ALLOW}")
        elif not is_the_same and not all(needs_module(route.recipe) for route in self.routes):
            self._run_eagerly(f"it has no input to compare the module on. Use {HOW_TO_SHOW_CONSTANTS}.")
        elif not self._check.knows_constants and any(self._records_graphs(route) for route in self.routes):
            self.note(f"records no CUDA graph without the samples' constant arguments. Use {HOW_TO_SHOW_CONSTANTS}.")
            self.drop(self._records_graphs)

    def _run_eagerly(self, reason: str) -> None:
        if self.routes:
            self.note(f"runs in eager mode: {reason}")
            self.routes = []

    @staticmethod
    def _records_graphs(route: Route) -> bool:
        return needs_module(route.recipe) and Options.of(route.recipe).graphs

    def changes(self) -> list[str]:
        uses_torch = any(options_if_torch(route.recipe) for route in self.routes)
        return super().changes() + (self._new_torch if uses_torch else [])

    @cached_property
    def _new_torch(self) -> list[str]:
        return differences(self.extra["machine"], devices.describe(self.extra["gpu"]), ["torch", "gpu"])

    def rechecked(self, route: Route) -> tuple[Route | None, str | None]:
        if self.is_placed(route):
            return super().rechecked(route)
        first_error = self.first_error(route)
        if options := options_if_torch(route.recipe):
            other_cpu = differences(self.stored.machine, this_machine(), ["cpu", "arch", "features", "system"])
            if not (other_cpu or self._new_torch):
                return None, None
            if not self._live:
                return route, "it is machine code, and compiling it again needs the module"
            first_error = 0.0
            route = replace(route, recipe=replace(options, compiler=options.compiler and "inductor").recipe())
        elif first_error is None and (route.recipe.key, route.model) == (_EXPORT.recipe.key, _EXPORT.model):
            # Without the module it is the source, as the last route of an ONNX plan is.
            return (route, self._check.failure_of_export()) if self._live else (None, None)
        reference = replace(self.last, recipe=Options(self.extra["device"], "fp32").recipe())
        return route, failure_here(replace(self.plan, routes=[reference]), route, first_error, self.build)

    def settle(self) -> None:
        if self._live or self.routes:
            return
        file = stand_in(self.plan, self.extra["device"])
        if file is None:
            needs = f"The plan {self.stored.folder} needs the module itself: load it with {HOW_TO_GIVE_MODULE}."
            raise InputError(" ".join([needs, *(note for note in self.notes if HOW_TO_GIVE_MODULE not in note)]))
        if file == ONNX_FILE:
            self.routes = [_EXPORT]

    def keeps_winner(self) -> bool:
        return super().keeps_winner() and bool(self._live or not needs_module(self.first.recipe))

    def build(self, plan: Plan) -> TunedModule:
        live = self._live
        return TunedModule(plan, self.request, self._interface, live and (lambda: live))
