"""An ONNX file as a Model, with no search."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from hotlap.backends.onnxruntime import BASELINE
from hotlap.backends.providers.table import CPU
from hotlap.backends.request import DeviceRequest
from hotlap.model.onnx_file import OnnxFile, read_onnx
from hotlap.plans.carried_code import record_as_own
from hotlap.plans.loose import LooseRouter
from hotlap.plans.model import Model
from hotlap.plans.placing import place
from hotlap.plans.plan import Plan, this_machine
from hotlap.plans.precheck import input_bounds
from hotlap.plans.route import Route
from hotlap.system.files import folder_digests
from hotlap.system.permissions import readers_of
from hotlap.system.settings import StrPath


class _UntunedModel(Model):
    """It runs the user's file where it lies, and becomes a plan only when saved."""

    _router: LooseRouter

    def __init__(self, router: LooseRouter, source: OnnxFile) -> None:
        super().__init__(router)
        self._source = source

    def save(self, path: StrPath) -> Path:
        plan = self._router.plan
        with tempfile.TemporaryDirectory(prefix="hotlap-") as scratch:
            folder = Path(scratch)
            copy = self._router.use(lambda file: replace(self._source, path=file).copy_to(folder / "source"))
            recipe, model = plan.routes[0].recipe, copy.relative_to(folder).as_posix()
            first = replace(plan.routes[0], model=model)
            # A plan's last route must work on any machine.
            routes = [first] if recipe == BASELINE else [first, Route(BASELINE, model)]
            report, files = {**plan.report, "device": recipe.device}, folder_digests(folder, "source")
            saved = Plan(
                folder, plan.signature, routes, files=files, machine=plan.machine, report=report, readers=plan.readers
            )
            return record_as_own(saved).copy_to(Path(path)).folder


def open_untuned(model: StrPath, request: DeviceRequest, samples: Any = None) -> Model:
    """`samples`, if given, are what a device is tried and checked with, in place of generated inputs."""
    source = read_onnx(model)
    recipe, runner = place(source, samples, request)
    report = {"model": source.path.name, "tuned": False}
    routes, provider = [Route(recipe, source.path.name)], recipe.options.get("provider", CPU.name)
    if provider != CPU.name:  # it answers a bad index with zeros, so the CPU gets such a call, and refuses it
        routes = [replace(routes[0], bounds=input_bounds(source, provider)), Route(BASELINE, source.path.name)]
    plan = Plan(source.path.parent, source.signature, routes, machine=this_machine(), report=report)
    router = LooseRouter(replace(plan, readers=readers_of(*source.files)), request, source.weight_files)
    router.adopt(runner)
    return _UntunedModel(router, source)
