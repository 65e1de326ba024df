"""What a .pte file takes and returns. Read from its flatbuffer, which needs neither torch nor ExecuTorch."""

import json
import math
import mmap
import struct
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from flatbuffers.table import Table

from hotlap.errors import InputError
from hotlap.model.executorch import IDENTIFIER
from hotlap.model.signature import Feed, Signature, ValueSpec, numpy_dtype

NAMES_METHOD = "hotlap_names"
"""A constant method that returns JSON: {"version", "inputs", "outputs"}. A program itself has no names."""
NAMES_VERSION = 1

# Codes, and below the fields' positions, from ExecuTorch's schema/program.fbs, which only ever appends.
_ELEMENTS = {
    **{0: "uint8", 1: "int8", 2: "int16", 3: "int32", 4: "int64", 5: "float16", 6: "float", 7: "double"},
    **{11: "bool", 15: "bfloat16", 27: "uint16", 28: "uint32", 29: "uint64"},
}
_TENSOR, _STRING = 5, 6
_SCALARS = {2: "<q", 3: "<?", 4: "<d"}


@dataclass(frozen=True)
class Tensor:
    name: str
    element: str
    shape: tuple[int, ...]
    dim_order: tuple[int, ...]
    """The axes from outermost to innermost in memory."""

    @property
    def spec(self) -> ValueSpec:
        return ValueSpec(self.name, f"tensor({self.element})", list(self.shape))

    @property
    def byte_size(self) -> int:
        return math.prod(self.shape) * numpy_dtype(self.element).itemsize

    def to_bytes(self, array: np.ndarray) -> bytes:
        return array.transpose(self.dim_order).tobytes()

    def from_bytes(self, content: bytes) -> np.ndarray:
        stored = np.frombuffer(content, numpy_dtype(self.element)).reshape([self.shape[at] for at in self.dim_order])
        return stored.transpose(np.argsort(self.dim_order).tolist()).copy()


@dataclass(frozen=True)
class Scalar:
    """A number that the export fixed, and that a call must still pass."""

    value: int | float | bool
    packed: bytes


@dataclass(frozen=True)
class Program:
    path: Path
    method: str
    method_is_first: bool
    inputs: tuple[Tensor | Scalar, ...]
    outputs: tuple[Tensor | None, ...]
    """None for what is no tensor."""
    delegates: tuple[str, ...]

    @property
    def signature(self) -> Signature:
        inputs = tuple(each.spec for each in self.inputs if isinstance(each, Tensor))
        return Signature(inputs, tuple(each.spec for each in self.outputs if each))

    def raw_inputs(self, feed: Feed) -> list[bytes]:
        """A valid feed as the runners read it."""
        return [each.to_bytes(feed[each.name]) if isinstance(each, Tensor) else each.packed for each in self.inputs]


class _Table:
    def __init__(self, content: Any, pointer: int) -> None:
        self._content = content
        self._table = Table(content, pointer + self._at("<I", pointer))

    def _at(self, form: str, position: int) -> Any:
        return struct.unpack_from(form, self._content, position)[0]

    def _offset(self, field: int) -> int:
        return self._table.Offset(4 + 2 * field)

    def number(self, field: int, form: str) -> Any:
        offset = self._offset(field)
        return self._at(form, self._table.Pos + offset) if offset else struct.unpack_from(form, bytes(8))[0]

    def text(self, field: int) -> str:
        return self._table.String(self._table.Pos + offset).decode() if (offset := self._offset(field)) else ""

    def table(self, field: int) -> "_Table":
        return _Table(self._content, self._table.Pos + self._offset(field))

    def _positions(self, field: int, size: int) -> range:
        if not (offset := self._offset(field)):
            return range(0)
        start = self._table.Vector(offset)
        return range(start, start + size * self._table.VectorLen(offset), size)

    def numbers(self, field: int, form: str) -> tuple[int, ...]:
        return tuple(self._at(form, position) for position in self._positions(field, struct.calcsize(form)))

    def tables(self, field: int) -> list["_Table"]:
        return [_Table(self._content, position) for position in self._positions(field, 4)]


def read_program(path: Path) -> Program:
    path = path.expanduser().absolute()
    if not path.is_file():
        raise InputError(f"The program {path} does not exist.")
    with path.open("rb") as file:
        start = file.read(40)
        if start.startswith(b"version https://git-lfs"):
            raise InputError(f"{path} is a Git LFS pointer, not the program. Fetch it with `git lfs pull`.")
        if start[4:8] != IDENTIFIER:
            raise InputError(f"{path} is {'not an ExecuTorch program' if start else 'empty'}.")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            try:
                root = _Table(content, 0)
                # The extended header, if there is one, says where the segments start.
                base = struct.unpack_from("<Q", start, 24)[0] if start[8:10] == b"eh" else 0
                ends = [base + each.number(0, "<Q") + each.number(1, "<Q") for each in root.tables(4)]
                if max(ends, default=0) > len(content):
                    raise InputError(f"{path} is cut off: it has {len(content):,} of {max(ends):,} bytes.")
                return _read(path, root.tables(1))
            except InputError:
                raise
            except (struct.error, LookupError, TypeError, ValueError, StopIteration) as error:
                raise InputError(f"{path} is cut off or damaged.") from error


def _read(path: Path, plans: list[_Table]) -> Program:
    methods = {plan.text(0): plan for plan in plans}
    first = next(iter(methods))
    name = "forward" if "forward" in methods else first
    values = methods[name].tables(2)
    inputs = [_input(path, values[at], f"input_{n}") for n, at in enumerate(methods[name].numbers(3, "<i"))]
    outputs = [_tensor(path, values[at], f"output_{n}") for n, at in enumerate(methods[name].numbers(4, "<i"))]
    if not any(outputs):
        raise InputError(f"The method '{name}' of {path} returns no tensor.")
    if NAMES_METHOD in methods:
        stored = next(value for value in methods[NAMES_METHOD].tables(2) if value.number(0, "<B") == _STRING)
        names = json.loads(stored.table(1).text(0))
        if names["version"] > NAMES_VERSION:
            raise InputError(f"{path} was written by a newer hotlap. Upgrade hotlap.")
        inputs, outputs = _named(inputs, names["inputs"]), _named(outputs, names["outputs"])
    delegates = tuple(dict.fromkeys(delegate.text(0) for delegate in methods[name].tables(7)))
    return Program(path, name, name == first, tuple(inputs), tuple(outputs), delegates)


def _named(tensors: list[Any], names: list[str]) -> list[Any]:
    return [replace(tensor, name=name) for tensor, name in zip(tensors, names, strict=True)]


def _input(path: Path, value: _Table, name: str) -> Tensor | Scalar:
    if tensor := _tensor(path, value, name):
        return tensor
    if not (form := _SCALARS.get(value.number(0, "<B"))):
        raise InputError(f"{name} of {path} is neither a tensor nor a number, so no file can hold it.")
    number = value.table(1).number(0, form)
    return Scalar(number, struct.pack(form, number))


def _tensor(path: Path, value: _Table, name: str) -> Tensor | None:
    if value.number(0, "<B") != _TENSOR:
        return None
    tensor = value.table(1)
    code, shape = tensor.number(0, "<b"), tensor.numbers(2, "<i")
    if code not in _ELEMENTS:
        raise InputError(f"{name} of {path} has ExecuTorch's scalar type {code}, which hotlap does not handle.")
    return Tensor(name, _ELEMENTS[code], shape, tensor.numbers(3, "<B") or tuple(range(len(shape))))
