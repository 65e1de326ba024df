"""Converting a module to ONNX, and keeping the result only if it gives eager mode's answers."""

import contextlib
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from hotlap.errors import CheckError, DeviceError, brief
from hotlap.model.pytorch import finishing
from hotlap.model.pytorch.axes import resized, varied
from hotlap.model.pytorch.eager import CPU
from hotlap.model.pytorch.exporters import (
    Exported,
    ValueCondition,
    capture_program,
    explain,
    with_dynamo,
    with_torchscript,
)
from hotlap.model.pytorch.interface import FlatModule, Tensors
from hotlap.model.pytorch.size_conditions import Edge, opaque_axes, size_edges
from hotlap.model.pytorch.study import Case, Study
from hotlap.model.pytorch.tensors import to_array
from hotlap.model.pytorch.trees import Mismatch
from hotlap.runtimes import import_runtime

DEFAULT_OPSET = 18
"""The one that the dynamo exporter writes natively, and that ONNX Runtime, OpenVINO and the vendors' providers take."""
MAX_CHECKS_PER_SHAPE = 4
MAX_EDGE_GROWTH = 64  # an edge is tried if it makes the input at most this many times larger, or keeps it small
SMALL_INPUT = 1 << 16

# The TorchScript exporter is several times quicker, so it goes first.
EXPORTERS: dict[str, Callable[[FlatModule, Tensors, int, Path], Exported]] = {
    "torchscript": with_torchscript,
    "dynamo": with_dynamo,
}


class Judge(Protocol):
    def __call__(
        self, study: Study, reference: list[list[np.ndarray]], outputs: list[list[np.ndarray]]
    ) -> tuple[float, str | None]:
        """The error over some calls, and why it is too large if it is."""


@dataclass(frozen=True)
class Conversion:
    study: Study  # its interface is what the file answers for
    exporter: str
    error: float
    checked_sizes: dict[str, list[int]]


@dataclass
class _Verdict:
    error: float = 0.0
    fault: str | None = None
    axes: set[str] = field(default_factory=set)  # those at fault
    bounds: list[Edge] = field(default_factory=list)  # sizes from which on the graph is wrong, or unchecked
    checked: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))


def convert(study: Study, path: Path, judge: Judge, opset: int = DEFAULT_OPSET, narrow: bool = False) -> Conversion:
    """Write the first export that passes to `path`, in a folder of the caller's own, or raise CheckError.

    With `narrow`, an axis that no exporter gets right is bounded or fixed instead, for a caller that can run the
    other sizes eagerly.
    """
    if study.obstacle:
        raise CheckError(f"The module cannot be exported: {study.obstacle}.")
    verdicts = {}
    for name, exporter in EXPORTERS.items():
        verdict = verdicts[name] = _attempt(study, exporter, path, judge, opset, narrow)
        if verdict.fault is None:
            checked = {axis: sorted(sizes) for axis, sizes in verdict.checked.items()}
            return Conversion(_bounded(study, verdict.bounds), name, verdict.error, checked)
    for leftover in (path, path.with_name(f"{path.name}.data")):
        leftover.unlink(missing_ok=True)
    if narrow and (blamed := [verdict for verdict in verdicts.values() if verdict.axes]):
        verdict = min(blamed, key=lambda each: len(each.axes))
        return convert(
            fixed(study, verdict.axes, f"no export is right at other sizes ({verdict.fault})"),
            path,
            judge,
            opset,
            narrow,
        )
    faults = {verdict.fault for verdict in verdicts.values()}
    if len(faults) == 1:
        raise CheckError(f"Neither of torch's exporters gives a correct model: {faults.pop()}.")
    reasons = " ".join(f"With {name}, {verdict.fault}." for name, verdict in verdicts.items())
    raise CheckError(f"Neither of torch's exporters gives a correct model. {reasons}")


