"""For an untuned model on a device: the graph's checks, run on the CPU before a call, so that the device gets the file
as it is. They cover what lies ahead of the model's layers, which is where ids and positions are computed.
"""

from collections.abc import Callable, Collection

import onnx_ir as ir

from hotlap.model.dataflow import LAYERS
from hotlap.model.signature import Feed
from hotlap.model.source import OnnxSource
from hotlap.rewrites import graphs
from hotlap.rewrites.checks import CHECKS
from hotlap.rewrites.hazards import Hazards, Kind

Precheck = Callable[[Feed], bool]
_LEAST_OPSET = 10  # for the checks' own operators


def precheck_for(source: OnnxSource, kinds: Collection[Kind]) -> Precheck | None:
    """Whether a call stays clear of the hazards of these kinds. None if the graph has none to look at."""
    model = graphs.load(source.path)
    graphs.passes.InlinePass()(model)
    graphs.passes.ShapeInferencePass(check_type=False, strict_mode=False)(model)
    if model.graph.opset_imports.get("", 0) < _LEAST_OPSET:
        return None
    graph, costly = model.graph, set[ir.Value | None]()
    for node in graph:
        if node.op_type in LAYERS or node.domain or graphs.subgraphs(node) or costly.intersection(node.inputs):
            costly.update(node.outputs)
    hazards = [
        hazard
        for hazard in Hazards(model, source.facts.whole_table_sizes, set()).found
        if hazard.kind in kinds and hazard.node.graph is graph and not costly & {hazard.value, *hazard.node.inputs}
    ]
    editor = graphs.Editor(model, "precheck")
    flags = [flag for hazard in hazards for flag in CHECKS[hazard.kind](editor, hazard)]
    if not flags:
        return None
    parts = [editor.add("ReduceMin", editor.add("Cast", flag, to=ir.DataType.FLOAT), keepdims=0) for flag in flags]
    graph.outputs.clear()
    graph.outputs.append(editor.add("Min", *parts))
    graph.sort()
    graphs.passes.RemoveUnusedNodesPass()(model)
    session = graphs.session(source.path, edited=model)

    def passes(feed: Feed) -> bool:
        try:
            return bool(session.run(None, feed)[0])
        except Exception:  # as the source will, in its own words
            return False

    return passes
