"""An ONNX file as a Model, with no search."""

import tempfile
from dataclasses import replace
from pathlib import Path

from hotlap.backends.onnxruntime import BASELINE
from hotlap.backends.request import DeviceRequest
from hotlap.errors import DeviceError
from hotlap.files import folder_digests
from hotlap.model.source import OnnxSource, open_source
from hotlap.plans.model import Model
from hotlap.plans.plan import Plan, this_machine
from hotlap.plans.route import Route
from hotlap.plans.router import Router
from hotlap.settings import StrPath


class _UntunedModel(Model):
    """It runs the user's file where it lies, and becomes a plan only when saved."""

    def __init__(self, router: Router, source: OnnxSource) -> None:
        super().__init__(router)
        self._source = source

    def save(self, path: StrPath) -> Path:
        plan = self._router.plan
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            model = self._source.copy_to(folder / "source").relative_to(folder).as_posix()
            routes = [replace(route, model=model) for route in plan.routes]
            files = folder_digests(folder, "source")
            return replace(plan, folder=folder, routes=routes, files=files).copy_to(Path(path)).folder


def open_untuned(model: StrPath, request: DeviceRequest) -> Model:
    source = open_source(model)
    if not request.allows_cpu:
        raise DeviceError(f"The device '{request.choice}' is not available.")
    report = {"model": source.path.name, "device": "cpu", "tuned": False}
    routes = [Route(BASELINE, source.path.name)]
    plan = Plan(source.path.parent, source.signature, routes, machine=this_machine(), report=report)
    return _UntunedModel(Router(plan, request), source)
