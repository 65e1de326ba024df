"""Files that a report is written to."""

import os
from pathlib import Path

from hotlap.errors import InputError
from hotlap.system.files import replacing_file
from hotlap.system.settings import StrPath

_SUFFIXES = {".html": (".html", ".htm"), ".csv": (".csv",), ".json": (".json",)}


def check(file: StrPath, suffix: str) -> Path:
    """Refuse, before the work is done, a path that cannot be written or that holds something else."""
    path = Path(file).expanduser()
    if path.exists() and not (path.is_file() and (path.suffix.lower() in _SUFFIXES[suffix] or not path.stat().st_size)):
        raise InputError(f"{path} exists and is not a {suffix} file, so it was left alone. Choose another name.")
    path = path.resolve()
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(f"Cannot write {file}: {path.parent} is not a folder that can be written to.")
    return path


def write(path: Path, content: str) -> None:
    with replacing_file(path) as scratch:
        scratch.write_text(content, encoding="utf-8", errors="replace", newline="")
