"""ONNX Runtime's transformer fusions: attention, layer norm with its residual, and GELU with its bias."""

import onnx

from hotlap.rewrites import graphs
from hotlap.rewrites.job import Job
from hotlap.system.runtimes import import_runtime


def apply(job: Job) -> None:
    optimizer = import_runtime("onnxruntime.transformers.optimizer")
    options = import_runtime("onnxruntime.transformers.fusion_options").FusionOptions("bert")
    # This one rebuilds position ids and masks by its own rules, which hold for BERT's usual inputs only.
    options.enable_embed_layer_norm = False
    options.use_raw_attention_mask(True)  # the default keeps only the mask's sum, which is wrong for left padding
    fused = optimizer.optimize_by_fusion(onnx.load(job.model), "bert", 0, 0, options)
    kept = {value.name for value in fused.model.graph.input}  # it drops unused ones, which callers still give
    fused.model.graph.input.extend(value for value in graphs.skeleton(job.model).graph.input if value.name not in kept)
    fused.topological_sort()
    model = graphs.from_proto(fused.model, job.model.parent)
    model.graph.opset_imports.setdefault(graphs.MICROSOFT, 1)
    graphs.save(model, job.folder)
