"""Setting up and calling an ONNX Runtime session, on any provider."""

import ctypes
import json
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from hotlap.backends.interface import Run, Target
from hotlap.errors import HotlapError, InputError, brief
from hotlap.hardware.cpu import is_restricted, physical_cores, usable_cores
from hotlap.model.signature import Feed, Signature, is_native
from hotlap.system.runtimes import import_runtime

_FATAL_ONLY = 4  # errors arrive as exceptions; the log would repeat them


def session_settings(target: Target, options: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Options (optimize, threads, spin, arena, prepack) in ONNX Runtime's words. What is left out keeps its default."""
    fields: dict[str, Any] = {}
    entries = {}
    if "threads" in options:
        fields["intra_op_num_threads"] = min(options["threads"], usable_cores())
    elif is_restricted():  # left alone, the pool is sized for the host and pinned to cores that are not ours
        fields["intra_op_num_threads"] = physical_cores()
    if not options.get("optimize", True):
        fields["graph_optimization_level"] = "ORT_DISABLE_ALL"
    if not options.get("arena", True):
        fields.update(enable_cpu_mem_arena=False, enable_mem_pattern=False)
    if not options.get("spin", True):
        entries["session.intra_op.allow_spinning"] = "0"
    if not options.get("prepack", True):
        entries["session.disable_prepacking"] = "1"
    return {"session_options": fields, "config_entries": entries, "free_dimension_overrides": _named_sizes(target)}


def session_options(target: Target, options: dict[str, Any]) -> Any:
    ort = import_runtime("onnxruntime")
    result, settings = ort.SessionOptions(), session_settings(target, options)
    result.log_severity_level = _FATAL_ONLY
    for name, value in settings["session_options"].items():
        setattr(result, name, getattr(ort.GraphOptimizationLevel, value) if isinstance(value, str) else value)
    for key, value in settings["config_entries"].items():
        result.add_session_config_entry(key, value)
    for axis, size in settings["free_dimension_overrides"].items():
        result.add_free_dimension_override_by_name(axis, size)
    return result


def cpu_session(target: Target, settings: Any) -> Any:
    ort = import_runtime("onnxruntime")
    try:
        return ort.InferenceSession(str(target.path), settings, ["CPUExecutionProvider"], enable_fallback=0)
    except Exception as error:
        raise load_error(target, error) from error


def _named_sizes(target: Target) -> dict[str, int]:
    sizes: dict[str, set[int]] = {}
    for spec in target.signature.inputs:
        for axis, size in zip(spec.shape or (), (target.shapes or {}).get(spec.name, ()), strict=False):
            if isinstance(axis, str):
                sizes.setdefault(axis, set()).add(size)
    # Exporters sometimes give one name to axes of different sizes.
    return {axis: found.pop() for axis, found in sizes.items() if len(found) == 1}


def session_run(session: Any, signature: Signature) -> Run:
    if any(spec.is_tensor and not is_native(spec.dtype) for spec in signature.inputs + signature.outputs):
        return _run_through_ort_values(session, signature)
    # Model has made the checks that the Python wrapper would repeat, at about 3 µs a call.
    return getattr(session, "_sess", session).run


def _run_through_ort_values(session: Any, signature: Signature) -> Run:
    """For bfloat16, float8 and 4-bit tensors, which the plain call does not convert from or to NumPy."""
    ort, onnx = import_runtime("onnxruntime"), import_runtime("onnx")
    packed_outputs = {spec.name for spec in signature.outputs if not is_native(spec.dtype)}

    def is_packed(value: Any) -> bool:
        return isinstance(value, np.ndarray) and not is_native(value.dtype)

    def to_value(array: np.ndarray) -> Any:
        array = np.asarray(array, order="C")
        if is_native(array.dtype):
            return ort.OrtValue.ortvalue_from_numpy(array)
        tensor = onnx.numpy_helper.from_array(array)  # packs 4-bit values
        storage = np.zeros(array.shape, f"u{array.itemsize}")
        storage.reshape(-1).view(np.uint8)[: len(tensor.raw_data)] = np.frombuffer(tensor.raw_data, np.uint8)
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(storage, tensor.data_type)

    def to_array(value: Any, name: str) -> np.ndarray | None:
        if not value.has_value():
            return None
        if name not in packed_outputs:
            return value.numpy().copy()  # it may be the caller's input, or a weight
        raw = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
        tensor = onnx.TensorProto(data_type=value.element_type(), dims=value.shape(), raw_data=raw)
        return onnx.numpy_helper.to_array(tensor).copy()

    def run(names: list[str], feed: Feed, options: Any) -> list[Any]:
        if packed_outputs.isdisjoint(names):  # only this call takes strings, sequences and maps
            mixed = {name: to_value(value) if is_packed(value) else value for name, value in feed.items()}
            return session.run(names, mixed, options)
        values = session.run_with_ort_values(names, {name: to_value(array) for name, array in feed.items()}, options)
        return [to_array(value, name) for name, value in zip(names, values, strict=True)]

    return run


def plain_message(error: BaseException) -> str:
    """ONNX Runtime's error without its status codes and source locations."""
    text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:", "", str(error))
    return brief(Exception(re.sub(r"\S+\.(?:cc|h|cpp):\d+ (?:[^\n]*?\)(?: const)? )?", "", text)))


def load_error(target: Target, error: Exception) -> HotlapError:
    ort = import_runtime("onnxruntime")
    name, text = target.path.name, str(error)
    runtime = f"onnxruntime {ort.__version__}"
    if found := re.search(r"IR version: (\d+), max supported IR version: (\d+)", text):
        return InputError(
            f"{name} has IR version {found[1]}, and {runtime} reads up to {found[2]}. "
            f"Upgrade onnxruntime, or save the model with ir_version={found[2]}."
        )
    if found := re.search(r"Opset (\d+) is under development.*?till opset (\d+)", text, re.DOTALL):
        return InputError(
            f"{name} uses opset {found[1]}, and {runtime} supports up to {found[2]}. "
            f"Upgrade onnxruntime, or export the model with opset {found[2]} or lower."
        )
    if found := re.search(r"(\S+):(\w+)\(-1\) is not a registered", text):
        return InputError(
            f"{name} uses the custom operator {found[2]} of domain '{found[1]}', and hotlap loads no operator "
            "libraries. Export the model with standard operators, or with that one as an ONNX function."
        )
    if found := re.search(r"implementation for (\w+)\(([1-6])\)", text):
        return InputError(
            f"{name} uses {found[1]} of opset {found[2]}, and {runtime} is complete only from opset 7. "
            "Raise its opset with onnx.version_converter.convert_version."
        )
    return InputError(f"{runtime} cannot load {name}: {plain_message(error)}")


def _read_events(path: Path) -> list[dict[str, Any]]:
    """Event by event, because the runtime does not escape a node's name: a quote in one spoils the file as JSON."""
    events = []
    for line in path.read_text(encoding="utf-8", errors="replace").split('\n{"cat"')[1:]:
        head, _, rest = line.partition('"name" :"')
        name, _, arguments = rest.rpartition('","args" :')
        event = json.loads(
            '{"cat"' + head + '"args" :' + arguments.rstrip().removesuffix("]").rstrip(",\n"), strict=False
        )
        events.append({**event, "name": name})
    return events


def profiled_runs(
    target: Target, options: dict[str, Any], feed: Feed, drive: Callable[[Callable[[], Any]], list[Any]]
) -> list[list[dict[str, Any]]]:
    """The nodes' events, for each run whose result `drive` returns."""
    settings = session_options(target, options)
    with tempfile.TemporaryDirectory(prefix="hotlap-profile-", ignore_cleanup_errors=True) as scratch:
        settings.enable_profiling, settings.profile_file_prefix = True, str(Path(scratch, "profile"))
        session = cpu_session(target, settings)
        run = session_run(session, target.signature)
        count = len(drive(lambda: run(target.signature.output_names, feed, None)))
        events = _read_events(Path(session.end_profiling()))
    runs: list[list[dict[str, Any]]] = [[]]
    for event in events:  # in the order of their ends
        if event["name"] == "model_run":
            runs.append([])
        elif event["cat"] == "Node" and event["name"].endswith("_kernel_time"):
            runs[-1].append(event)
    return runs[-count - 1 : -1]
