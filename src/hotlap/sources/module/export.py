"""A module as an ONNX or .pte file, which is written only if it gives eager mode's answers."""

import logging
import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hotlap.backends.onnxruntime import UNOPTIMIZED
from hotlap.errors import CheckError, DeviceError, InputError
from hotlap.measure.exports import export_tolerance, judge_within
from hotlap.model.executorch.lowering import Lowering, lower
from hotlap.model.executorch.program import read_program
from hotlap.model.executorch.runtime import HostProgram
from hotlap.model.onnx_file import read_onnx
from hotlap.model.pytorch.checking import judge_everything
from hotlap.model.pytorch.conversion import convert, fixed
from hotlap.model.pytorch.interface import Tensors
from hotlap.model.pytorch.profile import ModuleProfile
from hotlap.model.pytorch.tensors import to_array
from hotlap.plans.export.graph_limits import limit_values
from hotlap.plans.export.refusals import Refusals
from hotlap.plans.route import Route
from hotlap.rewrites import graphs
from hotlap.sources.exported import ExportResult
from hotlap.system.files import replace_file

log = logging.getLogger("hotlap")


def with_fixed_shapes(profile: ModuleProfile) -> ModuleProfile:
    """At the samples' commonest shapes: the runners' raw files have no way to give others."""
    narrowed = fixed(profile, set(profile.interface.axes()))
    if left_out := len(profile.inputs) - len(narrowed.inputs):
        notice = f"A .pte has fixed shapes, so it takes the commonest. {left_out} sample(s) have others."
        return narrowed.narrowed(narrowed.interface, notice)
    return narrowed


def export_onnx(
    profile: ModuleProfile, target: Path, opset: int, tolerance: float | None, notices: list[str], readers: int
) -> ExportResult:
    tolerance = export_tolerance(profile) if tolerance is None else tolerance
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".hotlap-", dir=target.parent, ignore_cleanup_errors=True) as scratch:
        written = Path(scratch) / target.name
        converted = convert(profile, written, judge_within(tolerance), opset)
        if profile.finite_inputs:
            _refuse_nan(written, profile.finite_inputs)
        for file in (written.with_name(f"{written.name}.data"), written):  # the weights first
            if file.exists():
                replace_file(file, target.with_name(file.name), readers)
    interface, notices = converted.profile.interface, [*notices, *converted.profile.notices]
    for notice in notices:
        log.warning("%s", notice)
    inputs = {port.name: list(port.shape) for port in interface.inputs}
    outputs = list(interface.output_names)
    return ExportResult(
        target, converted.exporter, opset, converted.error, tolerance, inputs, outputs, converted.checked_sizes, notices
    )


def _refuse_nan(path: Path, positions: Sequence[int]) -> None:
    """Max pooling in other runtimes drops a NaN, so the file raises for one, as a plan's export does."""
    model, signature = graphs.skeleton(path), read_onnx(path).signature
    refusals = Refusals.for_onnx(model, signature)
    limit_values(refusals, Route(UNOPTIMIZED, path.name), [signature.input_names[at] for at in positions])
    refusals.join_onnx(model)
    path.write_bytes(model.SerializeToString())


def export_program(
    profile: ModuleProfile, target: Path, lowering: Lowering, tolerance: float | None, notices: list[str], readers: int
) -> ExportResult:
    profile = with_fixed_shapes(profile)
    tolerance = export_tolerance(profile) if tolerance is None else tolerance
    notices = [*notices, *profile.notices]
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".hotlap-", dir=target.parent, ignore_cleanup_errors=True) as scratch:
        written = Path(scratch) / target.name
        delegation = lower(profile, lowering, written, alone=True)
        if lowering.device == "npu" and delegation.delegated:
            error = None
            notices.append(
                "Its answers were not checked, as only the NPU can run it. Check them with: "
                f"hotlap compare MODULE {target.name} --samples PATH --on TARGET --runner enn_executor_runner"
            )
        else:
            error = _checked_error(profile, written, lowering, tolerance)
        replace_file(written, target, readers)
    if lowering.backend != "portable" and not delegation.delegated:
        notices.append(f"{lowering.backend} took none of the operators, so all run on the portable kernels.")
    for notice in notices:
        log.warning("%s", notice)
    return ExportResult(
        path=target,
        exporter="executorch",
        opset=None,
        error=error,
        tolerance=tolerance,
        inputs={port.name: list(port.shape) for port in profile.interface.inputs},
        outputs=list(profile.interface.output_names),
        checked_sizes={},
        notices=notices,
        delegation=asdict(delegation),
    )


def _checked_error(profile: ModuleProfile, path: Path, lowering: Lowering, tolerance: float) -> float:
    program = read_program(path)
    signature = program.signature

    def run(inputs: Tensors) -> list[Any]:
        return loaded.run(signature.output_names, dict(zip(signature.input_names, map(to_array, inputs), strict=True)))

    try:
        loaded = HostProgram(program)
        error, fault = judge_everything(profile, run, judge_within(tolerance))
    except (DeviceError, InputError) as failure:
        raise CheckError(f"The {lowering.backend} program does not run, so it was not written. {failure}") from failure
    if fault:
        raise CheckError(f"The {lowering.backend} program differs from eager mode, so it was not written: {fault}.")
    return error
