"""ExecuTorch programs (.pte): lowering a module to one, reading one, and running one on this machine."""

import os
from pathlib import Path


def is_program(model: object) -> bool:
    return isinstance(model, str | os.PathLike) and Path(model).suffix.lower() == ".pte"
