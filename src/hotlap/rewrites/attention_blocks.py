"""Finding softmax(scale · Q Kᵀ + mask) V in a graph, in the forms that exporters write."""

from dataclasses import dataclass

import onnx_ir as ir

from hotlap.rewrites import graphs
from hotlap.rewrites.graphs import writer

HEADS_FIRST, HEADS_FIRST_TRANSPOSED = (0, 2, 1, 3), (0, 2, 3, 1)


@dataclass(frozen=True)
class Block:
    query: ir.Value
    key: ir.Value
    """Transposed, as the product takes it."""
    value: ir.Value
    scale: float
    mask: ir.Value | None
    """Added to the scores."""
    zeroes_nan: bool
    """PyTorch's export turns NaN weights into 0, for rows that the mask hides wholly."""
    result: ir.Value

    def split_heads(self) -> list[ir.Node] | None:
        """The Reshapes that cut query, key and value into heads, if all three are made that way."""
        layouts = ((self.query, HEADS_FIRST), (self.key, HEADS_FIRST_TRANSPOSED), (self.value, HEADS_FIRST))
        reshapes = [writer(_before_transposes(operand, order), "Reshape") for operand, order in layouts]
        return [node for node in reshapes if node] if all(reshapes) else None

    def joined_heads(self) -> list[ir.Node] | None:
        """The nodes that join the result's heads again: perhaps a Reshape, then a Transpose and a Reshape."""
        nodes, value = [], self.result
        for op, needed in (("Reshape", False), ("Transpose", True), ("Reshape", True)):
            readers = [node for node in value.consumers() if node.op_type != "Shape"]
            if len(readers) == 1 and readers[0].op_type == op and readers[0].inputs[0] is value:
                nodes.append(readers[0])
                value = readers[0].outputs[0]
            elif needed:
                return None
        return nodes if tuple(graphs.attribute(nodes[-2], "perm", ())) == HEADS_FIRST else None


def find_blocks(model: ir.Model) -> list[Block]:
    """Softmax is taken to be over the last of four axes: the caller checks the rank."""
    return [block for node in model.graph if node.op_type == "MatMul" and (block := _block(node))]


def _block(product: ir.Node) -> Block | None:
    weights, value = product.inputs
    guard = writer(weights, "Where")
    if guard:
        test, weights = writer(guard.inputs[0], "IsNaN"), guard.inputs[2]
        if not test or test.inputs[0] is not weights or _scalar(guard.inputs[1]) != 0:
            return None
    softmax = writer(weights, "Softmax")
    if not softmax or not value or graphs.attribute(softmax, "axis", -1) not in (-1, 3):
        return None
    add = writer(softmax.inputs[0], "Add")
    for scores, mask in (add.inputs, add.inputs[::-1]) if add else ((softmax.inputs[0], None),):
        scores, scale = _unscaled(scores)
        if first := writer(scores, "MatMul"):
            (query, query_scale), (key, key_scale) = map(_unscaled, first.inputs)
            assert query and key
            return Block(query, key, value, scale * query_scale * key_scale, mask, bool(guard), product.outputs[0])
    return None


def _scalar(value: ir.Value | None) -> float | None:
    array = graphs.constant(value)
    return float(array.item()) if array is not None and array.size == 1 and array.ndim <= 1 else None


def _unscaled(value: ir.Value | None) -> tuple[ir.Value | None, float]:
    """What `value` is a constant multiple of, and that constant."""
    if (node := writer(value, "Div")) and (divisor := _scalar(node.inputs[1])):
        return node.inputs[0], 1 / divisor
    if node := writer(value, "Mul"):
        for source, other in (node.inputs, node.inputs[::-1]):
            if factor := _scalar(other):
                return source, factor
    return value, 1.0


def _before_transposes(value: ir.Value | None, wanted: tuple[int, ...]) -> ir.Value | None:
    """The value that a run of Transposes, together equal to `wanted`, starts from."""
    order = tuple(range(len(wanted)))
    while (node := writer(value, "Transpose")) and len(step := graphs.attribute(node, "perm", ())) == len(wanted):
        value, order = node.inputs[0], tuple(step[axis] for axis in order)
    return value if order == wanted else None