def fixed(study: Study, axes: set[str], reason: str | None = None) -> Study:
    """The study with these axes fixed at their commonest size."""
    sizes = study.interface.sizes(study.samples[0].inputs)
    ports = tuple(
        replace(port, shape=tuple(sizes[str(size)] if size in axes else size for size in port.shape))
        for port in study.interface.inputs
    )
    listed = ", ".join(f"{axis} = {sizes[axis]}" for axis in sorted(axes))
    return study.narrowed(replace(study.interface, inputs=ports), reason and f"Only {listed} is covered: {reason}.")


def _bounded(study: Study, bounds: Sequence[Edge]) -> Study:
    sizes = study.interface.sizes(trace_example(study))
    for axis in sorted({edge.axis for edge in bounds}):
        edges = [edge.size for edge in bounds if edge.axis == axis]
        low = max((size + 1 for size in edges if size < sizes[axis]), default=1)
        high = min((size - 1 for size in edges if size > sizes[axis]), default=None)
        span = f"from {low} to {high}" if high else f"from {low} up"
        interface = replace(study.interface, limits={**study.interface.limits, axis: (low, high)})
        study = study.narrowed(
            interface, f"The export is checked for {axis} {span}: the module's code reads that size."
        )
    return study


def trace_example(study: Study) -> Tensors:
    """Inputs with no dynamic axis of size 1, which a trace would take for a constant."""
    cases = [case for case in (*study.samples, *study.probes) if study.interface.admits(case.inputs)]
    return min(cases, key=lambda case: list(study.interface.sizes(case.inputs).values()).count(1)).inputs


def _attempt(
    study: Study, exporter: Callable[..., Exported], path: Path, judge: Judge, opset: int, narrow: bool
) -> _Verdict:
    example = trace_example(study)
    placed = study.interface.place(example, study.portable.device)
    with tempfile.TemporaryDirectory(dir=path.parent, ignore_cleanup_errors=True) as scratch:
        try:
            exported = exporter(study.flat(), placed, opset, Path(scratch))
            if frozen := finishing.frozen_axes(exported.model, study.interface):
                return _Verdict(
                    fault=f"{_axis_label(study, frozen[0])} is frozen at the example's size", axes={*frozen}
                )
            finishing.write(exported.model, study, path)
            depends_on_sizes = exported.depends_on_sizes and study.interface.axes()
            del exported
            checker = _Checker(study, path, judge, example)
            verdict = checker.check_cases()
            if verdict.fault or not depends_on_sizes:
                return verdict
            edges, opaque = _size_conditions(study, example)
            checker.bound_by_checked_sizes(opaque)
            return checker.check_edges(edges, narrow)
        except ValueCondition as condition:
            return _Verdict(fault=str(condition))
        except (DeviceError, OSError):
            raise
        except Exception as error:
            return _Verdict(fault=explain(error))


def _size_conditions(study: Study, example: Tensors) -> tuple[list[Edge], set[str]]:
    """Where the module's code changes course with a size, and the axes for which torch.export cannot say."""
    interface = study.interface
    try:
        program = capture_program(study.flat(), interface.place(example, study.portable.device))
    except ValueCondition:
        raise
    except Exception:
        return [], set(interface.axes())
    return size_edges(program, interface, interface.sizes(example)), opaque_axes(program, interface)


def _axis_label(study: Study, name: str) -> str:
    index, axis = study.interface.axes()[name][0]
    return f"axis {axis} of '{study.interface.inputs[index].name}' ({name})"


