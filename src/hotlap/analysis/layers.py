"""Finding the first node at which two graphs' answers part."""

import difflib
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from hotlap.analysis.process import CandidateProcess
from hotlap.backends.request import DeviceRequest
from hotlap.executors.opening import Build, open_build
from hotlap.measure.error import OutputError, measure_accuracy
from hotlap.model.dataflow import all_nodes
from hotlap.model.onnx_file import read_graph, read_onnx
from hotlap.model.signature import Feed, ValueSpec

_ROUNDING = 1e-5
"""More than a different order of float32 sums explains."""
_VALUES_AT_ONCE = 400
_READABLE = {"float", "double", "float16", "bool", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64))}


@dataclass(frozen=True)
class Side:
    name: str
    build: Build
    request: DeviceRequest
    feed: Feed


@dataclass(frozen=True)
class Divergence:
    node: str
    operator: str
    value: str
    error: float
    only_with_fusion: bool
    first_difference: str | None
    """An earlier node at which a difference within the tolerance, but beyond rounding, begins."""
    compared: int
    """How many of the reference's values had a counterpart."""
    total: int


class _Graph:
    """A copy of a side's model that can be run with any of its values as outputs."""

    def __init__(self, side: Side, folder: Path) -> None:
        source = read_onnx(side.build.path)
        self._side, self._path, self._signature = side, source.copy_to(folder), source.signature
        self._proto = read_graph(self._path)
        self.nodes, self.outputs = list(self._proto.graph.node), source.signature.output_names
        self._types = _element_types(self._proto) | {
            spec.name: spec.type.removeprefix("tensor(").removesuffix(")") for spec in source.signature.outputs
        }
        self.writers = {name: node for node in self.nodes for name in node.output if name}
        live = {*source.signature.input_names}
        for node in self.nodes:
            if live & _reads(node):
                live.update(node.output)
        self.values = [name for name in self.writers if name in live and self._types.get(name, "float") in _READABLE]
        """Those that depend on the inputs, in the order of their making."""

    @contextmanager
    def exposing(self, names: list[str], *, fused: bool) -> Iterator[Callable[[list[str]], list[Any]]]:
        """A value that is an output cannot be fused away, so exposing all of them turns fusion off on any runtime."""
        added = [name for name in names if name not in self.outputs]
        outputs = self._proto.graph.output
        del outputs[len(self.outputs) :]
        outputs.extend(onnx.ValueInfoProto(name=name) for name in added)
        self._path.write_bytes(self._proto.SerializeToString())
        specs = (ValueSpec(name, f"tensor({self._types.get(name, 'float')})", None) for name in added)
        signature = replace(self._signature, outputs=(*self._signature.outputs, *specs))
        recipe = self._side.build.recipe
        if not fused:  # ONNX Runtime's option, which the other backends ignore
            recipe = replace(recipe, options={**recipe.options, "optimize": False})
        feed = {name: value for name, value in self._side.feed.items() if name in signature.input_names}
        opener = partial(open_build, Build(self._path, recipe), signature, self._side.request, feed)
        with CandidateProcess(self._side.name, opener, in_process=False) as running:
            yield lambda wanted: running.call("values", wanted, feed)


def _element_types(proto: onnx.ModelProto) -> dict[str, str]:
    try:
        values = onnx.shape_inference.infer_shapes(proto).graph.value_info
    except onnx.shape_inference.InferenceError:
        values = proto.graph.value_info
    return {
        value.name: onnx.TensorProto.DataType.Name(value.type.tensor_type.elem_type).lower()
        for value in values
        if value.type.tensor_type.elem_type or value.type.WhichOneof("value") not in (None, "tensor_type")
    }


def _reads(node: onnx.NodeProto) -> set[str]:
    return {name for inner in all_nodes([node]) for name in inner.input if name}


def _counterparts(ours: _Graph, theirs: _Graph, outputs: dict[str, str]) -> dict[str, str]:
    """Values match by name or, where a tool renamed them all, by their places in like runs of operators."""
    known = set(theirs.values)
    pairs = {name: name for name in ours.values if name in known and name not in ours.outputs}
    if not pairs:
        our_operators, their_operators = (
            [graph.writers[name].op_type for name in graph.values] for graph in (ours, theirs)
        )
        matcher = difflib.SequenceMatcher(None, our_operators, their_operators, autojunk=False)
        for one, other, size in matcher.get_matching_blocks():
            pairs.update(zip(ours.values[one : one + size], theirs.values[other : other + size], strict=True))
    pairs |= outputs
    return {name: pairs[name] for name in ours.writers if name in pairs}


