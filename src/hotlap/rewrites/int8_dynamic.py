"""Int8 for ONNX Runtime with nothing calibrated: each row is scaled by itself at run time, so none can spoil another.

It needs no sight of a layer's inputs, so it also reaches those inside an If, and a GRU's steps.
"""

from functools import partial

import numpy as np
import onnx_ir as ir

from hotlap.rewrites import graphs
from hotlap.rewrites.gru import as_scan
from hotlap.rewrites.int8.emit import emit_linear
from hotlap.rewrites.int8.fitting import Fit
from hotlap.rewrites.int8.rounding import neighbours, round_weights
from hotlap.rewrites.int8.scales import CENTRED
from hotlap.rewrites.job import Job, NotApplicable
from hotlap.rewrites.layers import Unit, find_layers, units_of

_BLOCKS = (256, 128, 64, 32)
_LEAST_SCALE = 1e-30


def apply(job: Job, narrow: bool, blocks: bool, whole: bool = False) -> None:
    """`blocks` scales blocks of each row, in one operator that is faster for a few rows and slower for many.

    `whole` gives a layer's whole input one scale, in one operator. It is for a model whose batch is always one row.
    """
    model = graphs.load(job.model)
    editor, protected = graphs.Editor(model, "dynamic"), graphs.never_int8(job.model)
    replacements: list[tuple[ir.Value, ir.Value]] = []
    for graph in graphs.with_branches(model.graph):
        here, layers = editor.within(graph), find_layers(model, protected, graph)
        for unit in units_of(layers):
            if unit.kind == "linear":
                results = _in_blocks(here, unit) if blocks else _by_row_or_whole(here, unit, narrow, whole)
                replacements += zip((layer.result for layer in unit.layers), results, strict=True)
        for layer in layers:
            if layer.kind == "gru":
                replacements += as_scan(here, layer.node, partial(_blocked_product, home=editor))
    if not replacements:
        raise NotApplicable("no layer can be quantised")
    for old, new in replacements:
        editor.replace(old, new)
    graphs.save(model, job.folder)


def _by_row_or_whole(editor: graphs.Editor, unit: Unit, narrow: bool, whole: bool) -> list[ir.Value]:
    width = len(unit.layers[0].weights)
    rounded = [round_weights(layer.weights, [], [], neighbours(width) if narrow else None) for layer in unit.layers]
    codes, scales = (list(column) for column in zip(*rounded, strict=True))
    if whole:
        return [
            editor.add("DynamicQuantizeMatMul", layer.source, *weights, None, layer.bias, domain=graphs.MICROSOFT)
            for layer, weights in zip(unit.layers, rounded, strict=True)
        ]
    biases = [np.zeros_like(scale) if x.bias is None else x.bias for x, scale in zip(unit.layers, scales, strict=True)]
    zero_point = 0 if graphs.writer(unit.layers[0].source, "Relu") else CENTRED
    fit = Fit(np.ones(width, np.float32), np.zeros(width, np.float32), zero_point, _LEAST_SCALE, codes, scales, biases)
    return emit_linear(editor, unit, fit, "rows", "onnxruntime")


def _in_blocks(editor: graphs.Editor, unit: Unit) -> list[ir.Value]:
    return [_blocked_product(editor, layer.source, layer.weights, layer.bias) for layer in unit.layers]


def _blocked_product(
    editor: graphs.Editor,
    rows: ir.Value,
    weights: np.ndarray,
    bias: np.ndarray | None,
    home: graphs.Editor | None = None,
) -> ir.Value:
    """`home` is where the weights are kept, if not beside the product."""
    width, outputs = weights.shape
    block = next((size for size in _BLOCKS if width % size == 0), _BLOCKS[-1])
    blocked = np.pad(weights.T, [(0, 0), (0, -width % block)]).reshape(outputs, -1, block)
    scales = np.abs(blocked).max(2) / np.float32(127)
    codes = (np.rint(blocked / np.where(scales > 0, scales, 1)[..., None]) + 128).astype(np.uint8)
    stored = [
        None if array is None else (home or editor).constant(array) for array in (codes, scales, None, None, bias)
    ]
    settings = {"K": width, "N": outputs, "bits": 8, "block_size": block, "accuracy_level": 4}  # 4: int8 products
    return editor.add("MatMulNBits", rows, *stored, domain=graphs.MICROSOFT, **settings)
