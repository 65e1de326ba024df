"""Int8 weights for OpenVINO, with nothing calibrated. It quantises the activations beside them at run time, in groups.

Where a call has few rows, its time goes to reading the weights, so this wins even with no int8 dot product.
"""

import numpy as np

from hotlap.rewrites import graphs
from hotlap.rewrites.int8.emit import grouped
from hotlap.rewrites.int8.rounding import round_weights
from hotlap.rewrites.job import Job, NotApplicable
from hotlap.rewrites.layers import find_layers


def apply(job: Job) -> None:
    model = graphs.load(job.model)
    editor, replacements = graphs.Editor(model, "weights"), []
    for layer in find_layers(model, graphs.never_int8(job.model)):
        if layer.kind == "linear":
            codes, scale = round_weights(layer.weights, [], [], None)
            bias = np.zeros_like(scale) if layer.bias is None else layer.bias
            replacements.append((layer.result, grouped(editor, layer.source, codes, scale, bias)))
    if not replacements:
        raise NotApplicable("no layer can be quantised")
    for old, new in replacements:
        editor.replace(old, new)
    graphs.save(model, job.folder)
