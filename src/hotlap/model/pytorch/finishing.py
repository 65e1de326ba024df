"""Giving an exporter's graph the declared interface, and writing it."""

import re
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from hotlap.model.pytorch.interface import Interface
from hotlap.model.pytorch.profile import ModuleProfile

INLINE_WEIGHTS_LIMIT = 1900 << 20  # a protobuf holds 2 GiB, the graph included
_ELEMENT_NAMES = {"float32": "FLOAT", "float64": "DOUBLE"}


def frozen_axes(model: ir.Model, interface: Interface) -> list[str]:
    """The dynamic axes to which the exporter gave a fixed size."""
    shapes = {value.name: value.shape for value in model.graph.inputs}
    return [
        name
        for name, places in interface.axes().items()
        if any(
            (shape := shapes.get(interface.inputs[index].name)) is not None and isinstance(shape[axis], int)
            for index, axis in places
        )
    ]


def write(model: ir.Model, profile: ModuleProfile, path: Path) -> None:
    _declare_inputs(model.graph, profile.interface)
    _declare_outputs(model.graph, profile)
    _drop_wrapper_names(model.graph)
    ClearMetadataAndDocStringPass()(model)  # the stack traces in them hold the user's paths and source lines
    save(model, path)


def save(model: ir.Model, path: Path) -> None:
    """With the weights in `<name>.data` beside it if they are too large for one file."""
    weights = [value.const_value for value in model.graph.initializers.values() if value.const_value is not None]
    large = sum(tensor.nbytes for tensor in weights) > INLINE_WEIGHTS_LIMIT
    if not large:
        ir.external_data.load_to_model(model)
    ir.save(model, path, format="protobuf", external_data=f"{path.name}.data" if large else None)


def _drop_wrapper_names(graph: ir.Graph) -> None:
    """Nodes and weights are named by their path in the user's module, without the wrappers that were traced."""
    for node in graph.all_nodes():
        node.name = node.name and re.sub(r"^/flat/module(?=/)", "", node.name)
    taken = {value.name for value in (*graph.inputs, *graph.outputs)} | set(graph.initializers)
    taken |= {value.name for node in graph.all_nodes() for value in node.outputs}
    for name in list(graph.initializers):
        if (short := re.sub(r"^(flat\.)?module\.", "", name)) not in taken:
            weight = graph.initializers.pop(name)
            weight.name = short
            graph.initializers[short] = weight
            taken.add(short)


def _declare_inputs(graph: ir.Graph, interface: Interface) -> None:
    """Every input in order, also one that the trace never read, with the interface's names for its axes."""
    present = {value.name: value for value in graph.inputs}
    renames, inputs = {}, []
    for port in interface.inputs:
        element = ir.DataType[_ELEMENT_NAMES.get(port.dtype, port.dtype.upper())]
        value = present.get(port.name) or ir.Value(name=port.name, type=ir.TensorType(element))
        for old, new in zip(value.shape or (), port.shape, strict=False):
            if isinstance(new, str) and re.fullmatch(r"s\d+", str(old)):
                renames[str(old)] = new
        value.shape = ir.Shape(port.shape)
        inputs.append(value)
    graph.inputs.clear()
    graph.inputs.extend(inputs)

    def renamed(size: int | ir.SymbolicDim) -> int | str | None:
        if isinstance(size, int):
            return size
        return size.value and re.sub(r"\bs\d+\b", lambda found: renames.get(found[0], found[0]), size.value)

    for node in graph.all_nodes() if renames else ():
        for value in node.outputs:
            if value.shape is not None:
                value.shape = ir.Shape([renamed(size) for size in value.shape])


def _declare_outputs(graph: ir.Graph, profile: ModuleProfile) -> None:
    """The TorchScript exporter leaves made-up names on output axes, and at times a fixed size on one that varies."""
    interface, cases = profile.interface, (*profile.samples, *profile.probes)
    sizes = [interface.sizes(case.inputs) for case in cases if interface.admits(case.inputs)]
    cases = tuple(case for case in cases if interface.admits(case.inputs))
    histories = {tuple(each[axis] for each in sizes): axis for axis in reversed(interface.axes())}
    for index, (value, name) in enumerate(zip(graph.outputs, interface.output_names, strict=True)):
        value.name = name
        seen = [case.outputs[index].shape for case in cases]
        if value.shape is None or any(len(shape) != len(value.shape) for shape in seen):
            value.shape = None
            continue
        shape: list[int | str] = []
        for axis, declared in enumerate(value.shape):
            history = tuple(each[axis] for each in seen)
            if isinstance(declared, int) and set(history) == {declared}:
                shape.append(declared)
            else:
                shape.append(histories.get(history, f"{name}_axis{axis}"))
        value.shape = ir.Shape(shape)
