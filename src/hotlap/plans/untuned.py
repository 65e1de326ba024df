"""An ONNX file as a Model, with no search."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import numpy as np

from hotlap.backends.interface import Run
from hotlap.backends.onnxruntime import BASELINE
from hotlap.backends.providers.selection import log_once
from hotlap.backends.providers.table import CPU, OPENVINO, OPENVINO_NATIVE, provider_named
from hotlap.backends.recipe import Recipe
from hotlap.backends.request import DeviceRequest
from hotlap.errors import brief
from hotlap.files import folder_digests
from hotlap.model.signature import Shapes
from hotlap.model.source import OnnxSource, open_source
from hotlap.permissions import readers_of
from hotlap.plans.carried_code import record_as_own
from hotlap.plans.loose import LooseRouter
from hotlap.plans.model import Model
from hotlap.plans.placing import place
from hotlap.plans.plan import Plan, this_machine
from hotlap.plans.precheck import Precheck, precheck_for
from hotlap.plans.route import Route
from hotlap.rewrites.hazards import Kind
from hotlap.settings import StrPath

_LARGEST = float(np.finfo(np.float32).max)


class _UntunedModel(Model):
    """It runs the user's file where it lies, and becomes a plan only when saved."""

    _router: LooseRouter

    def __init__(self, router: LooseRouter, source: OnnxSource) -> None:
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


class _DeviceRouter(LooseRouter):
    """A device answers a bad index with zeros, so the CPU gets such a call, and refuses it."""

    precheck: Precheck | None = None

    def choose(self, shapes: Shapes, first: int = 0) -> Run:
        run, precheck = super().choose(shapes, first), self.precheck
        if first or not precheck:
            return run
        return lambda names, feed, options: (run if precheck(feed) else self.choose(shapes, 1))(names, feed, options)


def _limits(source: OnnxSource, recipe: Recipe) -> tuple[dict[str, list[float]], Precheck | None]:
    """The bounds of the device's inputs, and the check of what the graph computes from them."""
    provider, signature = provider_named(recipe.options.get("provider", CPU.name)), source.signature
    if provider is CPU:
        return {}, None
    tables = {name: rows for name, rows in source.facts.whole_table_sizes.items() if name in signature.input_names}
    bounds = {name: [-rows, rows - 1, 0.0] for name, rows in tables.items()}
    kinds: tuple[Kind, ...] = ("index",)
    if provider in (OPENVINO, OPENVINO_NATIVE):  # it also loses NaN, and computes integers in float32
        floats = [spec.name for spec in signature.inputs if spec.is_tensor and spec.dtype.kind == "f"]
        bounds, kinds = {name: [-_LARGEST, _LARGEST, 0.0] for name in floats} | bounds, get_args(Kind)
    try:
        return bounds, precheck_for(source, kinds)
    except Exception as error:  # as for operators or types that only the device has
        log_once(f"The indices that {source.path.name} computes are not checked: {brief(error)}")
        return bounds, None


def open_untuned(model: StrPath, request: DeviceRequest, samples: Any = None) -> Model:
    """`samples`, if given, are what a device is tried and checked with, in place of generated inputs."""
    source = open_source(model)
    recipe, runner = place(source, samples, request)
    report = {"model": source.path.name, "tuned": False}
    (bounds, precheck), name = _limits(source, recipe), source.path.name
    routes = [Route(recipe, name, bounds=bounds), *([Route(BASELINE, name)] if bounds or precheck else [])]
    plan = Plan(source.path.parent, source.signature, routes, machine=this_machine(), report=report)
    router = _DeviceRouter(replace(plan, readers=readers_of(*source.files)), request, source.weight_files)
    router.precheck = precheck
    router.adopt(runner)
    return _UntunedModel(router, source)
