"""An ONNX graph as parts. A node that no importer takes is left to ONNX Runtime."""

from collections.abc import Iterator

import onnx_ir as ir

from hotlap.native.frontend import cached, tabular
from hotlap.native.frontend.graph import FOREIGN, Graph, Part
from hotlap.native.frontend.importer import Importer
from hotlap.native.frontend.operators import GeneralImporter
from hotlap.native.frontend.pictures import PictureImporter
from hotlap.native.kernels.elementwise import IN_REGISTERS
from hotlap.native.views import Unsupported
from hotlap.rewrites import graphs


def import_graph(model: ir.Model, varying: set[str], exact: set[str]) -> Graph:
    """`varying` names the random values, and `exact` those that trees depend on."""
    graph = Graph([str(value.name) for value in model.graph.outputs])
    for value in (*model.graph.inputs, *model.graph.initializers.values(), *_results(model.graph)):
        name = str(value.name)
        is_tensor = isinstance(value.type, ir.TensorType) and value.dtype != ir.DataType.STRING
        graph.dtypes[name] = value.dtype.numpy().name if is_tensor and value.dtype else "other"
        if (tensor := ir.convenience.get_const_tensor(value)) is not None and graph.dtypes[name] in IN_REGISTERS:
            graph.constants[name] = tensor
        if value.shape is not None:
            graph.shapes[name] = tuple(size if isinstance(size, int) else None for size in value.shape)
    known = set(model.graph.initializers)
    for place, node in enumerate(model.graph):
        inputs, outputs = inputs_of(node), [value.name or "" for value in node.outputs]
        is_known = known.issuperset(inputs) and varying.isdisjoint(outputs)
        is_known |= node.op_type in ("Shape", "Size") and not node.domain
        if outputs[0] not in graph.constants:
            try:
                parts = _importer_for(node)(graph, node, place, is_known, known).parts()
                if exact.intersection(outputs) and tabular.rounds_otherwise(node, parts):
                    raise Unsupported("a tree reads its result, which might be rounded otherwise")
                graph.parts += parts
            except Unsupported as reason:
                stored = [name for name in inputs if name not in model.graph.initializers]
                graph.parts.append(Part(FOREIGN, stored, outputs, {}, [place], is_known))
                graph.reasons[place] = str(reason)
        known.update(outputs if is_known else ())
    tabular.set_labelling_aside(graph)
    return graph


def _importer_for(node: ir.Node) -> type[Importer]:
    if node.domain == cached.DOMAIN:
        return cached.DecoderImporter
    if node.domain == tabular.DOMAIN:
        return tabular.TabularImporter
    return PictureImporter if PictureImporter.takes(node.op_type) else GeneralImporter


def _results(graph: ir.Graph) -> Iterator[ir.Value]:
    return (value for node in graph for value in node.outputs if value.name)


def inputs_of(node: ir.Node) -> list[str]:
    """With those that its subgraphs read from outside."""
    inner = [each for graph in graphs.subgraphs(node) for each in graph.all_nodes()]
    values = [*node.inputs, *(value for each in inner for value in each.inputs)]
    return list(
        dict.fromkeys(str(value.name) for value in values if value and value.name and value.graph is node.graph)
    )
