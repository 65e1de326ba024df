"""How a model argument is opened, for `bench`, `compare` and `inspect` alike."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from hotlap.analysis import hosted
from hotlap.backends.request import DeviceRequest
from hotlap.errors import InputError
from hotlap.measure.error import OutputKind
from hotlap.model.executorch import is_program
from hotlap.model.generate import ShapeRequest, generate_samples, parse_shapes
from hotlap.model.onnx_file import OnnxFile, read_onnx
from hotlap.model.pytorch import is_module
from hotlap.model.samples import Samples, has_batch_axis, read_samples
from hotlap.model.signature import Feed, Shapes, Signature, format_shape, quoted, shapes_of
from hotlap.plans.model import Model
from hotlap.plans.plan import Plan, is_plan, read_plan
from hotlap.sources.staged import Handle
from hotlap.system.settings import StrPath

Opener = Callable[[], Handle]
"""Loads the model. It is pickled to a worker, unless the model is `in_process`."""


@dataclass(frozen=True)
class Inputs:
    """Where the calls come from."""

    samples: Any = None
    shapes: ShapeRequest | None = None
    batch: int | None = None
    integer_range: tuple[int, int] | None = None
    to_inputs: Callable[[Any], Any] | None = None
    count: int = 8
    """Of generated calls."""
    table_sizes: dict[str, int] = field(default_factory=dict)
    whole: bool = False
    """No sample may be left out."""


class Source:
    """A model that the user named, read but not loaded. A new kind is a subclass, and a line in `name_model`."""

    name: str
    kind: str
    in_process = False
    signature: Signature | None = None
    source: OnnxFile | None = None
    plan: Plan | None = None

    def opener(self, request: DeviceRequest, feeds: list[Feed], *, as_reference: bool = False) -> Opener:
        raise NotImplementedError

    def build_for(self, feeds: list[Feed], facts: dict[str, Any]) -> hosted.Build:
        """The graph that ran the first feed, and how. `facts` are the loaded model's."""
        feed, shapes = feeds[0], shapes_of(feeds[0])
        route, path = next(
            (pair for pair in facts["routes"] if pair[0].takes(shapes) and not pair[0].out_of_bounds(feed)),
            facts["routes"][-1],
        )
        if route.recipe.backend == "pytorch" or not path.is_file():
            raise InputError(f"{self.name} runs '{route.recipe.name}', which has no ONNX graph to look into.")
        return hosted.Build(path, route.recipe)

    @property
    def input_names(self) -> list[str]:
        assert self.signature
        return self.signature.input_names

    @property
    def table_sizes(self) -> dict[str, int]:
        return self.source.facts.table_sizes if self.source else {}

    def output_kinds(self, names: list[str]) -> dict[str, OutputKind]:
        if self.source is None:
            return dict.fromkeys(names, "derived")
        kinds: dict[str, OutputKind] = dict.fromkeys(self.source.facts.from_floats, "derived")
        return kinds | dict.fromkeys(self.source.facts.random, "unverifiable")

    def read_calls(self, inputs: Inputs) -> Samples:
        signature = self.signature
        assert signature
        shapes = parse_shapes(inputs.shapes, signature)
        if inputs.samples is not None:
            calls = read_samples(inputs.samples, signature, batch=inputs.batch, to_inputs=inputs.to_inputs)
            for name, shape in shapes.items():
                if all(getattr(feed.get(name), "shape", None) != shape for feed in calls.feeds):
                    raise InputError(f"No sample has the shape {format_shape(shape)} given for '{name}'. Leave it out.")
            return calls
        _check_range(signature, inputs.integer_range)
        shapes = shapes or self._usual_shapes()
        batched = [spec.name for spec in signature.inputs if spec.name in shapes and has_batch_axis(spec)]
        shapes |= {name: (inputs.batch, *shapes[name][1:]) for name in batched if inputs.batch}
        tables = self.table_sizes | inputs.table_sizes
        return generate_samples(
            signature, tables, shapes=shapes, batch=inputs.batch, count=inputs.count, integer_range=inputs.integer_range
        )

    def adopt_calls(self, calls: Samples) -> Samples:
        """Another model's calls as this one's: by name, or by position where the names have nothing in common."""
        signature, names, given = self.signature, self.input_names, list(calls.feeds[0])
        assert signature
        if set(names) & set(given):
            known = {spec.name for spec in signature.inputs + signature.defaults}
            feeds = [{name: value for name, value in feed.items() if name in known} for feed in calls.feeds]
        elif len(names) == len(given):
            feeds = [dict(zip(names, feed.values(), strict=False)) for feed in calls.feeds]
        else:
            raise InputError(f"Its inputs are {quoted(names)}, not {quoted(given)}.")
        return replace(calls, feeds=[signature.coerce(feed) for feed in feeds])

    def _usual_shapes(self) -> Shapes:
        """Those that a plan was tuned for."""
        buckets = self.plan.routes[0].buckets if self.plan else []
        return {name: tuple(shape) for name, shape in buckets[0].items() if shape and all(shape)} if buckets else {}


