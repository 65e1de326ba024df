"""Graph clean-up: constants folded, dead and repeated nodes removed, batch norms merged. Standard operators only."""

import tempfile
from pathlib import Path

import onnx

from hotlap.rewrites import graphs
from hotlap.rewrites.job import Job
from hotlap.runtimes import import_runtime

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
        ort.InferenceSession(str(prepared), options, ["CPUExecutionProvider"], disabled_optimizers=_KEPT_APART)
        model = graphs.load(Path(options.optimized_model_filepath))
        graphs.passes.RemoveUnusedOpsetsPass()(model)
        graphs.passes.NameFixPass()(model)
        graphs.save(model, job.folder)
        del model  # it maps the scratch files


def _prepare(source: Path, folder: Path) -> Path:
    """Make every weight a constant, and raise an old opset."""
    model = graphs.load(source)
    graphs.passes.RemoveInitializersFromInputsPass()(model)
    path = graphs.save(model, folder)
    if 7 <= model.graph.opset_imports.get("", _LEAST_OPSET) < _LEAST_OPSET and not model.functions:
        try:
            raised = onnx.version_converter.convert_version(graphs.skeleton(path), _LEAST_OPSET)
        except (RuntimeError, onnx.version_converter.ConvertError):
            return path  # recipes that need the newer opset fail their own trials
        del raised.graph.value_info[:]
        path.write_bytes(raised.SerializeToString())
    return path
