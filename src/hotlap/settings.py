"""Settings of the machine: a keyword wins, then HOTLAP_<NAME>, then the default."""

import contextlib
import math
import os
import sys
from pathlib import Path

from hotlap.errors import InputError

StrPath = str | os.PathLike[str]


def setting(name: str) -> str | None:
    return os.environ.get(f"HOTLAP_{name.upper()}", "").strip() or None


def seconds_setting(name: str) -> float | None:
    if (text := setting(name)) is None:
        return None
    with contextlib.suppress(ValueError):
        if 0 < (seconds := float(text)) < math.inf:
            return seconds
    raise InputError(f"HOTLAP_{name.upper()} must be a number of seconds above 0, not {text!r}.")


def cache_root(cache_dir: StrPath | None = None) -> Path:
    """The cache folder. It may not exist yet."""
    if chosen := cache_dir or setting("cache") or setting("cache_dir"):
        return Path(chosen).expanduser().absolute()
    if sys.platform == "win32":
        base = os.environ.get("LOCALAPPDATA") or Path.home() / "AppData" / "Local"
    elif sys.platform == "darwin":
        base = Path.home() / "Library" / "Caches"
    else:
        base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(base) / "hotlap"