class _Checker:
    """Runs a written graph on ONNX Runtime, unoptimised, against the study's cases."""

    def __init__(self, study: Study, path: Path, judge: Judge, example: Tensors) -> None:
        runtime = import_runtime("onnxruntime")
        options = runtime.SessionOptions()
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        try:
            self.session = runtime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
        except Exception as error:
            raise ValueError(f"ONNX Runtime cannot load the result to check it ({_runtime_says(error)})") from None
        self.study, self.judge, self.example = study, judge, example
        self.traced = study.interface.sizes(example)
        self.verdict = _Verdict()

    def fault_in(self, cases: Sequence[Case]) -> str | None:
        names = [port.name for port in self.study.interface.inputs]
        try:
            outputs = [self.session.run(None, dict(zip(names, map(to_array, c.inputs), strict=True))) for c in cases]
        except Exception as error:
            return f"the graph fails ({_runtime_says(error)})"
        measured, fault = self.judge(self.study, [[*map(to_array, case.outputs)] for case in cases], outputs)
        if fault is None:
            self.verdict.error = max(self.verdict.error, measured)
            for axis, size in self.study.interface.sizes(cases[0].inputs).items():
                self.verdict.checked[axis].add(size)
        return fault

    def fault_at(self, axis: str, size: int) -> str | None:
        """Raises LookupError if the module itself does not take that size."""
        inputs = resized(self.example, self.study.interface.axes()[axis], size)
        try:
            case = self.study.probe(varied(inputs, size)) or self.study.probe(inputs)
        except Mismatch as mismatch:
            return f"the module's {mismatch}"
        if case is None:
            raise LookupError
        return self.fault_in([case])

    def check_cases(self) -> _Verdict:
        def shapes(inputs: Tensors) -> Any:
            return tuple(tensor.shape for tensor in inputs)

        groups: dict[Any, list[Case]] = {shapes(self.example): []}
        for case in (*self.study.probes, *self.study.samples):
            if self.study.interface.admits(case.inputs):
                groups.setdefault(shapes(case.inputs), []).append(case)
        for cases in groups.values():
            if fault := self.fault_in(cases[:MAX_CHECKS_PER_SHAPE]):
                return self._blame(self.study.interface.sizes(cases[0].inputs), fault)
        return self.verdict

    def _blame(self, sizes: dict[str, int], fault: str) -> _Verdict:
        changed = [axis for axis, size in sizes.items() if size != self.traced[axis]]
        for axis in changed if len(changed) > 1 else ():
            with contextlib.suppress(LookupError):
                if alone := self.fault_at(axis, sizes[axis]):
                    changed, fault = [axis], alone
                    break
        where = " and ".join(f"{_axis_label(self.study, axis)} has size {sizes[axis]}" for axis in changed)
        return _Verdict(fault=f"when {where}, {fault}" if changed else fault, axes=set(changed))

    def check_edges(self, edges: Sequence[Edge], narrow: bool) -> _Verdict:
        """Try the sizes at which the traced code would have taken another branch."""
        interface, elements = self.study.interface, sum(tensor.numel() for tensor in self.example)
        sample_sizes = [interface.sizes(inputs) for inputs in self.study.inputs]
        for edge in edges:
            growth = edge.size / self.traced[edge.axis]
            if edge.size in self.verdict.checked[edge.axis]:
                continue
            try:
                # On a GPU, a size that the module refuses can end the process.
                if self.study.portable.device != CPU or (growth > MAX_EDGE_GROWTH and growth * elements > SMALL_INPUT):
                    raise LookupError
                fault = self.fault_at(edge.axis, edge.size)
            except LookupError:
                fault = None
            else:
                if fault is None:
                    continue
            beyond = any((each[edge.axis] - edge.size) * (growth - 1) >= 0 for each in sample_sizes)
            if fault and not (narrow and edge.alone and not beyond):
                return self._blame({**self.traced, edge.axis: edge.size}, fault)
            if not beyond:
                self.verdict.bounds.append(edge)
        return self.verdict

    def bound_by_checked_sizes(self, axes: set[str]) -> None:
        """With no account of an axis's conditions, nothing vouches for sizes beyond those that were checked."""
        for axis in axes:
            sizes = self.verdict.checked[axis]
            self.verdict.bounds += [Edge(axis, size, True) for size in (min(sizes) - 1, max(sizes) + 1) if size > 0]


def _runtime_says(error: Exception) -> str:
    if found := re.search(r"while running (\w+) node", str(error)):
        return f"at its {found[1]} operator"
    return brief(ValueError(re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error))), 200)
