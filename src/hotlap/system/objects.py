"""Facts about Python's own objects."""

import sys
from pathlib import Path
from typing import Any


def is_installed(module_name: str) -> bool:
    """Whether an imported module lies in site-packages, and so is no file of the user's own."""
    file = getattr(sys.modules.get(module_name), "__file__", None) or ""
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)


def slot_names(value: Any) -> list[str]:
    """Those that its classes declare, set or not."""
    return [name for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ()) if name[:2] != "__"]
