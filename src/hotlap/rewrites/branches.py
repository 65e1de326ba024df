"""The parts of a graph that no sample reaches."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from hotlap.model.dataflow import LAYERS
from hotlap.model.signature import Feed
from hotlap.rewrites import graphs

_MOST_SAMPLES = 256


@dataclass(frozen=True)
class Unreached:
    branches: dict[ir.Graph, str]
    """Branches that no sample took, at any depth, each with its If's name."""
    choices: dict[ir.Value, bool]
    """Conditions of a Where that were always this, while the other side is the work of some layer."""

    def __bool__(self) -> bool:
        return bool(self.branches or self.choices)


def find_unreached(path: Path, model: ir.Model, data: set[ir.Value], feeds: list[Feed]) -> Unreached:
    """`data` holds the values that depend on the inputs' own. Sizes that decide a branch are checked apart."""
    ifs = [
        node
        for node in graphs.outside_loops(model.graph)
        if node.op_type == "If"
        and (node.inputs[0] in data or any(n.op_type in LAYERS for g in graphs.subgraphs(node) for n in g.all_nodes()))
    ]
    computed: set[ir.Value] = set()
    for node in model.graph:
        if node.op_type in LAYERS or (node.op_type != "Shape" and computed & set(node.inputs)):
            computed.update(node.outputs)
    wheres = [
        node
        for node in model.graph
        if node.op_type == "Where" and node.inputs[0] in data and computed.intersection(node.inputs[1:])
    ]
    if not ifs and not wheres:
        return Unreached({}, {})
    taken, ways = _observe(path, {str(node.name) for node in ifs}, [str(n.inputs[0].name) for n in wheres], feeds)  # type: ignore[union-attr]
    branches = {
        attribute.as_graph(): str(node.name)
        for node in ifs
        for side, attribute in node.attributes.items()
        if (node.name, side) not in taken
    }
    choices = {}
    for node in wheres:
        if (condition := node.inputs[0]) and len(ways[condition.name]) == 1:
            always = any(ways[condition.name])
            if node.inputs[2 if always else 1] in computed:
                choices[condition] = always
    return Unreached(branches, choices)


def _observe(
    path: Path, ifs: set[str], conditions: list[str], feeds: list[Feed]
) -> tuple[set[tuple[str | None, str]], dict[str | None, set[bool]]]:
    """The branches that the feeds take, by If and side, and the values that each condition has."""
    model = graphs.load(path)
    editor = graphs.Editor(model, "taken")
    sides = [(name, side) for name in sorted(ifs) for side in ("then_branch", "else_branch")]

    def marks(graph: ir.Graph, own: tuple[str | None, str] | None) -> ir.Value:
        """1 for this branch and for each that it takes."""
        here = editor.within(graph)
        parts = [here.constant([each == own for each in sides], np.float32)]
        for node in [node for node in graph if node.op_type == "If"]:
            for side, attribute in node.attributes.items():
                attribute.as_graph().outputs.append(marks(attribute.as_graph(), (node.name, side)))
            parts.append(here.add_output(node))
        total = here.add("Sum", *parts)
        total.type = ir.TensorType(ir.DataType.FLOAT)
        return total

    marked = str(marks(model.graph, None).name)
    session = graphs.session(path, [marked, *conditions], edited=model)
    seen, ways = np.zeros(len(sides)), {name: set[bool]() for name in conditions}
    for feed in feeds[:_MOST_SAMPLES]:
        found, *values = session.run([marked, *ways], feed)
        seen += found
        for name, value in zip(ways, values, strict=True):
            ways[name].update(np.unique(value).tolist())
        if seen.all() and all(len(each) == 2 for each in ways.values()):
            break
    return {side for side, count in zip(sides, seen, strict=True) if count}, dict(ways.items())
