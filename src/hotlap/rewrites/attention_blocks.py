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

    def joined_heads(self) -> tuple[ir.Node, ir.Node] | None:
        """The Transpose and the Reshape that join the result's heads again."""
        transpose = _next(self.result)
        if transpose and transpose.op_type == "Reshape" and self._keeps_the_shape(transpose.inputs[1]):
            transpose = _next(transpose.outputs[0])
        if not transpose or tuple(graphs.attribute(transpose, "perm", ())) != HEADS_FIRST:
            return None
        reshape = _next(transpose.outputs[0])
        return (transpose, reshape) if reshape and reshape.op_type == "Reshape" else None

    def _keeps_the_shape(self, target: ir.Value | None) -> bool:
        """Whether a Reshape of the result changes nothing, at any size. Transformers writes one for grouped heads."""
        own = [(self.result, 0), (self.result, 1), _origin(self.query, 2), _origin(self.value, 3)]
        fixed = list(self.result.shape or ())
        sizes = _entries(target)
        return len(sizes) == 4 and all(
            size in (0, -1, own[axis], *fixed[axis : axis + 1]) and size is not None for axis, size in enumerate(sizes)
        )


def _next(value: ir.Value) -> ir.Node | None:
    readers = [node for node in value.consumers() if node.op_type != "Shape"]
    return readers[0] if len(readers) == 1 and readers[0].inputs[0] is value else None


def _entries(sizes: ir.Value | None) -> list[int | tuple[ir.Value, int] | None]:
    """Each entry of a shape: a constant, the tensor and axis whose size it is, or None. Tensors have four axes here."""
    if (array := graphs.constant(sizes)) is not None:
        return array.ravel().tolist()
    if node := writer(sizes, "Concat") or writer(sizes, "Unsqueeze"):
        return [entry for part in node.inputs[: None if node.op_type == "Concat" else 1] for entry in _entries(part)]
    if (node := writer(sizes, "Shape")) and node.inputs[0]:
        axes = range(4)[graphs.attribute(node, "start", 0) : graphs.attribute(node, "end")]
        return [_origin(node.inputs[0], axis) for axis in axes]
    if (node := writer(sizes, "Gather")) and (picks := graphs.constant(node.inputs[1])) is not None:
        whole = _entries(node.inputs[0])
        return [whole[at] if -len(whole) <= at < len(whole) else None for at in picks.ravel().tolist()]
    return [None]


def _origin(value: ir.Value, axis: int) -> tuple[ir.Value, int]:
    """The same axis before any transposes."""
    while (node := writer(value, "Transpose")) and node.inputs[0] and len(graphs.attribute(node, "perm", ())) == 4:
        value, axis = node.inputs[0], graphs.attribute(node, "perm")[axis]
    return value, axis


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
