"""torch's two ONNX exporters behind one signature. Nothing here is trusted until conversion.py has checked it."""

import contextlib
import importlib
import io
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import onnx_ir as ir
import torch

from hotlap.errors import DeviceError, brief, import_extra
from hotlap.model.pytorch.assumptions import causes, nothing_assumed, refuse_assumptions
from hotlap.model.pytorch.conditions import ValueWatch, refuse_scripted_checks
from hotlap.model.pytorch.indices import StrictIndices, make_scripted_strict, strict
from hotlap.model.pytorch.interface import FlatModule, Interface, Tensors
from hotlap.model.pytorch.isolation import draws_undone, hushed
from hotlap.model.pytorch.size_conditions import opaque_axes

_OPERATOR = re.compile(r"(?:operator '|OpOverload\(op=')([\w:.]+)'")
_OUT_OF_MEMORY = re.compile(r"out of memory|(can't|cannot|failed to) allocate|bad_alloc", re.IGNORECASE)
_capturing = threading.RLock()  # torch's exporters keep their state in globals


@dataclass
class Exported:
    model: ir.Model
    depends_on_sizes: bool  # False only if the trace is known to have turned no size into a Python value
    may_be_empty: bool  # values decide some tensor's size


class _Watched(torch.nn.Module):
    def __init__(self, flat: FlatModule) -> None:
        super().__init__()
        self.flat = flat
        self.watch, self.calls_scripts = ValueWatch(()), False

    def forward(self, *tensors: torch.Tensor) -> Tensors:
        if not (tracing := torch._C._get_tracing_state()):  # the exporter also runs a quantised module plainly
            return self.flat(*tensors)
        watch = self.watch = ValueWatch(tensors)
        with draws_undone(), watch.flow, watch, StrictIndices(watch.flow.is_derived):
            outputs = self.flat(*tensors)
        watch.settle()
        self.calls_scripts = tracing.graph().findNode("prim::CallFunction") is not None
        return outputs


@contextlib.contextmanager
def capturing() -> Iterator[None]:
    """The setting for any trace or compilation: no gradients and no noise."""
    sink = io.StringIO()  # a failed export prints its partial graph
    with _capturing, torch.inference_mode(False), torch.no_grad(), hushed(), contextlib.redirect_stderr(sink):
        yield


def with_torchscript(flat: FlatModule, example: Tensors, opset: int, scratch: Path) -> Exported:
    interface, watched, path = flat.interface, _Watched(flat).eval(), scratch / "traced.onnx"
    dynamic = {p.name: {at: name for at, name in enumerate(p.shape) if isinstance(name, str)} for p in interface.inputs}

    def write(module: torch.nn.Module) -> None:
        torch.onnx.export(
            module,
            example,
            str(path),
            dynamo=False,
            opset_version=opset,
            input_names=[port.name for port in interface.inputs],
            output_names=list(interface.output_names),
            dynamic_axes=dynamic,
        )

    try:
        no_dump = mock.patch.object(torch._C, "_jit_onnx_log", lambda *_: None)  # a failure prints the whole graph
        with capturing(), no_dump:
            if not (scripted := any(isinstance(part, torch.jit.ScriptModule) for part in flat.modules())):
                write(watched)
            # Scripted code shows only in a graph, and scripted layers are traced only as members of a named module.
            if scripted or watched.calls_scripts:
                traced = torch.jit.trace(watched, example, check_trace=False)
                torch._C._jit_pass_inline(traced.graph)
                refuse_scripted_checks(traced.graph)
                make_scripted_strict(traced.graph)
                write(traced)
    finally:
        if watched.watch.condition:
            raise watched.watch.condition
    return Exported(ir.load(path), watched.watch.reads_sizes, watched.watch.flow.met_ragged)


