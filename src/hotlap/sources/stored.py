"""Sources that are past tuning: a plan, a model that is already loaded, and an ExecuTorch program."""

import os
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from hotlap.backends.request import DeviceRequest
from hotlap.errors import InputError
from hotlap.executors.opening import candidate_of
from hotlap.model.signature import Feed, Signature
from hotlap.plans.load import open_plan
from hotlap.plans.manifest import MANIFEST
from hotlap.plans.metadata import source_file
from hotlap.plans.model import Model
from hotlap.plans.plan import Plan, read_plan
from hotlap.sources.source import InputRequest, Opener, Source
from hotlap.system.settings import StrPath

if TYPE_CHECKING:
    from hotlap.model.onnx_file import OnnxFile

_PACKAGES = {"module": ("torch",), "executorch": ("torch", "executorch")}


class PlanSource(Source):
    kind = "plan"
    plan: Plan

    def __init__(self, model: StrPath) -> None:
        self.name, self.plan = os.fspath(model), read_plan(Path(model).expanduser().absolute())
        self.packages = _PACKAGES.get(self.plan.kind, ())

    @cached_property
    def graph(self) -> "OnnxFile | None":
        from hotlap.model.onnx_file import read_onnx

        name = source_file(self.plan)
        return read_onnx(self.plan.checked_path(name)) if name else None

    @property
    def signature(self) -> Signature:
        return self.plan.signature

    @property
    def path(self) -> Path:
        return self.plan.folder.resolve()

    def files(self) -> dict[str, Path]:
        return {f"{self.path.name}/{name}": self.path / name for name in (MANIFEST, *self.plan.files)}

    def load(self, inputs: InputRequest, request: DeviceRequest) -> Model:
        return open_plan(self.plan, request)


class LoadedSource(PlanSource):
    """What `tune` or `load` returned. It is run as it is, where it is."""

    kind, in_process = "loaded model", True

    def __init__(self, model: Model) -> None:
        self.name, self.plan, self._model = model.report.get("model", "model"), model._router.plan, model

    def load(self, inputs: InputRequest, request: DeviceRequest) -> Model:
        raise InputError(f"{self.name} is already loaded. Give its file or its plan's folder.")

    def opener(self, request: DeviceRequest, feeds: list[Feed], *, as_reference: bool = False) -> Opener:
        device = self._model.report["device"]
        if not (request.choice.is_auto or (request.choice.kind and device.startswith(str(request.choice)))):
            raise InputError(f"{self.name} is already loaded on {device}. Give its file to use {request.choice}.")
        return partial(candidate_of, self._model)

    def portable_for(self, feeds: list[Feed], request: DeviceRequest) -> tuple[Source, list[str]]:
        return PlanSource(self.plan.folder), []


class ProgramSource(Source):
    kind, packages = "program", _PACKAGES["executorch"]

    def __init__(self, model: StrPath) -> None:
        from hotlap.model.executorch.program import read_program

        self.name, self.program = os.fspath(model), read_program(Path(model))

    @property
    def signature(self) -> Signature:
        return self.program.signature

    @property
    def path(self) -> Path:
        return self.program.path

    def load(self, inputs: InputRequest, request: DeviceRequest) -> Model:
        from hotlap.plans.untuned import open_program

        return open_program(self.program, request)
