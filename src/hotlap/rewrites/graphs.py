"""Loading, editing, saving and running graphs, for the rewrites."""

import copy
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from hotlap.hardware.cpu import physical_cores
from hotlap.model.dataflow import protected_values, values_without_data
from hotlap.rewrites.job import NotApplicable
from hotlap.system.inference import new_session
from hotlap.system.runtimes import import_runtime

MODEL_FILE = "model.onnx"
WEIGHTS_FILE = "model.data"
MICROSOFT = "com.microsoft"
_TYPE_MARK = "hotlap type "
SMALL_TENSOR = 1024
"""Tensors under this many bytes stay in the graph file, where shape inference can read them."""


def load(path: Path) -> ir.Model:
    """External weights are read only when something asks for their values."""
    return from_proto(skeleton(path), path.parent)


def with_types(path: Path) -> ir.Model:
    """The model with each value's type and shape, as far as inference finds them. Its weights are external."""
    return from_proto(onnx.shape_inference.infer_shapes(skeleton(path)), path.parent)


def from_proto(proto: onnx.ModelProto, folder: Path) -> ir.Model:
    """onnx_ir has no map type, which ZipMap returns, so such a type travels in the value's doc string."""
    for value in (*proto.graph.input, *proto.graph.output, *proto.graph.value_info):
        if "map_type" in str(value.type):
            value.doc_string = _TYPE_MARK + value.type.SerializeToString().hex()
            value.ClearField("type")
    model = ir.from_proto(proto)
    ir.external_data.set_base_dir(model.graph, folder)
    return model


def _with_maps(proto: onnx.ModelProto) -> onnx.ModelProto:
    for value in (*proto.graph.input, *proto.graph.output, *proto.graph.value_info):
        if value.doc_string.startswith(_TYPE_MARK):
            value.type.ParseFromString(bytes.fromhex(value.doc_string.removeprefix(_TYPE_MARK)))
            value.ClearField("doc_string")
    return proto


def save(model: ir.Model, folder: Path) -> Path:
    """Weights always go in a second file: nothing then depends on the 2 GB limit, and loading the graph is cheap."""
    passes.RemoveUnusedNodesPass()(model)
    model.graph.sort()
    model.ir_version = max(model.ir_version, 7)
    path = folder / MODEL_FILE
    ir.save(model, path, external_data=WEIGHTS_FILE, size_threshold_bytes=SMALL_TENSOR)
    if _TYPE_MARK.encode() in path.read_bytes():
        path.write_bytes(_with_maps(skeleton(path)).SerializeToString())
    return path


def skeleton(path: Path) -> onnx.ModelProto:
    return onnx.load(path, load_external_data=False)


