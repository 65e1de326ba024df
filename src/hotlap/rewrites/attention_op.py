"""Attention as ONNX's one operator, which ONNX Runtime runs head by head with no transposes.

It takes the form that the `attention` rewrite leaves. In int8 the two gain 5 to 17% on small encoders.
"""

import numpy as np
import onnx
import onnx_ir as ir

from hotlap.rewrites import graphs
from hotlap.rewrites.attention_blocks import Block, find_blocks
from hotlap.rewrites.job import Job, NotApplicable

_OPSET = 23
_PENDING = "hotlap.pending"
"""The operator's domain until the rest of the graph has been raised to its opset."""
_LOWEST = np.finfo(np.float32).min


def apply(job: Job) -> None:
    model = graphs.load(job.model)
    editor = graphs.Editor(model, "attention_op")
    masks: dict[ir.Value, ir.Value] = {}
    replacements = [pair for block in find_blocks(model) if (pair := _as_operator(editor, block, masks))]
    if not replacements or model.functions:
        raise NotApplicable
    for old, new in replacements:
        editor.replace(old, new)
    path = graphs.save(model, job.folder)
    proto = graphs.skeleton(path)
    if editor.opset < _OPSET:
        proto = graphs.raise_opset(proto, _OPSET)
    for node in proto.graph.node:
        if node.domain == _PENDING:
            node.domain = ""
    proto.opset_import.remove(next(entry for entry in proto.opset_import if entry.domain == _PENDING))
    proto.ir_version = max(
        proto.ir_version, onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", _OPSET)])
    )
    path.write_bytes(proto.SerializeToString())


def _as_operator(
    editor: graphs.Editor, block: Block, masks: dict[ir.Value, ir.Value]
) -> tuple[ir.Value, ir.Value] | None:
    splits, joins = block.split_heads(), block.joined_heads()
    if not splits or not joins or block.zeroes_nan or block.scale < 0:
        return None
    shapes = [graphs.constant(node.inputs[1]) for node in (*splits, joins[-1])]
    sizes = [shape.tolist() for shape in shapes if shape is not None and shape[:2].tolist() == [0, 0]]
    if (
        [len(size) for size in sizes] != [4, 4, 4, 3]
        or len({size[2] for size in sizes[:3]}) > 1
        or min(min(size[2:]) for size in sizes) < 1
    ):
        return None
    inputs = [
        editor.add("Reshape", node.inputs[0], np.array([0, 0, size[2] * size[3]]))
        for node, size in zip(splits, sizes, strict=False)
    ]
    if block.mask:
        if block.mask not in masks:
            # ONNX Runtime zeroes a row that holds only the lowest float, where Softmax spreads it evenly.
            lowest = editor.add("Equal", block.mask, _LOWEST)
            masks[block.mask] = editor.add("Where", lowest, _LOWEST / np.float32(2), block.mask)
        # It also broadcasts a mask over batch and heads only.
        lengths = [editor.add("Gather", editor.add("Shape", rows), np.array([1])) for rows in inputs[:2]]
        inputs.append(editor.add("Expand", masks[block.mask], editor.add("Concat", np.array([1, 1]), *lengths, axis=0)))
    settings = {"q_num_heads": sizes[0][2], "kv_num_heads": sizes[0][2], "scale": block.scale}
    return joins[-1].outputs[0], editor.add("Attention", *inputs, domain=_PENDING, **settings)
