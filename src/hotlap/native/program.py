"""A compiled model as a plan stores it: fused nodes in JSON, and their weights in a file beside it.

It names no target and holds no machine code. Nothing in it is trusted: sizes come from the arrays themselves, and
every kernel's bounds from those sizes.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from hotlap.native.threads import aligned_bytes

FILE = "model.json"
_VERSION = 1
_DTYPES = ("float64", "float32", "int64", "int32", "int16", "int8", "uint8", "bool")


@dataclass
class Node:
    op: str
    inputs: list[str]
    """An optional one that is left out is ""."""
    outputs: list[str]
    settings: dict[str, Any] = field(default_factory=dict)


@dataclass
class Segment:
    """A stretch of the graph that runs in one call: its nodes natively, or else `model` in ONNX Runtime.

    The last may instead have the nodes of labels.py, which run in Python.
    """

    inputs: list[str]
    outputs: list[str]
    nodes: list[Node] = field(default_factory=list)
    shapes: list[str] = field(default_factory=list)
    """The inputs that are shapes of earlier tensors, whose values a schedule depends on."""
    example: list[list[Any]] = field(default_factory=list)
    """For each input, its type and a shape that it had, or its value if it is a shape. It is compiled for at load."""
    model: str | None = None
    """The tensor that holds an ONNX file."""
    has_layers: bool = False


def write_program(folder: Path, segments: list[Segment], tensors: Mapping[str, np.ndarray]) -> None:
    places = {}
    with (folder / FILE).with_suffix(".bin").open("wb") as file:
        for name, array in tensors.items():
            places[name] = {
                "dtype": array.dtype.name,
                "shape": array.shape,
                "offset": file.tell(),
                "size": array.nbytes,
            }
            file.write(np.ascontiguousarray(array).data)
    document = {"version": _VERSION, "segments": [asdict(segment) for segment in segments], "tensors": places}
    (folder / FILE).write_text(json.dumps(document), encoding="utf-8")


class StoredProgram:
    """Its tensors can be read for as long as its files stay."""

    def __init__(self, path: Path) -> None:
        document = json.loads(path.read_text(encoding="utf-8"))
        if document["version"] != _VERSION:
            raise ValueError(f"its program has version {document['version']}, and this hotlap reads {_VERSION}")
        self.segments = [
            Segment(**{**each, "nodes": [Node(**node) for node in each["nodes"]]}) for each in document["segments"]
        ]
        self.places: dict[str, dict[str, Any]] = document["tensors"]
        self._weights = path.with_suffix(".bin")

    def tensor(self, name: str) -> np.ndarray:
        place = self.places[name]
        dtype, shape, offset = place["dtype"], place["shape"], place["offset"]
        size = math.prod(shape) * np.dtype(dtype).itemsize if dtype in _DTYPES else -1
        if not 0 <= offset <= offset + size <= self._weights.stat().st_size:
            raise ValueError(f"the tensor {name[:100]!r} is not in its file")
        memory = aligned_bytes(size)
        with self._weights.open("rb") as file:
            file.seek(offset)
            file.readinto(memory.data)
        return memory.view(dtype).reshape(shape)
