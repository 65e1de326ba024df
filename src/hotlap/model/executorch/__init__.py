"""ExecuTorch programs (.pte): lowering a module to one, reading one, and running one on this machine."""

from typing import Any

IDENTIFIER = b"ET12"
"""A program's bytes 4 to 7."""


def is_program_in_memory(model: Any) -> bool:
    """Whether it is a program's bytes, or what `to_executorch()` returns. Imports nothing."""
    if isinstance(model, bytes | bytearray | memoryview):
        return model[4:8] == IDENTIFIER
    kinds = type(model).__mro__
    return any(kind.__module__.startswith("executorch.exir") for kind in kinds) and hasattr(type(model), "buffer")
