"""An ONNX or .pte file as a Model, with no search."""

import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from hotlap.backends import executorch
from hotlap.backends.onnxruntime import BASELINE
from hotlap.backends.providers.table import CPU
from hotlap.backends.recipe import Recipe
from hotlap.backends.request import DeviceRequest
from hotlap.errors import InputError
from hotlap.model.executorch.program import Program
from hotlap.model.onnx_file import OnnxFile
from hotlap.model.signature import Signature
from hotlap.plans.carried_code import record_as_own
from hotlap.plans.device_check import place
from hotlap.plans.model import Model
from hotlap.plans.plan import Plan, this_machine
from hotlap.plans.route import Route
from hotlap.plans.router import Router
from hotlap.plans.session_settings import honoured, open_as_asked, with_copied_options
from hotlap.system.files import folder_digests
from hotlap.system.permissions import readers_of
from hotlap.system.pinned import PinnedFiles
from hotlap.system.settings import StrPath

T = TypeVar("T")


class _FileRouter(Router):
    """Saving, or building again after a fork, uses the file as it was loaded, and never what has replaced it."""

    def __init__(self, plan: Plan, request: DeviceRequest, weight_files: Sequence[str]) -> None:
        super().__init__(plan, request)
        self.names = [plan.routes[0].model, *weight_files]
        plan.held.hold(plan.folder, self.names)

    def use_file(self, name: str, function: Callable[[Path], T]) -> T:
        folder, held = self.plan.folder, self.plan.held

        def checked(place: Path) -> T:
            for each in self.names:
                if not held.is_untouched(folder, each):
                    raise InputError(f"{folder / each} has changed since it was loaded. Load it again.")
            return function(place / name)

        return held.use(folder, self.names, checked)


class _FileModel(Model):
    """It runs the user's file where it lies, and becomes a plan only when saved."""

    _router: _FileRouter

    def __init__(self, router: _FileRouter, copy_to: Callable[[Path, Path], Path], last: Recipe) -> None:
        """`copy_to` puts the file in a folder. `last` is the recipe that works on any machine."""
        super().__init__(router)
        self._copy_to, self._last = copy_to, last

    def save(self, path: StrPath) -> Path:
        plan, first = self._router.plan, self._router.plan.routes[0]
        with tempfile.TemporaryDirectory(prefix="hotlap-") as scratch:
            folder = Path(scratch)
            (folder / "source").mkdir()
            copy = self._router.use_file(first.model, lambda file: self._copy_to(file, folder / "source"))
            model = copy.relative_to(folder).as_posix()
            routes = [replace(first, model=model), *[Route(self._last, model)] * (first.recipe != self._last)]
            report, files = {**plan.report, "device": first.recipe.device}, folder_digests(folder, "source")
            saved = replace(plan, folder=folder, routes=routes, files=files, report=report, held=PinnedFiles())
            return record_as_own(saved).copy_to(Path(path)).folder


def open_untuned(graph: OnnxFile, request: DeviceRequest, samples: Any = None) -> Model:
    """`samples`, if given, are what a device is tried and checked with, in place of generated inputs."""
    asked, name = request.session, graph.path.name
    if asked and asked.is_literal and (asked.providers is not None or request.allows_cpu):
        plan = _plan(graph.files, graph.signature, [Route(BASELINE, name)], "onnx")
        return _as_asked(graph, plan, request)
    if asked:
        request = replace(request, session=with_copied_options(asked, graph.signature))
    recipe, runner = place(graph, samples, request)
    routes, provider = [Route(recipe, name)], recipe.options.get("provider", CPU.name)
    if provider != CPU.name:  # it answers a bad index with zeros, so the CPU gets such a call, and refuses it
        from hotlap.plans.precheck import input_bounds

        routes = [replace(routes[0], bounds=input_bounds(graph, provider)), Route(BASELINE, name)]
    router = _FileRouter(_plan(graph.files, graph.signature, routes, "onnx"), request, graph.weight_files)
    router.adopt(runner)
    return _model_of(graph, router)


def _as_asked(graph: OnnxFile, plan: Plan, request: DeviceRequest) -> Model:
    """The one session that ONNX Runtime makes of the caller's arguments."""
    assert request.session
    report = {**plan.report, "provider": CPU.name, "device_notes": [], "fallbacks": []}
    plan = replace(plan, routes=[Route(BASELINE, graph.path.name)], report=report)
    request = replace(request, session=replace(request.session, holder=None))
    return _model_of(graph, _FileRouter(plan, request, graph.weight_files))


def _model_of(graph: OnnxFile, router: _FileRouter) -> Model:
    model = _FileModel(router, lambda file, folder: replace(graph, path=file).copy_to(folder), BASELINE)
    model._reopen = partial(_as_asked, graph, router.plan)
    return honoured(model)


def open_program(program: Program, request: DeviceRequest) -> Model:
    recipe = executorch.AS_IT_IS
    plan = _plan([program.path], program.signature, [Route(recipe, program.path.name)], "executorch")

    def copy_to(file: Path, folder: Path) -> Path:
        return shutil.copyfile(file, folder / "model.pte")

    return open_as_asked(plan, request, lambda each: _FileModel(_FileRouter(plan, each, ()), copy_to, recipe))


def _plan(files: list[Path], signature: Signature, routes: list[Route], kind: str) -> Plan:
    report, readers = {"model": files[0].name, "tuned": False}, readers_of(*files)
    return Plan(files[0].parent, signature, routes, kind, machine=this_machine(), report=report, readers=readers)
