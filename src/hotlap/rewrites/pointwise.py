"""Linear layers as 1×1 convolutions, for which OpenVINO has better AVX2 kernels.

In int8 they are twice as fast, where its MatMul is slower than in fp32. The transposes around them cost nothing,
since those kernels keep channels last.
"""

import numpy as np
import onnx_ir as ir

from hotlap.rewrites import graphs
from hotlap.rewrites.job import Job
from hotlap.rewrites.layers import Unit, find_layers, units_of


def apply(job: Job) -> None:
    model = graphs.load(job.model)
    to_convolutions(model, units_of(find_layers(model, set())))
    graphs.save(model, job.folder)


def to_convolutions(model: ir.Model, units: list[Unit]) -> None:
    editor, replacements = graphs.Editor(model, "pointwise"), []
    for unit in units:
        if unit.kind == "linear":
            source = unit.layers[0].source
            image = as_image(editor, source, len(unit.layers[0].weights))
            for layer in unit.layers:
                convolved = editor.add("Conv", image, layer.weights.T[:, :, None, None], layer.bias)
                replacements.append((layer.result, as_rows(editor, convolved, source, layer.weights.shape[1])))
    for old, new in replacements:
        editor.replace(old, new)


def as_image(editor: graphs.Editor, rows: ir.Value, channels: int) -> ir.Value:
    return editor.add("Transpose", editor.add("Reshape", rows, np.array([1, 1, -1, channels])), perm=[0, 3, 1, 2])


def as_rows(editor: graphs.Editor, image: ir.Value, like: ir.Value, channels: int) -> ir.Value:
    """With the leading axes of `like`."""
    leading = editor.add("Slice", editor.add("Shape", like), np.array([0]), np.array([-1]))
    shape = editor.add("Concat", leading, np.array([channels]), axis=0)
    return editor.add("Reshape", editor.add("Transpose", image, perm=[0, 2, 3, 1]), shape)
