"""Converting a module to ONNX, and keeping the result only if it gives eager mode's answers."""

import math
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import onnx
import onnx_ir as ir

from hotlap.errors import CheckError, InputError
from hotlap.model.pytorch import finishing, strictness
from hotlap.model.pytorch.checking import Checker, Verdict, axis_label, require_time
from hotlap.model.pytorch.checking import Judge as Judge
from hotlap.model.pytorch.conditions import ValueCondition
from hotlap.model.pytorch.exporters import (
    Exported,
    capture_program,
    explain,
    raise_if_repairable,
    with_dynamo,
    with_torchscript,
)
from hotlap.model.pytorch.interface import FlatModule, Tensors
from hotlap.model.pytorch.profile import ModuleProfile
from hotlap.model.pytorch.size_conditions import Edge, opaque_axes, size_edges
from hotlap.model.pytorch.strictness import Sizes

DEFAULT_OPSET = 18
"""The one that the dynamo exporter writes natively, and that ONNX Runtime, OpenVINO and the vendors' providers take."""
OLDEST_OPSET = 11
_BYTES_A_SECOND = 100 << 20  # of weights: no export has been quicker
CAPTURE_SECONDS = 1.0  # the least that torch.export takes, most of it for imports

# The TorchScript exporter is several times quicker, so it goes first.
EXPORTERS: dict[str, Callable[[FlatModule, Tensors, int, Path], Exported]] = {
    "torchscript": with_torchscript,
    "dynamo": with_dynamo,
}


@dataclass(frozen=True)
class Conversion:
    profile: ModuleProfile  # its interface is what the file answers for
    exporter: str
    error: float
    checked_sizes: dict[str, list[int]]
    cut_short: bool  # with more time, it might cover more sizes


def checked_opset(opset: int) -> int:
    newest = onnx.defs.onnx_opset_version()
    if not isinstance(opset, int) or not OLDEST_OPSET <= opset <= newest:
        raise InputError(f"The opset must be from {OLDEST_OPSET} to {newest}, not {opset}.")
    return opset


def convert(
    profile: ModuleProfile,
    path: Path,
    judge: Judge,
    opset: int = DEFAULT_OPSET,
    narrow: bool = False,
    deadline: float = math.inf,
) -> Conversion:
    """Write the first export that passes to `path`, in a folder of the caller's own, or raise CheckError.

    With `narrow`, an axis that no exporter gets right is bounded or fixed instead, for a caller that runs the other
    sizes eagerly. Without it, the file itself fails at sizes that nothing vouches for. DeviceError is for what another
    attempt may not meet: a missing package, or too little memory or time before the `deadline`.
    """
    if profile.obstacle:
        raise CheckError(f"The module cannot be exported: {profile.obstacle}.")
    verdicts = {}
    seconds = sum(weight.nbytes for weight in profile.module.parameters()) / _BYTES_A_SECOND
    for name, exporter in EXPORTERS.items():
        require_time(deadline, seconds)  # an exporter cannot be stopped part way
        started = time.monotonic()
        verdict = verdicts[name] = _attempt(profile, exporter, path, judge, opset, narrow, deadline)
        if verdict.fault is None:
            checked = {axis: sorted(sizes) for axis, sizes in verdict.checked.items()}
            return Conversion(_limited(profile, verdict, path, narrow), name, verdict.error, checked, verdict.cut_short)
        seconds = max(seconds, time.monotonic() - started) + 2 * CAPTURE_SECONDS
    for leftover in (path, path.with_name(f"{path.name}.data")):
        leftover.unlink(missing_ok=True)
    if narrow and (blamed := [verdict for verdict in verdicts.values() if verdict.axes]):
        verdict = min(blamed, key=lambda each: len(each.axes))
        narrowed = fixed(profile, verdict.axes, f"no export is right at other sizes ({verdict.fault})")
        return convert(narrowed, path, judge, opset, narrow, deadline)
    faults = {verdict.fault for verdict in verdicts.values()}
    if len(faults) == 1:
        raise CheckError(f"Neither of torch's exporters gives a correct model: {faults.pop()}.")
    reasons = " ".join(f"With {name}, {verdict.fault}." for name, verdict in verdicts.items())
    raise CheckError(f"Neither of torch's exporters gives a correct model. {reasons}")


