"""Setting up and calling an ONNX Runtime session, on any provider."""

import ctypes
import functools
import json
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from hotlap.backends.interface import Run, Target
from hotlap.backends.providers.provider import CPU_PROVIDER
from hotlap.backends.session_request import Providers, SessionRequest, borrowed, default_fields
from hotlap.errors import HotlapError, InputError, brief
from hotlap.hardware.cpu import is_restricted, physical_cores, usable_cores
from hotlap.model.signature import Feed, Signature, is_native
from hotlap.system.inference import new_session
from hotlap.system.runtimes import import_runtime

_FATAL_ONLY = 4  # errors arrive as exceptions; the log would repeat them


def session_settings(target: Target, options: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Options (optimize, threads, spin, arena, prepack) in ONNX Runtime's words. What is left out keeps its default."""
    fields: dict[str, Any] = {}
    entries = {}
    if target.request.session and target.request.session.threads:
        fields["intra_op_num_threads"] = target.request.session.threads
    elif "threads" in options:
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
    """New options, with the recipe's settings and over them the caller's."""
    asked, settings = target.request.session, session_settings(target, options)
    result = cpu_options(asked)
    for name, value in _fields(settings, asked).items():
        setattr(result, name, value)
    for key, value in settings["config_entries"].items():
        try:
            result.get_session_config_entry(key)
        except RuntimeError:  # the caller did not set it
            result.add_session_config_entry(key, value)
    for axis, size in settings["free_dimension_overrides"].items():
        result.add_free_dimension_override_by_name(axis, size)
    return result


def cpu_options(asked: SessionRequest | None) -> Any:
    """A copy of the caller's options, or the defaults."""
    if not (asked and asked.holder):
        return import_runtime("onnxruntime").SessionOptions()
    options = asked.holder._sess.session_options  # each reading makes a copy
    for name, value in (default_fields() | asked.fields).items():
        setattr(options, name, value)
    return options


def _fields(settings: dict[str, dict[str, Any]], asked: SessionRequest | None) -> dict[str, Any]:
    levels, own = import_runtime("onnxruntime").GraphOptimizationLevel, settings["session_options"]
    fields = {name: getattr(levels, value) if isinstance(value, str) else value for name, value in own.items()}
    if not asked or asked.options is None:
        fields["log_severity_level"] = _FATAL_ONLY
    return fields | (asked.fields if asked else {})


def recipe_session(target: Target, options: dict[str, Any], providers: Providers | None = None) -> Any:
    """`providers` replace the CPU. An empty one leaves the choice to the caller's options."""
    asked = target.request.session
    if not asked or asked.options is None or asked.holder:
        return cpu_session(target, session_options(target, options), providers)
    with borrowed(asked.options, default_fields() | _fields(session_settings(target, options), asked)) as own:
        return cpu_session(target, own, providers)


def cpu_session(target: Target, settings: Any, providers: Providers | None = None) -> Any:
    listed = [CPU_PROVIDER] if providers is None else list(providers.items()) or None
    keywords = target.request.session.keywords if target.request.session else {}
    try:
        return new_session(str(target.path), settings, listed, enable_fallback=0, **keywords)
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


def ort_value_of(array: np.ndarray) -> Any:
    """It shares the array's memory, unless that is of a type that NumPy lacks."""
    ort, array = import_runtime("onnxruntime"), np.asarray(array, order="C")
    if is_native(array.dtype):
        return ort.OrtValue.ortvalue_from_numpy(array)
    tensor = import_runtime("onnx").numpy_helper.from_array(array)  # packs 4-bit values
    storage = np.zeros(array.shape, f"u{array.itemsize}")
    storage.reshape(-1).view(np.uint8)[: len(tensor.raw_data)] = np.frombuffer(tensor.raw_data, np.uint8)
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(storage, tensor.data_type)


def array_of(value: Any) -> np.ndarray:
    """A copy of an OrtValue on the CPU whose type NumPy lacks."""
    if value.device_name().lower() != "cpu":
        raise InputError(f"hotlap reads a {value.data_type()} only from the CPU, not from {value.device_name()}.")
    onnx, raw = import_runtime("onnx"), ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    tensor = onnx.TensorProto(data_type=value.element_type(), dims=value.shape(), raw_data=raw)
    return onnx.numpy_helper.to_array(tensor).copy()


def _run_through_ort_values(session: Any, signature: Signature) -> Run:
    """For bfloat16, float8 and 4-bit tensors, which the plain call does not convert from or to NumPy."""
    import_runtime("onnx")  # so that its lack shows at load
    packed_outputs = {spec.name for spec in signature.outputs if not is_native(spec.dtype)}

    def is_packed(value: Any) -> bool:
        return isinstance(value, np.ndarray) and not is_native(value.dtype)

    def to_array(value: Any, name: str) -> np.ndarray | None:
        if not value.has_value():
            return None
        return array_of(value) if name in packed_outputs else value.numpy().copy()  # it may be an input, or a weight

    def run(names: list[str], feed: Feed, options: Any) -> list[Any]:
        if packed_outputs.isdisjoint(names):  # only this call takes strings, sequences and maps
            mixed = {name: ort_value_of(value) if is_packed(value) else value for name, value in feed.items()}
            return session.run(names, mixed, options)
        values = session.run_with_ort_values(
            names, {name: ort_value_of(array) for name, array in feed.items()}, options
        )
        return [to_array(value, name) for name, value in zip(names, values, strict=True)]

    return run


def plain_message(error: BaseException) -> str:
    """ONNX Runtime's error without its status codes and source locations."""
    text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:", "", str(error))
    return brief(Exception(re.sub(r"\S+\.(?:cc|h|cpp):\d+ (?:[^\n]*?\)(?: const)? )?", "", text)))


def runtime_error(kind: str, message: str) -> InputError:
    """An InputError that is also ONNX Runtime's error of this name, for programs that were written to catch that."""
    theirs = getattr(sys.modules.get("onnxruntime.capi.onnxruntime_pybind11_state"), kind, None)
    return (_also(theirs) if theirs else InputError)(message)


@functools.cache
def _also(kind: Any) -> type[InputError]:
    members = {"__module__": InputError.__module__, "__reduce__": lambda error: (InputError, error.args)}
    return type(InputError.__name__, (InputError, kind), members)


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
            f"{name} uses the custom operator {found[2]} of domain '{found[1]}', and no library has registered it. "
            "hotlap.load takes one in sess_options. Other commands cannot, since they run the model in other "
            "processes and runtimes: export it with standard operators, or with that one as an ONNX function."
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
