"""Settings of the machine: a keyword wins, then HOTLAP_<NAME>, then the default."""

import os
import sys
from pathlib import Path

StrPath = str | os.PathLike[str]


def setting(name: str) -> str | None:
    return os.environ.get(f"HOTLAP_{name.upper()}", "").strip() or None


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