def _difference(name: str, expected: Any, actual: Any) -> OutputError | None:
    if isinstance(expected, np.ndarray) and isinstance(actual, np.ndarray) and expected.dtype != actual.dtype:
        if (expected.dtype.kind == "f") != (actual.dtype.kind == "f") and 1 in (expected.itemsize, actual.itemsize):
            return None  # quantised, so on another scale
        actual = actual.astype(expected.dtype) if "O" not in expected.dtype.kind + actual.dtype.kind else actual
    errors = measure_accuracy([name], [[expected]], [[actual]], {name: "derived"}).outputs
    return errors[0] if errors else None


def find_divergence(
    reference: Side, other: Side, outputs: dict[str, str], failing: list[str], tolerance: float
) -> Divergence | None:
    """`outputs` maps the reference's to the other's. None if the graphs agree on this input, fused or not."""
    with (
        tempfile.TemporaryDirectory(prefix="hotlap-layers-", ignore_cleanup_errors=True) as scratch,
        ExitStack() as stack,
    ):
        ours, theirs = _Graph(reference, Path(scratch, "reference")), _Graph(other, Path(scratch, "other"))
        pairs = _counterparts(ours, theirs, outputs)
        expected = stack.enter_context(ours.exposing(list(pairs), fused=False))

        def differences(names: list[str], *, fused: bool) -> dict[str, OutputError]:
            found: dict[str, OutputError] = {}
            with theirs.exposing([pairs[name] for name in names], fused=fused) as actual:
                for start in range(0, len(names), _VALUES_AT_ONCE):
                    some = names[start : start + _VALUES_AT_ONCE]
                    values = zip(some, expected(some), actual([pairs[name] for name in some]), strict=True)
                    found |= {name: error for name, *both in values if (error := _difference(name, *both))}
            return found

        errors = differences(list(pairs), fused=False)
        onset = _upstream(ours, failing, errors, lambda error: error.error > min(_ROUNDING, tolerance))
        beyond = _upstream(ours, failing, errors, lambda error: error.error > tolerance) or _upstream(
            ours, failing, errors, lambda error: error.least_tolerance > tolerance
        )
        if not beyond:
            errors = _first_with_fusion(ours, pairs, failing, partial(differences, fused=True), tolerance)
    if not errors:
        return None
    value = (beyond or list(errors))[0]
    earlier = _label(ours.writers[onset[0]]) if beyond and onset and onset[0] != value else None
    node = ours.writers[value]
    total = len({*ours.values, *pairs})
    return Divergence(_label(node), node.op_type, value, errors[value].error, not beyond, earlier, len(pairs), total)


def _label(node: onnx.NodeProto) -> str:
    return node.name or next(filter(None, node.output))


def _upstream(
    graph: _Graph, failing: list[str], errors: dict[str, OutputError], differs: Callable[[OutputError], bool]
) -> list[str]:
    """The values, in order, whose difference lasts all the way to a failing output. One that dies out is no cause."""
    wanted, found = set(failing), []
    for node in reversed(graph.nodes):
        for name in node.output:
            if name in wanted and (name not in errors or differs(errors[name])):
                found += [name] * (name in errors)
                wanted |= _reads(node)
    return found[::-1]


def _first_with_fusion(
    graph: _Graph,
    pairs: dict[str, str],
    failing: list[str],
    differences: Callable[[list[str]], dict[str, OutputError]],
    tolerance: float,
) -> dict[str, OutputError]:
    """Bisect for the shortest start of the graph that goes wrong with only its last values exposed."""
    position = {name: index for index, node in enumerate(graph.nodes) for name in node.output}
    needed_until = dict.fromkeys(failing, len(graph.nodes))
    for index, node in reversed(list(enumerate(graph.nodes))):
        if any(name in needed_until for name in node.output):
            needed_until = dict.fromkeys(_reads(node), index) | needed_until
    ends = sorted({position[name] for name in pairs if name in needed_until})

    def wrong_at(end: int) -> dict[str, OutputError]:
        crossing = [name for name in pairs if position[name] <= end < needed_until.get(name, -1)]
        return {name: error for name, error in differences(crossing).items() if error.least_tolerance > tolerance}

    low, high = 0, len(ends) - 1
    found = wrong_at(ends[high]) if ends else {}
    while found and low < high:
        middle = (low + high) // 2
        if wrong := wrong_at(ends[middle]):
            high, found = middle, wrong
        else:
            low = middle + 1
    return found