def fixed(profile: ModuleProfile, axes: set[str], reason: str | None = None) -> ModuleProfile:
    """The profile with these axes fixed at their commonest size."""
    sizes = profile.interface.sizes(profile.samples[0].inputs)
    ports = tuple(
        replace(port, shape=tuple(sizes[str(size)] if size in axes else size for size in port.shape))
        for port in profile.interface.inputs
    )
    listed = ", ".join(f"{axis} = {sizes[axis]}" for axis in sorted(axes))
    return profile.narrowed(replace(profile.interface, inputs=ports), reason and f"Only {listed} is covered: {reason}.")


def _limited(profile: ModuleProfile, verdict: Verdict, path: Path, narrow: bool) -> ModuleProfile:
    """The profile within the verdict's limits. The file is made to fail beyond those that its caller will not keep."""
    traced, in_file = profile.interface.sizes(trace_example(profile)), {}
    for axis in sorted({edge.axis for edge in verdict.bounds} | verdict.steps.keys()):
        edges, step = [edge for edge in verdict.bounds if edge.axis == axis], verdict.steps.get(axis, 1)
        low = max((edge.size + 1 for edge in edges if edge.size < traced[axis]), default=1)
        high = min((edge.size - 1 for edge in edges if edge.size > traced[axis]), default=None)
        sizes = Sizes(low, high, step, traced[axis] % step)
        if step > 1 or not (narrow or verdict.fails_at.issuperset(edges)):
            in_file[axis] = sizes
        interface = replace(profile.interface, limits={**profile.interface.limits, axis: (low, high)})
        profile = profile.narrowed(
            interface, f"The export takes only {axis} {sizes}: the module's code reads that size."
        )
    if in_file:
        model = ir.load(path)
        strictness.refuse_other_sizes(model.graph, profile.interface, in_file)
        finishing.save(model, path)
    return profile


def trace_example(profile: ModuleProfile) -> Tensors:
    """Inputs with no dynamic axis of size 1, which a trace would take for a constant."""
    cases = [case for case in (*profile.samples, *profile.probes) if profile.interface.admits(case.inputs)]
    return min(cases, key=lambda case: list(profile.interface.sizes(case.inputs).values()).count(1)).inputs


def _attempt(
    profile: ModuleProfile,
    exporter: Callable[..., Exported],
    path: Path,
    judge: Judge,
    opset: int,
    narrow: bool,
    deadline: float,
) -> Verdict:
    example, axes = trace_example(profile), profile.interface.axes()
    placed = profile.interface.place(example, profile.portable.device)
    with tempfile.TemporaryDirectory(dir=path.parent, ignore_cleanup_errors=True) as scratch:
        try:
            started = time.monotonic()
            exported = exporter(profile.flat(), placed, opset, Path(scratch))
            capture_seconds = min(time.monotonic() - started, 2 * CAPTURE_SECONDS) + CAPTURE_SECONDS
            if frozen := finishing.frozen_axes(exported.model, profile.interface):
                return Verdict(
                    fault=f"{axis_label(profile, frozen[0])} is frozen at the example's size", axes={*frozen}
                )
            require_time(deadline)
            strictness.reduce_as_torch(exported.model, exported.may_be_empty)
            strictness.pool_as_torch(exported.model, profile.finite_inputs)
            finishing.write(exported.model, profile, path)
            reads_sizes = exported.depends_on_sizes and axes
            del exported
            checker = Checker(profile, path, judge, example, deadline)
            verdict = checker.check_cases()
            if verdict.fault or not reads_sizes:
                return verdict
            if time.monotonic() + capture_seconds > deadline:
                return replace(checker.check_each_size(set(axes)), cut_short=True)
            edges, opaque = _conditions(profile, placed)
            verdict = checker.check_each_size(opaque)
            return verdict if verdict.fault else checker.check_edges(edges, narrow)
        except ValueCondition as condition:
            return Verdict(fault=str(condition))
        except Exception as error:
            raise_if_repairable(error)
            return Verdict(fault=explain(error))


def _conditions(profile: ModuleProfile, example: Tensors) -> tuple[list[Edge], set[str]]:
    """Where the module's code changes course with a size, and the axes for which torch.export cannot say."""
    interface = profile.interface
    try:
        program = capture_program(profile.flat(), example)
    except ValueCondition:
        raise
    except Exception as error:
        raise_if_repairable(error)
        return [], set(interface.axes())
    return size_edges(program, interface, interface.sizes(example)), opaque_axes(program, interface)
