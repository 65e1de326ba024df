"""Attention in the plain form that runtimes fuse, with one scale, constant reshapes and no pass to look for NaN."""

import numpy as np
import onnx_ir as ir

from hotlap.rewrites import graphs
from hotlap.rewrites.agreement import same_answers
from hotlap.rewrites.attention_blocks import HEADS_FIRST, HEADS_FIRST_TRANSPOSED, Block, find_blocks
from hotlap.rewrites.job import Job, NotApplicable
from hotlap.rewrites.layers import find_layers

Shapes = dict[ir.Value, tuple[int, ...]]


def apply(job: Job) -> None:
    model = graphs.load(job.model)
    blocks = find_blocks(model)
    if not blocks or model.graph.opset_imports[""] < 13 or not find_layers(model, set()):  # the last: not float32
        raise NotApplicable
    shapes = graphs.shapes_seen(job.model, (value for block in blocks for value in _ends(block)), job.feeds[0])
    blocks = [block for block in blocks if all(len(shapes[v]) == 4 for v in (block.query, block.key, block.value))]
    before = _products(model)
    rebuilder = _Rebuilder(graphs.Editor(model, "attention"), shapes)
    for old, new in [rebuilder.rebuild(block) for block in blocks]:
        rebuilder.editor.replace(old, new)
    graphs.passes.RemoveUnusedNodesPass()(model)
    if not blocks or _products(model) > before:  # something else reads the old scores, which would now be made twice
        raise NotApplicable
    if not same_answers(job.model, graphs.save(model, job.folder), job.feeds[:1]):
        raise NotApplicable


def _ends(block: Block) -> list[ir.Value]:
    nodes = (block.split_heads() or []) + (block.joined_heads() or [])
    values = [block.query, block.key, block.value, block.mask, block.result]
    return [value for value in (*values, *(v for node in nodes for v in (node.inputs[0], node.outputs[0]))) if value]


def _products(model: ir.Model) -> int:
    return sum(node.op_type == "MatMul" for node in model.graph)


class _Rebuilder:
    def __init__(self, editor: graphs.Editor, shapes: Shapes) -> None:
        self.editor, self._shapes = editor, shapes
        self._opened: dict[ir.Value, tuple[ir.Value, ir.Value]] = {}

    def rebuild(self, block: Block) -> tuple[ir.Value, ir.Value]:
        """The value to replace, and its replacement."""
        add, mask, visible = self.editor.add, block.mask, None
        if mask and block.zeroes_nan:
            mask, visible = self._open_hidden_rows(mask)
        query, key, value = self._operands(block)
        scores = add("MatMul", query, key)
        if block.scale != 1:
            scores = add("Mul", scores, np.float32(block.scale))
        result = add("MatMul", add("Softmax", add("Add", scores, mask) if mask else scores, axis=-1), value)
        joined = self._joined(block)
        # After the join, the multiplication leaves the runtimes' pattern whole.
        if visible and block.mask and not (joined and self._is_shared_by_heads(block.mask)):
            result, visible = add("Mul", result, visible), None
        if not joined:
            return block.result, result
        result = add("Reshape", add("Transpose", result, perm=HEADS_FIRST), np.array([0, 0, self._shapes[joined][2]]))
        return joined, add("Mul", result, self.editor.with_axes("Squeeze", visible, [1])) if visible else result

    def _is_shared_by_heads(self, mask: ir.Value) -> bool:
        return len(self._shapes[mask]) == 4 and self._shapes[mask][1] == 1

    def _open_hidden_rows(self, mask: ir.Value) -> tuple[ir.Value, ir.Value]:
        """The mask with no row wholly hidden, so that none becomes NaN; and 0 for each row that was, else 1."""
        if mask not in self._opened:
            editor = self.editor
            # Compared first, because OpenVINO's ReduceMax never gives less than the lowest finite float.
            shown = editor.add("Cast", editor.add("Greater", mask, np.float32(-np.inf)), to=ir.DataType.FLOAT)
            visible = editor.with_axes("ReduceMax", shown, [-1])
            opened = editor.add("Where", editor.add("Greater", visible, np.float32(0)), mask, np.float32(0))
            self._opened[mask] = opened, visible
        return self._opened[mask]

    def _operands(self, block: Block) -> list[ir.Value]:
        operands = []
        orders = (HEADS_FIRST, HEADS_FIRST_TRANSPOSED, HEADS_FIRST)
        for reshape, order in zip(block.split_heads() or (), orders, strict=False):
            rows = reshape.inputs[0]
            assert rows
            before, after = self._shapes[rows], self._shapes[reshape.outputs[0]]
            if len(before) == 3 and before[:2] == after[:2]:
                split = self.editor.add("Reshape", rows, np.array([0, 0, *after[2:]]))
                operands.append(self.editor.add("Transpose", split, perm=order))
        return operands if len(operands) == 3 else [block.query, block.key, block.value]

    def _joined(self, block: Block) -> ir.Value | None:
        """The result as [batch, rows, features], if the graph goes on to make that."""
        nodes = block.joined_heads()
        if not nodes:
            return None
        batch, heads, rows, width = shape = self._shapes[block.result]
        transposed, joined = nodes[-2].inputs[0], nodes[-1].outputs[0]
        assert transposed
        return (
            joined
            if (self._shapes[transposed], self._shapes[joined]) == (shape, (batch, rows, heads * width))
            else None
        )
