"""PyTorch modules as sources: loading them, flattening their calls, and converting them to ONNX.

Importing this package loads no torch; its modules do.
"""

import os
import re
import sys
from pathlib import Path

from hotlap.model.hub import is_repository, short_name

_REFERENCE = re.compile(r"(?P<where>.+\.py|[A-Za-z_][\w.]+):(?P<name>[A-Za-z_][\w.]*)")
PICKLE_SUFFIXES = (".pt", ".pth", ".pkl", ".ckpt", ".bin")
UNTRAINED = "random, untrained weights"


def split_reference(text: str) -> tuple[str, str] | None:
    """The two halves of `file.py:name` or `package.module:name`, or None for any other text."""
    found = _REFERENCE.fullmatch(text)
    return (found["where"], found["name"]) if found and not Path(text).exists() else None


def name_of(text: str) -> str:
    if is_repository(text):
        return short_name(text)
    reference = split_reference(text)
    return reference[1].rpartition(".")[2] if reference else Path(text).stem


def is_module(model: object) -> bool:
    """Whether this is a PyTorch module, opened or not, or names one. Imports nothing."""
    if isinstance(model, str | os.PathLike):
        suffix = Path(model).suffix.lower()
        return split_reference(os.fspath(model)) is not None or suffix in (".pt2", ".py", *PICKLE_SUFFIXES)
    if (loading := sys.modules.get(f"{__name__}.loading")) and isinstance(model, loading.Opened):
        return True
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(model, torch.nn.Module | torch.export.ExportedProgram)