def raise_opset(proto: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    try:
        raised = onnx.version_converter.convert_version(proto, opset)
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise NotApplicable(f"the graph cannot be raised to opset {opset}: {error}") from error
    del raised.graph.value_info[:]
    return raised


def protected(path: Path) -> set[str]:
    return protected_values(skeleton(path).graph)


def never_int8(path: Path) -> set[str]:
    """Protected values, and those that no data reaches: they fold away, and OpenVINO fails on them in int8."""
    graph = skeleton(path).graph
    # A model whose outputs are all random is tuned only if its noise can be scaled to 0, and is then checked in full.
    return protected_values(graph, is_silenced=True) | values_without_data(graph)


def protected_nodes(path: Path) -> list[str]:
    graph = skeleton(path).graph
    values = protected_values(graph)
    return [node.name for node in graph.node if values.intersection(node.output)]


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [each.as_graph() for each in node.attributes.values() if each.type == ir.AttributeType.GRAPH]


def with_branches(graph: ir.Graph) -> list[ir.Graph]:
    """The graph and the branches of its Ifs, at any depth. The bodies of loops are left out."""
    ifs = [node for node in graph if node.op_type == "If"]
    return [graph, *(inner for node in ifs for branch in subgraphs(node) for inner in with_branches(branch))]


def outside_loops(graph: ir.Graph) -> Iterator[ir.Node]:
    return itertools.chain.from_iterable(with_branches(graph))


def constant(value: ir.Value | None) -> np.ndarray | None:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def is_constant(value: ir.Value | None) -> bool:
    return value is not None and ir.convenience.get_const_tensor(value) is not None


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def writer(value: ir.Value | None, op: str) -> ir.Node | None:
    """The node that makes `value`, if it is this standard operator."""
    node = value.producer() if value else None
    return node if node and node.op_type == op and not node.domain else None


def only_reader(value: ir.Value) -> ir.Node | None:
    readers = value.consumers()
    return readers[0] if len(readers) == 1 and not value.is_graph_output() else None


class Editor:
    """Adds nodes and constants to a graph under fresh names. `save` puts the nodes in order."""

    def __init__(self, model: ir.Model, prefix: str) -> None:
        self.model, self.graph = model, model.graph
        self.opset = model.graph.opset_imports.get("", 0)
        taken = {value.name for node in self.graph.all_nodes() for value in node.outputs}
        taken.update(name for graph in model.graphs() for name in graph.initializers)
        self._names = (name for number in itertools.count() if (name := f"{prefix}_{number}") not in taken)

    def within(self, graph: ir.Graph) -> "Editor":
        """An editor for one of the model's subgraphs."""
        inner = copy.copy(self)
        inner.graph = graph
        return inner

    def subgraph(self, inputs: int) -> "Editor":
        values = [ir.Value(name=next(self._names)) for _ in range(inputs)]
        return self.within(ir.Graph(values, [], nodes=[], name=next(self._names)))

    def add_output(self, node: ir.Node) -> ir.Value:
        """One more output for a node, such as an If whose branches have each been given one."""
        node.resize_outputs(len(node.outputs) + 1)
        node.outputs[-1].name = next(self._names)
        return node.outputs[-1]

    def constant(self, array: Any, dtype: Any = None) -> ir.Value:
        tensor = ir.Tensor(np.asarray(array, dtype, order="C"), name=next(self._names))
        value = ir.Value(name=tensor.name, shape=tensor.shape, type=ir.TensorType(tensor.dtype), const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def node(self, op: str, inputs: Sequence[Any], domain: str = "", outputs: int = 1, **attributes: Any) -> ir.Node:
        values = [item if item is None or isinstance(item, ir.Value) else self.constant(item) for item in inputs]
        node = ir.node(op, values, attributes, domain=domain, num_outputs=outputs, name=next(self._names))
        for value in node.outputs:
            value.name = next(self._names)
        if domain:
            self.model.graph.opset_imports.setdefault(domain, 1)
        self.graph.append(node)
        return node

    def add(self, op: str, *inputs: Any, domain: str = "", **attributes: Any) -> ir.Value:
        return self.node(op, inputs, domain, **attributes).outputs[0]

    def with_axes(self, op: str, value: ir.Value, axes: list[int], **attributes: Any) -> ir.Value:
        """An operator whose axes moved from an attribute to an input in some opset."""
        if self.opset >= (13 if op in ("Squeeze", "Unsqueeze", "ReduceSum") else 18):
            return self.add(op, value, np.array(axes, np.int64), **attributes)
        return self.add(op, value, axes=axes, **attributes)

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Make everything that read `old` read `new`, which takes over its name."""
        old.name, new.name = new.name, old.name
        new.type, new.shape = old.type, old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)


def session(
    path: Path, extra_outputs: Iterable[str] = (), *, optimize: bool = True, edited: ir.Model | None = None
) -> Any:
    """An ONNX Runtime session that can also return the named inner values. `edited` was loaded from `path`."""
    ort = import_runtime("onnxruntime")
    proto = skeleton(path) if edited is None else _with_maps(ir.to_proto(edited))
    present = {value.name for value in proto.graph.output}
    proto.graph.output.extend(
        onnx.ValueInfoProto(name=name) for name in dict.fromkeys(extra_outputs) if name not in present
    )
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = physical_cores()
    options.enable_cpu_mem_arena = False
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # NumPy works between the calls
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(path.parent))
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return new_session(proto.SerializeToString(), options, ["CPUExecutionProvider"])


def shapes_seen(path: Path, values: Iterable[ir.Value], feed: dict[str, Any]) -> dict[ir.Value, tuple[int, ...]]:
    """The values' shapes in one real call: exporters leave too many unknown for inference to find them."""
    shapes, computed = {}, []
    for value in values:
        if (tensor := ir.convenience.get_const_tensor(value)) is not None:
            shapes[value] = tuple(tensor.shape.numpy())
        elif value.name in feed:
            shapes[value] = np.shape(feed[value.name])
        else:
            computed.append(value)
    names = list(dict.fromkeys(str(value.name) for value in computed))
    found = dict(zip(names, session(path, names).run(names, feed), strict=True)) if names else {}
    return {**shapes, **{value: np.shape(found[str(value.name)]) for value in computed}}
