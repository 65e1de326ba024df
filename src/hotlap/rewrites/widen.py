"""A float16 model in float32, between casts at its inputs and outputs.

A CPU with no float16 arithmetic converts the weights again at every call, and no other rewrite takes them as they are.
"""

import numpy as np
import onnx_ir as ir

from hotlap.rewrites import graphs
from hotlap.rewrites.job import Job, NotApplicable

_HALF, _SINGLE = ir.DataType.FLOAT16, ir.DataType.FLOAT


def apply(job: Job) -> None:
    model = graphs.load(job.model)
    graphs.passes.InlinePass()(model)
    graphs.passes.RemoveInitializersFromInputsPass()(model)
    graphs.passes.LiftConstantsToInitializersPass(lift_all_constants=False, size_limit=0)(model)
    weights = [value for graph in model.graphs() for value in graph.initializers.values()]
    halves = [value for value in weights if value.const_value is not None and value.const_value.dtype == _HALF]
    ends = [value for value in (*model.graph.inputs, *model.graph.outputs) if value.dtype == _HALF]
    if not halves or not all(isinstance(value.type, ir.TensorType) for value in ends) or len(set(ends)) < len(ends):
        raise NotApplicable
    editor, nodes = graphs.Editor(model, "widen"), list(model.graph.all_nodes())
    for value in halves:
        value.const_value, value.dtype = _single(value.const_value), _SINGLE
    inner_inputs = [value for graph in model.graph.subgraphs() for value in graph.inputs]
    for value in (*inner_inputs, *(value for node in nodes for value in node.outputs)):
        if value.dtype == _HALF:
            value.dtype = _SINGLE
    for node in nodes:
        _widen_attributes(editor, node)
    for value in ends:
        if value.is_graph_input():
            uses = list(value.uses())
            wide = editor.add("Cast", value, to=_SINGLE)
            for node, position in uses:
                node.replace_input_with(position, wide)
        else:
            narrow = editor.add("Cast", value, to=_HALF)
            value.name, narrow.name = narrow.name, value.name
            narrow.type, narrow.shape = ir.TensorType(_HALF), value.shape
            model.graph.outputs[model.graph.outputs.index(value)] = narrow
    graphs.save(model, job.folder)


def _single(tensor: ir.TensorProtocol | None) -> ir.TensorProtocol:
    """Converted as it is written, so that only one is in memory at a time."""
    assert tensor is not None
    return ir.LazyTensor(lambda: ir.Tensor(tensor.numpy().astype(np.float32)), _SINGLE, tensor.shape, name=tensor.name)  # type: ignore[arg-type]


def _widen_attributes(editor: graphs.Editor, node: ir.Node) -> None:
    for name, attribute in list(node.attributes.items()):
        if attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype == _HALF:
            node.attributes[name] = ir.AttrTensor(name, ir.Tensor(attribute.value.numpy().astype(np.float32)))
        elif name in ("to", "dtype", "output_dtype") and attribute.value == _HALF:
            node.attributes[name] = ir.AttrInt64(name, _SINGLE)
            if node.op_type == "Cast" and node.graph is not None:  # a mask that overflows here must still do so
                node.replace_input_with(0, editor.within(node.graph).add("Cast", node.inputs[0], to=_HALF))
