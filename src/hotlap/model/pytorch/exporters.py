"""torch's two ONNX exporters behind one signature. Nothing here is trusted until conversion.py has checked it."""

import contextlib
import importlib
import io
import re
import traceback
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import onnx_ir as ir
import torch

from hotlap.errors import brief, import_extra
from hotlap.model.pytorch.conditions import ValueWatch, in_users_code, place_of
from hotlap.model.pytorch.interface import FlatModule, Interface, Tensors
from hotlap.model.pytorch.isolation import hushed, seeded
from hotlap.model.pytorch.size_conditions import opaque_axes

_OPERATOR = re.compile(r"(?:operator '|OpOverload\(op=')([\w:.]+)'")
_FROZEN = ("Converting a tensor to", "Using len to get", "Iterating over a tensor")


class ValueCondition(Exception):
    """The module turns a tensor's value into a Python value, so a graph would keep one branch only."""

    def __str__(self) -> str:
        return (
            f"a tensor's value becomes a Python value at {self.args[0]}, and a graph would keep only the branch that "
            "the example took (torch.where or torch.cond keeps both)"
        )


@dataclass
class Exported:
    model: ir.Model
    depends_on_sizes: bool  # False only if the trace is known to have turned no size into a Python value


class _Watched(torch.nn.Module):
    def __init__(self, flat: FlatModule) -> None:
        super().__init__()
        self.flat = flat
        self.watch = ValueWatch(())

    def forward(self, *tensors: torch.Tensor) -> Tensors:
        self.watch = ValueWatch(tensors)
        with self.watch:
            return self.flat(*tensors)


@contextlib.contextmanager
def capturing() -> Iterator[None]:
    """The setting for any trace or compilation: no gradients, no noise, and the caller's random state kept."""
    sink = io.StringIO()  # a failed export prints its partial graph
    with torch.inference_mode(False), torch.no_grad(), seeded(0), hushed(), contextlib.redirect_stderr(sink):
        yield


def with_torchscript(flat: FlatModule, example: Tensors, opset: int, scratch: Path) -> Exported:
    interface, watched, path = flat.interface, _Watched(flat).eval(), scratch / "traced.onnx"
    dynamic = {p.name: {at: name for at, name in enumerate(p.shape) if isinstance(name, str)} for p in interface.inputs}
    try:
        no_dump = mock.patch.object(torch._C, "_jit_onnx_log", lambda *_: None)  # a failure prints the whole graph
        with capturing(), no_dump, warnings.catch_warnings(record=True, action="always") as caught:
            scripted = any(isinstance(part, torch.jit.ScriptModule) for part in flat.modules())
            torch.onnx.export(
                # Scripted parts are traced only as members of a module that is being traced by name.
                torch.jit.trace(watched, example, check_trace=False) if scripted else watched,
                example,
                str(path),
                dynamo=False,
                opset_version=opset,
                input_names=[port.name for port in interface.inputs],
                output_names=list(interface.output_names),
                dynamic_axes=dynamic,
            )
    finally:
        if watched.watch.value_at:
            raise ValueCondition(watched.watch.value_at)
    warned = any(str(each.message).startswith(_FROZEN) and in_users_code(each.filename) for each in caught)
    return Exported(ir.load(path), warned or watched.watch.size_at is not None)


def with_dynamo(flat: FlatModule, example: Tensors, opset: int, scratch: Path) -> Exported:
    import_extra("onnxscript", "torch")
    interface = flat.interface

    def run(kind: Any) -> Any:
        return torch.onnx.export(
            flat,
            example,
            dynamo=True,
            verbose=False,
            opset_version=opset,
            input_names=[port.name for port in interface.inputs],
            output_names=list(interface.output_names),
            dynamic_shapes=_dynamic_shapes(interface, kind),
        )

    with capturing(), _value_conditions():
        try:
            # Refusing to freeze an axis makes torch try its bytecode tracer, which also follows len(x).
            exported = run(torch.export.Dim.DYNAMIC)
        except Exception as error:
            if not any(re.search("specialized|user-specified ranges", str(cause)) for cause in _causes(error)):
                raise
            exported = run(torch.export.Dim.AUTO)  # to learn which axis it is
    if (reached := exported.model.opset_imports.get("", opset)) != opset:
        raise ValueError(f"it could write opset {reached} but not {opset}")
    return Exported(exported.model, depends_on_sizes=True)


def capture_program(flat: FlatModule, example: Tensors, dynamic: bool = True) -> torch.export.ExportedProgram:
    """The module as torch.export sees it. It may narrow or freeze a dynamic axis, and records that it did."""
    shapes = _dynamic_shapes(flat.interface, torch.export.Dim.AUTO) if dynamic else None
    with capturing(), _value_conditions(), _loops_for_recurrent_layers() if shapes else contextlib.nullcontext():
        program = torch.export.export(flat, example, dynamic_shapes=shapes, strict=False)
        if shapes and (opaque := opaque_axes(program, flat.interface)):
            with contextlib.suppress(Exception):  # the bytecode tracer also follows len(x)
                strict = torch.export.export(flat, example, dynamic_shapes=shapes, strict=True)
                if opaque_axes(strict, flat.interface) < opaque:
                    return strict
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


@contextlib.contextmanager
def _value_conditions() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        for cause in _causes(error):
            if type(cause).__name__ == "GuardOnDataDependentSymNode":
                frames = traceback.extract_tb(cause.__traceback__)
                raise ValueCondition(place_of(frames) or "an unknown place") from error
        raise


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def explain(error: Exception) -> str:
    """An exporter's failure in one line, naming the operator if one is at fault."""
    causes = list(_causes(error))
    for cause in reversed(causes):
        if found := _OPERATOR.search(str(cause)):
            return f"it cannot convert the operator {found[1]}"
    return brief(ValueError(str(causes[-1]).strip().partition("\n")[0] or type(causes[-1]).__name__), 200)