class _OnnxFile(Source):
    kind = "onnx"
    source: OnnxFile

    def __init__(self, model: StrPath) -> None:
        self.source = read_onnx(model)
        self.name, self.signature, self._path = os.fspath(model), self.source.signature, self.source.path

    def opener(self, request: DeviceRequest, feeds: list[Feed], *, as_reference: bool = False) -> Opener:
        if as_reference and request.choice.is_plain_cpu:
            return partial(hosted.open_reference, self._path, self.source.signature)
        return partial(hosted.open_path, self._path, feeds[:1] or None, request)


class _PlanFolder(Source):
    kind = "plan"

    def __init__(self, name: str, plan: Plan) -> None:
        self.name, self.plan, self.signature = name, plan, plan.signature
        files = [plan.routes[-1].model, *(file for file in plan.files if file.startswith("source/"))]
        graph = files[0] if plan.kind == "onnx" else next((file for file in files if file.endswith(".onnx")), None)
        self.source = read_onnx(plan.checked_path(graph)) if graph else None

    def opener(self, request: DeviceRequest, feeds: list[Feed], *, as_reference: bool = False) -> Opener:
        assert self.plan
        return partial(hosted.open_path, self.plan.folder, None, request)


class _Loaded(_PlanFolder):
    """What `tune` or `load` returned. It is run as it is, where it is."""

    kind = "loaded"
    in_process = True

    def __init__(self, model: Model) -> None:
        super().__init__(model.report.get("model", "model"), model._router.plan)
        self._model = model

    def opener(self, request: DeviceRequest, feeds: list[Feed], *, as_reference: bool = False) -> Opener:
        device = self._model.report["device"]
        if not (request.choice.is_auto or (request.choice.kind and device.startswith(str(request.choice)))):
            raise InputError(f"{self.name} is already loaded on {device}. Give its file to use {request.choice}.")
        return partial(hosted.handle_of, self._model)


def name_model(model: Any, weights: StrPath | None = None, allow_pickle: bool = False) -> Source:
    if isinstance(model, Model):
        return _Loaded(model)
    if is_program(model):
        from hotlap.sources.program import ProgramSource

        return ProgramSource(model)
    if is_module(model):
        from hotlap.errors import import_extra

        import_extra("torch", "torch")
        from hotlap.sources.module.source import ModuleSource

        return ModuleSource(model, weights, allow_pickle)
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"A model is an ONNX file, a plan or a PyTorch module, not a {type(model).__name__}.")
    path = Path(model).expanduser().absolute()
    return _PlanFolder(os.fspath(model), read_plan(path)) if is_plan(path) else _OnnxFile(model)


def name_models(models: list[Any], weights: StrPath | None = None, allow_pickle: bool = False) -> list[Source]:
    named = [name_model(model, weights, allow_pickle) for model in models]
    if weights is not None and all(model.kind != "module" for model in named):
        raise InputError("--weights is for a PyTorch module, and none was given.")
    return named


def calls_for(models: list[Source], inputs: Inputs, *, must_share: bool) -> list[Samples]:
    """The same calls for every model. Unless they `must_share`, one with other inputs gets calls of its own."""
    tables: dict[str, int] = {}
    for name, rows in (entry for model in models for entry in model.table_sizes.items()):
        tables[name] = min(rows, tables.get(name, rows))
    in_python = inputs.samples is not None and not isinstance(inputs.samples, str | os.PathLike)

    def claim(model: Source) -> tuple[bool, ...]:
        # Only a module knows its own nested arguments. Otherwise the model that says most about its inputs leads.
        if model.signature is None:
            return (in_python,)
        return False, not model.signature.is_dynamic, model.plan is not None

    leader = max(models, key=claim)
    shared = leader.read_calls(replace(inputs, table_sizes=tables))

    def calls_of(model: Source) -> Samples:
        alike = model.signature is None or set(model.input_names) == set(shared.feeds[0])
        try:
            if must_share or alike or inputs.samples is not None:
                return model.adopt_calls(shared)
        except InputError as error:
            if must_share or in_python:
                raise InputError(f"{model.name} does not take the inputs of {leader.name}. {error}") from error
        return model.read_calls(inputs)

    return [shared if model is leader else calls_of(model) for model in models]


def _check_range(signature: Signature, integer_range: tuple[int, int] | None) -> None:
    for spec in signature.inputs:
        if integer_range and spec.is_tensor and spec.dtype.kind in "iu":
            check_integers(spec.name, spec.dtype, integer_range)


def check_integers(name: str, dtype: np.dtype, integer_range: tuple[int, int]) -> None:
    limits, (lowest, highest) = np.iinfo(dtype), integer_range
    if lowest < limits.min or highest > limits.max:
        raise InputError(f"Input '{name}' is {dtype.name}, which cannot hold the values {lowest} to {highest}.")