def with_dynamo(flat: FlatModule, example: Tensors, opset: int, scratch: Path) -> Exported:
    import_extra("onnxscript", "torch")
    interface = flat.interface

    def run(kind: Any) -> Any:
        return torch.onnx.export(
            strict(flat),
            example,
            dynamo=True,
            verbose=False,
            opset_version=opset,
            input_names=[port.name for port in interface.inputs],
            output_names=list(interface.output_names),
            dynamic_shapes=_dynamic_shapes(interface, kind),
        )

    def checked_capture(*arguments: Any, **settings: Any) -> torch.export.ExportedProgram:
        """The program that the exporter returns has lost its assertions already."""
        program = capture(*arguments, **settings)
        refuse_assumptions(program)
        return program

    capture = torch.export.export
    with capturing(), nothing_assumed(), mock.patch.object(torch.export, "export", checked_capture):
        try:
            # Refusing to freeze an axis makes torch try its bytecode tracer, which also follows len(x).
            exported = run(torch.export.Dim.DYNAMIC)
        except Exception as error:
            if not any(re.search("specialized|user-specified ranges", str(cause)) for cause in causes(error)):
                raise
            exported = run(torch.export.Dim.AUTO)  # to learn which axis it is
    if (reached := exported.model.opset_imports.get("", opset)) != opset:
        raise ValueError(f"it could write opset {reached} but not {opset}")
    # torch.export names a size that depends on values u0, u1 and so on.
    may_be_empty = any("u" in str(size) for size in exported.exported_program.range_constraints)
    return Exported(exported.model, depends_on_sizes=True, may_be_empty=may_be_empty)


def capture_program(flat: FlatModule, example: Tensors, dynamic: bool = True) -> torch.export.ExportedProgram:
    """The module as torch.export sees it. It may narrow or freeze a dynamic axis, and records that it did."""
    shapes = _dynamic_shapes(flat.interface, torch.export.Dim.AUTO) if dynamic else None
    with capturing(), nothing_assumed(), _loops_for_recurrent_layers() if shapes else contextlib.nullcontext():
        program = torch.export.export(flat, example, dynamic_shapes=shapes, strict=False)
        if shapes and (opaque := opaque_axes(program, flat.interface)):
            with contextlib.suppress(Exception):  # the bytecode tracer also follows len(x)
                followed = torch.export.export(flat, example, dynamic_shapes=shapes, strict=True)
                if opaque_axes(followed, flat.interface) < opaque:
                    return followed
        return program


@contextlib.contextmanager
def _loops_for_recurrent_layers() -> Iterator[None]:
    """Without this, which torch's own ONNX exporter uses, an LSTM or GRU freezes the sequence length."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ImportError, AttributeError):
            patches = importlib.import_module("torch.export._patches")
            stack.enter_context(patches.register_lstm_while_loop_decomposition())
            stack.enter_context(patches.register_gru_while_loop_decomposition())
        yield


def _dynamic_shapes(interface: Interface, kind: Any) -> Any:
    if not interface.axes():
        return None
    return (tuple({at: kind for at, size in enumerate(p.shape) if isinstance(size, str)} for p in interface.inputs),)


def is_repairable(error: Exception) -> bool:
    """A fault of this machine says nothing about the module, so it must not become a verdict on it."""
    kinds = (DeviceError, MemoryError, ImportError)
    return any(isinstance(cause, kinds) or _OUT_OF_MEMORY.search(str(cause)) for cause in causes(error))


def raise_if_repairable(error: Exception) -> None:
    if isinstance(error, DeviceError | OSError):
        raise error
    if is_repairable(error):
        raise DeviceError(f"The export failed on this machine: {explain(error)}.") from error


def explain(error: Exception) -> str:
    """An exporter's failure in one line, naming the operator if one is at fault."""
    chain = list(causes(error))
    for cause in reversed(chain):
        if found := _OPERATOR.search(str(cause)):
            return f"it cannot convert the operator {found[1]}"
    return brief(ValueError(str(chain[-1]).strip().partition("\n")[0] or type(chain[-1]).__name__), 200)
