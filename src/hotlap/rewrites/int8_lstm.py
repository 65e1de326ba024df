"""LSTMs with int8 weights for ONNX Runtime, rounded as `int8` rounds them. Its kernel scales the activations itself."""

import numpy as np
import onnx_ir as ir

from hotlap.rewrites import graphs
from hotlap.rewrites.int8.rounding import neighbours, round_weights
from hotlap.rewrites.int8.statistics import Moments
from hotlap.rewrites.job import Job, NotApplicable
from hotlap.rewrites.layers import find_layers

_MOST_SAMPLES = 128
_LSTM_INPUTS = 8


def apply(job: Job, narrow: bool, calibrate: bool) -> None:
    model = graphs.load(job.model)
    nodes = [layer.node for layer in find_layers(model, graphs.never_int8(job.model)) if layer.kind == "lstm"]
    if not nodes:
        raise NotApplicable("no LSTM can be quantised")
    moments = _gather(job, nodes) if calibrate else {}
    editor = graphs.Editor(model, "lstm")
    for node in nodes:
        weights, scales = [], []
        for position in (1, 2):  # the input's weights, then the state's
            stored = graphs.constant(node.inputs[position])
            assert stored is not None
            rounded = [
                _round(matrix.T, moments.get((node, position, way)), narrow) for way, matrix in enumerate(stored)
            ]
            codes, scale = (np.stack(parts) for parts in zip(*rounded, strict=True))
            weights.append(codes)
            scales += [scale, np.zeros(scale.shape, np.int8)]
        rest = [*node.inputs, *[None] * _LSTM_INPUTS][3:_LSTM_INPUTS]
        settings = {name: attribute.value for name, attribute in node.attributes.items() if name != "layout"}
        inputs = [node.inputs[0], *weights, *rest, *scales]
        twin = editor.node("DynamicQuantizeLSTM", inputs, graphs.MICROSOFT, len(node.outputs), **settings)
        for old, new in zip(node.outputs, twin.outputs, strict=True):
            if old.name:
                editor.replace(old, new)
    graphs.save(model, job.folder)


def _gather(job: Job, nodes: list[ir.Node]) -> dict[tuple[ir.Node, int, int], Moments]:
    """By node, weight input and direction. A state's values are seen only where the graph asks for them."""
    names = list(
        {str(value.name) for node in nodes for value in (node.inputs[0], node.outputs[0]) if value and value.name}
    )
    session = graphs.session(job.model, names)
    moments: dict[tuple[ir.Node, int, int], Moments] = {}
    for feed in job.calibration(_MOST_SAMPLES):
        seen = dict(zip(names, session.run(names, feed), strict=True))
        for node in nodes:
            assert node.inputs[0]
            inputs, states = seen[str(node.inputs[0].name)], seen.get(str(node.outputs[0].name))
            for way in range(2 if graphs.attribute(node, "direction") == "bidirectional" else 1):
                for position, values in ((1, inputs), (2, None if states is None else states[:, way])):
                    if values is not None and values.size and np.isfinite(values).all():
                        width = values.shape[-1]
                        if (node, position, way) not in moments:
                            moments[node, position, way] = Moments(width)
                        moments[node, position, way].add(values.reshape(-1, width))
    return moments


def _round(weights: np.ndarray, moments: Moments | None, narrow: bool) -> tuple[np.ndarray, np.ndarray]:
    partners = neighbours(len(weights))
    blocks, products = [], []
    if moments:
        blocks, (mean, covariances) = moments.blocks, moments.finish()
        # The mean stays in, since no bias is corrected here.
        products = [block + np.outer(mean[part], mean[part]) for part, block in zip(blocks, covariances, strict=True)]
    return round_weights(weights, blocks, products, partners if narrow else None)
