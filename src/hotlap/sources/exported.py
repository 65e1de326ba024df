"""What `hotlap.export` returns. It is apart from the export, so that naming it loads no torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any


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
