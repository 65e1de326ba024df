"""Attention in the plain form that runtimes fuse, with one scale, constant reshapes and no pass to look for NaN.

The source's own reshapes stay, beside constant ones that only name the heads. One sample cannot show what they do at
other sizes: attention in windows looks like any other on a text that fits one window.
"""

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
    values = [block.query, block.key, block.value, block.mask, block.result]
    return [value for value in (*values, *(node.outputs[0] for node in block.split_heads() or ())) if value]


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
        joined = block.joined_heads()
        # After the join, the multiplication leaves the runtimes' pattern whole.
        if visible and block.mask and not (joined and self._is_shared_by_heads(block.mask)):
            result, visible = add("Mul", result, visible), None
        if not joined:
            return block.result, result
        _, heads, _, width = self._shapes[block.result]
        result = add("Reshape", add("Transpose", result, perm=HEADS_FIRST), np.array([0, 0, heads * width]))
        if visible:
            result = add("Mul", result, self.editor.with_axes("Squeeze", visible, [1]))
        return joined[0].outputs[0], add("Reshape", result, np.array([0, 0, heads, width]))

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
            split = self.editor.add(
                "Reshape", reshape.outputs[0], np.array([0, 0, *self._shapes[reshape.outputs[0]][2:]])
            )
            operands.append(self.editor.add("Transpose", split, perm=order))
        return operands or [block.query, block.key, block.value]
