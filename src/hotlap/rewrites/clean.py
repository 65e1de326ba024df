"""Graph clean-up: constants folded, dead and repeated nodes removed, batch norms merged. Standard operators only."""

import contextlib
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from hotlap.rewrites import graphs
from hotlap.rewrites.job import Job, NotApplicable
from hotlap.system.inference import new_session
from hotlap.system.runtimes import import_runtime

_LEAST_OPSET = 13  # per-channel quantisation needs it
# These would hide the plain MatMul and Add that later rewrites look for.
_KEPT_APART = ["MatMulAddFusion", "GemmTransposeFusion", "GemmSumFusion"]


def apply(job: Job) -> None:
    ort = import_runtime("onnxruntime")
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC  # nothing specific to this CPU
    with tempfile.TemporaryDirectory(dir=job.folder) as scratch:
        options.optimized_model_filepath = str(Path(scratch) / "folded.onnx")
        for key, value in {
            "optimized_model_external_initializers_file_name": "folded.data",
            "optimized_model_external_initializers_min_size_in_bytes": str(graphs.SMALL_TENSOR),
            "disable_prepacking": "1",
        }.items():
            options.add_session_config_entry(f"session.{key}", value)
        prepared = _prepare(job.model, Path(scratch))
        new_session(str(prepared), options, ["CPUExecutionProvider"], disabled_optimizers=_KEPT_APART)
        model = graphs.load(Path(options.optimized_model_filepath))
        _unflatten_softmax(model, Path(options.optimized_model_filepath), job)
        graphs.passes.RemoveUnusedOpsetsPass()(model)
        graphs.passes.NameFixPass()(model)
        graphs.save(model, job.folder)
        del model  # it maps the scratch files


def _unflatten_softmax(model: ir.Model, path: Path, job: Job) -> None:
    """Raising the opset wraps a Softmax of unknown rank in Flatten and Reshape, which hides attention from runtimes."""
    wrapped = []
    for node in model.graph:
        flatten = graphs.writer(node.inputs[0], "Flatten") if node.op_type == "Softmax" else None
        reshape = flatten and graphs.only_reader(node.outputs[0])
        if flatten and reshape and reshape.op_type == "Reshape" and graphs.attribute(node, "axis") == -1:
            shape = graphs.writer(reshape.inputs[1], "Shape")
            if shape and not shape.attributes and (source := flatten.inputs[0]) and shape.inputs[0] is source:
                wrapped.append((source, graphs.attribute(flatten, "axis", 1), reshape.outputs[0]))
    if not wrapped or any(spec.shape is None for spec in job.signature.inputs):  # then ranks could change
        return
    shapes = graphs.shapes_seen(path, [source for source, _, _ in wrapped], job.feeds[0])
    editor = graphs.Editor(model, "clean")
    last_axis = [(source, result) for source, axis, result in wrapped if axis == len(shapes[source]) - 1]
    for old, new in [(result, editor.add("Softmax", source, axis=-1)) for source, result in last_axis]:
        editor.replace(old, new)


def _prepare(source: Path, folder: Path) -> Path:
    """Make every weight a dense constant, and raise an old opset."""
    proto = graphs.skeleton(source)
    proto.graph.initializer.extend(_dense(sparse, source.parent) for sparse in proto.graph.sparse_initializer)
    del proto.graph.sparse_initializer[:]
    model = graphs.from_proto(proto, source.parent)
    graphs.passes.RemoveInitializersFromInputsPass()(model)
    path = graphs.save(model, folder)
    if 7 <= model.graph.opset_imports.get("", _LEAST_OPSET) < _LEAST_OPSET and not model.functions:
        with contextlib.suppress(NotApplicable):  # recipes that need the newer opset then fail their own trials
            path.write_bytes(graphs.raise_opset(graphs.skeleton(path), _LEAST_OPSET).SerializeToString())
    return path


def _dense(sparse: onnx.SparseTensorProto, folder: Path) -> onnx.TensorProto:
    values, places = (onnx.numpy_helper.to_array(part, str(folder)) for part in (sparse.values, sparse.indices))
    dense = np.zeros(sparse.dims, values.dtype)
    dense[np.unravel_index(places, dense.shape) if places.ndim == 1 else tuple(places.T)] = values
    return onnx.numpy_helper.from_array(dense, sparse.values.name)
