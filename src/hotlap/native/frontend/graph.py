"""The graph that the front end works on: ONNX's operators broken into few kinds of nodes."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hotlap.native.program import Node, Segment

FOREIGN = "Foreign"
"""The op of a node that is left to ONNX Runtime."""


def as_array(constant: Any) -> np.ndarray:
    """Not np.asarray, which under NumPy 1 turns onnx_ir's tensors of every type into float64."""
    return constant if isinstance(constant, np.ndarray) else constant.numpy()


@dataclass(eq=False)
class Part:
    """A node, and where it came from. Until fusion, an elementwise step is a node of its own."""

    op: str
    inputs: list[str]
    outputs: list[str]
    settings: dict[str, Any]
    origins: list[int]
    """The places of the ONNX nodes that it stands for."""
    is_known: bool
    """Its outputs depend on shapes alone."""

    def stored(self) -> Node:
        return Node(self.op, self.inputs, self.outputs, self.settings)


@dataclass
class Graph:
    outputs: list[str]
    parts: list[Part] = field(default_factory=list)
    """Each after those that it reads."""
    dtypes: dict[str, str] = field(default_factory=dict)
    constants: dict[str, Any] = field(default_factory=dict)
    """Arrays, or tensors that are read when they are turned into one."""
    shapes: dict[str, tuple[int | None, ...]] = field(default_factory=dict)
    """As far as inference found them."""
    reasons: dict[int, str] = field(default_factory=dict)
    """By its place, why an ONNX node has no native form."""
    labelling: list[Segment] = field(default_factory=list)
    """What follows the parts, in Python."""

    def readers(self) -> dict[str, list[Part | None]]:
        """None stands for the caller."""
        readers: dict[str, list[Part | None]] = defaultdict(list, {name: [None] for name in self.outputs})
        for part in self.parts:
            for name in dict.fromkeys(part.inputs):
                readers[name].append(part)
        return readers

    def writers(self) -> dict[str, Part]:
        return {name: part for part in self.parts for name in part.outputs if name}

    def scalar(self, name: str) -> np.ndarray | None:
        constant = self.constants.get(name)
        return as_array(constant) if constant is not None and constant.size == 1 else None

    def holds_one_number(self, name: str) -> bool:
        return self.scalar(name) is not None or set(self.shapes.get(name, [None])) <= {1}

    def add_constant(self, value: Any, dtype: str = "float32") -> str:
        name = f"hotlap constant {len(self.constants)}"
        self.constants[name], self.dtypes[name] = np.asarray(value, dtype), dtype
        return name

    def replace(self, groups: list[tuple[list[Part], Part]]) -> None:
        """Put each group's new part where the last of its members was."""
        last = {members[-1]: part for members, part in groups}
        gone = {member for members, _ in groups for member in members}
        self.parts = [last.get(part, part) for part in self.parts if part in last or part not in gone]
