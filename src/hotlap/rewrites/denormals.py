"""Zero the weights too small to be normal floats: x86 takes many times longer over each.

The alternative, the CPU's flush-to-zero mode, would change the caller's own arithmetic.
"""

import numpy as np
import onnx_ir as ir

from hotlap.rewrites import graphs
from hotlap.rewrites.job import Job, NotApplicable


def apply(job: Job) -> None:
    model, zeroed = graphs.load(job.model), 0
    for value in model.graph.initializers.values():
        tensor = value.const_value
        # A lone tiny constant is an epsilon or a threshold, and means what it says.
        if tensor is None or tensor.dtype != ir.DataType.FLOAT or tensor.size < 16:
            continue
        weights = tensor.numpy()
        denormal = (np.abs(weights) < np.finfo(np.float32).tiny) & (weights != 0)
        if denormal.any():
            zeroed += int(denormal.sum())
            value.const_value = ir.Tensor(np.where(denormal, np.float32(0), weights), name=value.name)
    if not zeroed:
        raise NotApplicable
    job.remarks["denormals_zeroed"] = zeroed
    graphs.save(model, job.folder)
