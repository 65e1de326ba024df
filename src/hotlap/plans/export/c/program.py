"""A plan's native route, traced for the library's CPU and run on this one."""

import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from hotlap.backends import native
from hotlap.backends.onnxruntime import UNOPTIMIZED
from hotlap.errors import InputError
from hotlap.model.generate import generate_samples
from hotlap.model.onnx_file import read_onnx
from hotlap.model.signature import CHECKS_OUTPUT, Feed, Shapes
from hotlap.native.codegen.targets import InstructionSet, available
from hotlap.native.frontend.coverage import coverage
from hotlap.native.lowering import Loader
from hotlap.native.program import StoredProgram
from hotlap.native.runner import NOT_FOR_THESE_SHAPES, NativeModel, NativeSegment
from hotlap.native.trace import Trace
from hotlap.native.views import View
from hotlap.native.weights import Arena
from hotlap.plans import probes
from hotlap.plans.plan import Plan
from hotlap.plans.route import Route

_IN_FLOATS, _IN_CODES = 1e-4, 1e-3


def source_route(plan: Plan) -> Route | None:
    """A module's last route is eager mode, for which its ONNX export stands in."""
    files = [plan.routes[-1].model] if plan.kind == "onnx" else plan.extra.get("stand_ins", ())
    return next((Route(UNOPTIMIZED, file) for file in files if file.endswith(".onnx")), None)


def whole_route(plan: Plan) -> Route:
    """The winner, if native runs all of it."""
    route, left = plan.routes[0], plan.report.get("left_to_onnxruntime")
    is_native = route.recipe.backend == native.NAME
    if is_native and not any(segment.model for segment in plan.use(route.model, StoredProgram).segments):
        return route
    if not (is_native and left) and (source := source_route(plan)):
        path = plan.checked_path(source.model)
        # The plan is refused in any case, and this only says more of why.
        with suppress(Exception), tempfile.TemporaryDirectory(prefix="hotlap-") as scratch:
            left = coverage(path, read_onnx(path).signature, _feeds(plan, None)[0], Path(scratch))["leaves"]
    if left or is_native:
        listed = "".join(f"\n  {each['operator']} ({each['count']}): {each['reason']}" for each in left or ())
        raise InputError(f"A C library needs a plan that native runs whole, and it leaves to ONNX Runtime:{listed}")
    raise InputError(
        f"A C library needs a plan that native won, and this one's winner is '{route.recipe.name}'. To leave out what "
        "may beat it, tune with --device cpu --without onnxruntime --without openvino --without pytorch."
    )


def _feeds(plan: Plan, shapes: Shapes | None) -> list[Feed]:
    """Generated calls, at the samples' commonest shapes."""
    if probes.FILE in plan.files:
        return probes.read_probes(plan)
    return generate_samples(plan.signature, shapes=shapes, count=3).feeds


class Program:
    def __init__(self, plan: Plan, route: Route, target: InstructionSet) -> None:
        self.signature, self.target, self.runs_here = plan.signature, target, target in available()
        self.probe_error: float | None = next(iter(plan.probes.get("errors", ())), None)
        self._noise = max(_IN_CODES if route.recipe.lossy else _IN_FLOATS, 2 * (self.probe_error or 0))
        self.refusal = ""
        """Why it last could not be traced."""
        plan.use(route.model, self._load)
        example = {name: tuple(shape) for name, (_, shape) in self._example.items() if shape}
        self.feeds = _feeds(plan, example)

    def _load(self, path: Path) -> None:
        stored = StoredProgram(path)
        segment, *labelling = stored.segments
        made = {node.outputs[0]: node for each in labelling for node in each.nodes}
        self.labels: dict[str, list[Any]] = {name: node.settings["labels"] for name, node in made.items()}
        """For each output that Python makes objects of. The library gives the array that they are made from."""
        self._arrays = [made[name].inputs[0] if name in made else name for name in self.signature.output_names]
        self._example = dict(zip(segment.inputs, segment.example, strict=True))
        self.outputs = [*self._arrays, *[CHECKS_OUTPUT] * (CHECKS_OUTPUT in segment.outputs)]
        # With the signature's inputs and outputs, in their order, and no example to compile for.
        segment = replace(segment, inputs=self.signature.input_names, outputs=self.outputs, example=[])
        self._segment = NativeSegment(segment, stored, Loader(stored.tensor, self.target, Arena()), 1, [])
        self._model = NativeModel(path, self.target if self.runs_here else available()[0], 1)

    def traced(self, shapes: Shapes) -> tuple[Trace, list[View], list[View]] | None:
        """The trace, and its inputs and results. Those that depend on shapes alone are copied like any other."""
        arrays = [np.broadcast_to(np.ones((), spec.dtype), shapes[spec.name]) for spec in self.signature.inputs]
        try:
            trace, inputs, results = self._segment.traced(arrays)
            return trace, inputs, [*map(trace.view, results)]
        except NOT_FOR_THESE_SHAPES as error:
            self.refusal = str(error)
            return None

    def answers(self, feed: Feed, names: list[str] | None = None) -> list[Any] | None:
        """Python's, or None where it would hand the call on. They are the library's arrays unless they are named."""
        values = self._model.run(feed)
        passed = values is not None and values.get(CHECKS_OUTPUT, True)
        return [values[name] for name in names or self._arrays] if values and passed else None

    def feed(self, shapes: Shapes) -> Feed:
        """The generated calls' values, repeated or cut to these shapes."""
        return {name: np.resize([feed[name] for feed in self.feeds], shape) for name, shape in shapes.items()}

    def differ(self, expected: list[np.ndarray], actual: list[np.ndarray]) -> bool:
        """By more than sums in another order do. Those can round to other codes, and so vary as much as the error."""
        for wanted, given in zip(expected, actual, strict=True):
            if (wanted.shape, wanted.dtype) != (given.shape, given.dtype):
                return True
            finite = np.isfinite(wanted) & (wanted.dtype.kind == "f")
            close = wanted[finite].astype(np.float64)
            is_close = np.linalg.norm(given[finite] - close) <= self._noise * np.linalg.norm(close)
            if not (is_close and np.array_equal(wanted[~finite], given[~finite], equal_nan=True)):
                return True
        return False
