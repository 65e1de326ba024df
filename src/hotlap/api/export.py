"""`hotlap.export`: a PyTorch module as an ONNX file that was checked against eager mode."""

import logging
import math
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hotlap.errors import InputError, import_extra
from hotlap.measure.error import GUARD, OutputKind, measure_accuracy
from hotlap.system.files import replace_file
from hotlap.system.permissions import readers_of
from hotlap.system.settings import StrPath

if TYPE_CHECKING:
    from hotlap.model.executorch.lowering import Lowering
    from hotlap.model.pytorch.conversion import Judge
    from hotlap.model.pytorch.profile import ModuleProfile

log = logging.getLogger("hotlap")

OLDEST_OPSET = 11
_FULL_PRECISION = 1e-4
_HALF_PRECISION = {"float16": 1e-2, "bfloat16": 5e-2}
# A channel near zero, seen in one or two calls, is all rounding. So channels get the guard of the usual tolerance.
_CHANNEL_TOLERANCE = 0.01


@dataclass(frozen=True)
class ExportResult:
    """An export that passed its check."""

    path: Path
    exporter: str
    """torchscript, dynamo or executorch."""
    opset: int | None
    error: float | None
    """None only for a program that needs an NPU to run, which a notice then says."""
    tolerance: float
    inputs: dict[str, list[int | str]]
    """Each input's shape; a dynamic axis is a name."""
    outputs: list[str]
    checked_sizes: dict[str, list[int]]
    """The sizes at which each dynamic axis was compared with eager mode."""
    notices: list[str]
    delegation: dict[str, Any] | None = None
    """For a .pte: how many operators its backend took."""


def export(
    module: Any,
    samples: Any = None,
    path: StrPath | None = None,
    *,
    shapes: Mapping[str, Any] | None = None,
    opset: int | None = None,
    backend: str | None = None,
    chipset: str | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    dynamic: bool = True,
    tolerance: float | None = None,
    to_inputs: Callable[[Any], Any] | None = None,
    weights: StrPath | None = None,
    allow_pickle: bool = False,
) -> ExportResult:
    """Write a module to an ONNX file whose answers match eager mode, at the samples' sizes and at others.

    The batch axis is dynamic, as is every axis that varies among the samples and `shapes`; `dynamic=False` fixes them
    all. If no exporter passes, CheckError names the axis or operator at fault and nothing is written. The module is
    never changed.

    A path ending in .pte gets an ExecuTorch program with the example's fixed shapes, for `backend`: xnnpack (the
    default), portable, or enn with a `chipset`.
    """
    target = _target(path)
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise InputError(f"The tolerance must be a number from 0 up, not {tolerance}.")
    import_extra("torch", "executorch" if target.suffix.lower() == ".pte" else "torch")
    from hotlap.model.pytorch import conversion
    from hotlap.model.pytorch.inputs import read_inputs
    from hotlap.model.pytorch.loading import open_module
    from hotlap.model.pytorch.profile import profile_module

    lowering = _lowering(target, backend, chipset, opset)
    opset = _checked_opset(conversion.DEFAULT_OPSET if opset is None else opset)
    opened = open_module(module, weights, allow_pickle)
    given = read_inputs(opened, samples, shapes=shapes, to_inputs=to_inputs)
    profile = profile_module(opened.module, given.calls, input_names=input_names, output_names=output_names)
    notices = [*opened.notices, *given.notes]
    notices += [f"Output '{name}' is random, so its spread was checked." for name in sorted(profile.random_outputs)]
    if profile.writes_inputs:
        notices.append("The module writes into its input. A file only returns results, and leaves its inputs alone.")
    readers = opened.readers & readers_of(target)
    if lowering:
        from hotlap.sources.module.program_export import export_program

        return export_program(profile, target, lowering, tolerance, notices, readers)
    if not dynamic:
        profile = conversion.fixed(profile, set(profile.interface.axes()))
    tolerance = export_tolerance(profile) if tolerance is None else tolerance

    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".hotlap-", dir=target.parent, ignore_cleanup_errors=True) as scratch:
        written = Path(scratch) / target.name
        converted = conversion.convert(profile, written, judge_within(tolerance), opset)
        for file in (written.with_name(f"{written.name}.data"), written):  # the weights first
            if file.exists():
                replace_file(file, target.with_name(file.name), readers)

    interface = converted.profile.interface
    notices += converted.profile.notices
    for notice in notices:
        log.warning("%s", notice)
    inputs = {port.name: list(port.shape) for port in interface.inputs}
    outputs = list(interface.output_names)
    return ExportResult(
        target, converted.exporter, opset, converted.error, tolerance, inputs, outputs, converted.checked_sizes, notices
    )


def export_tolerance(profile: "ModuleProfile") -> float:
    """What rounding alone can explain, at the lowest precision that the module works in."""
    dtypes = {str(parameter.dtype).removeprefix("torch.") for parameter in profile.module.parameters()}
    return max(_HALF_PRECISION.get(dtype, _FULL_PRECISION) for dtype in (*dtypes, *profile.interface.output_dtypes))


def judge_within(tolerance: float) -> "Judge":
    def judge(
        profile: "ModuleProfile", reference: list[list[Any]], outputs: list[list[Any]]
    ) -> tuple[float, str | None]:
        names = profile.interface.output_names
        for expected, actual in zip(reference, outputs, strict=True):
            for name, want, have in zip(names, expected, actual, strict=True):
                if name in profile.random_outputs and want.shape != have.shape:
                    return math.inf, f"'{name}' has shape {list(have.shape)}, not {list(want.shape)}"
        kinds: dict[str, OutputKind] = dict.fromkeys(profile.random_outputs, "unverifiable")
        accuracy = measure_accuracy(names, reference, outputs, kinds)
        if not accuracy.outputs:
            return math.inf, "no output can be checked: each is random, or holds no finite value"
        for output in accuracy.outputs:
            close = output.error <= tolerance and output.worst_sample <= GUARD * tolerance
            if output.fault or not close or output.worst_channel > GUARD * max(tolerance, _CHANNEL_TOLERANCE):
                return accuracy.error, output.explain(tolerance)
        return accuracy.error, None

    return judge


def _target(path: StrPath | None) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError("Give the path to write, ending in .onnx or .pte.")
    target = Path(path).expanduser()
    if target.suffix.lower() not in (".onnx", ".pte") or target.is_dir():
        raise InputError(f"The path to write must be a file ending in .onnx or .pte, not {target}.")
    return target


def _lowering(target: Path, backend: str | None, chipset: str | None, opset: int | None) -> "Lowering | None":
    if target.suffix.lower() != ".pte":
        if backend or chipset:
            raise InputError("A backend and a chipset are for ExecuTorch. Export to a path ending in .pte.")
        return None
    if opset is not None:
        raise InputError("An opset is for ONNX. Leave it out for a .pte.")
    from hotlap.model.executorch.lowering import Lowering

    lowering = Lowering.of(backend, chipset)
    lowering.require()
    return lowering


def _checked_opset(opset: int) -> int:
    import onnx

    newest = onnx.defs.onnx_opset_version()
    if not isinstance(opset, int) or not OLDEST_OPSET <= opset <= newest:
        raise InputError(f"The opset must be from {OLDEST_OPSET} to {newest}, not {opset}.")
    return opset
