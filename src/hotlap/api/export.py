"""`hotlap.export`: a PyTorch module as an ONNX file that was checked against eager mode."""

import logging
import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hotlap.errors import InputError, import_extra
from hotlap.sources.exported import ExportResult
from hotlap.system.permissions import readers_of
from hotlap.system.settings import StrPath

if TYPE_CHECKING:
    from hotlap.model.executorch.lowering import Lowering

log = logging.getLogger("hotlap")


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
    from hotlap.sources.module.export import export_onnx, export_program

    lowering = _lowering(target, backend, chipset, opset)
    opset = conversion.checked_opset(conversion.DEFAULT_OPSET if opset is None else opset)
    opened = open_module(module, weights, allow_pickle)
    given = read_inputs(opened, samples, shapes=shapes, to_inputs=to_inputs)
    profile = profile_module(opened.module, given.calls, input_names=input_names, output_names=output_names)
    notices = [*opened.notices, *given.notes]
    notices += [f"Output '{name}' is random, so its spread was checked." for name in sorted(profile.random_outputs)]
    if profile.writes_inputs:
        notices.append("The module writes into its input. A file only returns results, and leaves its inputs alone.")
    readers = opened.readers & readers_of(target)
    if lowering:
        return export_program(profile, target, lowering, tolerance, notices, readers)
    if not dynamic:
        profile = conversion.fixed(profile, set(profile.interface.axes()))
    return export_onnx(profile, target, opset, tolerance, notices, readers)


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
