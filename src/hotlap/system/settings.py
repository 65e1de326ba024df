"""Settings of the machine: a keyword wins, then HOTLAP_<NAME>, then the default."""

import contextlib
import math
import os
import stat
import sys
import tempfile
from pathlib import Path

from hotlap.errors import InputError
from hotlap.system.permissions import OWNER, close_to_others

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
    """The cache folder. It may not exist yet: write in it after `make_cache_folder`."""
    if chosen := cache_dir or setting("cache"):
        try:
            return Path(chosen).expanduser().absolute()
        except RuntimeError:
            raise InputError(
                f"The cache {chosen} starts at a home folder, and there is none. Give its full path."
            ) from None
    usual = _usual_cache()
    if usual and os.path.isdir(usual):  # noqa: PTH112 - Path.is_dir raises below a folder that is closed
        close_to_others(usual)  # it holds copies of models
        return usual
    if usual and os.access(next(filter(os.path.exists, usual.parents), usual), os.W_OK | os.X_OK):
        return usual
    # With nowhere to write, whoever needs the cache says so, and loading a model goes on without.
    return _temporary_cache() or usual or Path("/.cache/hotlap")


def make_cache_folder(folder: Path) -> None:
    """Make what is missing of a folder in a cache, for this user alone: it will hold models or facts about samples."""
    if not folder.parent.exists():
        make_cache_folder(folder.parent)
    folder.mkdir(OWNER, exist_ok=True)


def _usual_cache() -> Path | None:
    variable, below_home = {"win32": ("LOCALAPPDATA", "AppData/Local"), "darwin": ("", "Library/Caches")}.get(
        sys.platform, ("XDG_CACHE_HOME", ".cache")
    )
    try:
        return Path(os.environ.get(variable) or Path.home() / below_home, "hotlap").absolute()
    except RuntimeError:  # a container's user may have no HOME and no entry in passwd
        return None


def _temporary_cache() -> Path | None:
    """Anyone can take a name there, and a cache holds code to run, so it must prove to be this user's alone."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            folder = Path(tempfile.gettempdir(), f"hotlap-cache-{os.geteuid()}")
            folder.mkdir(OWNER, exist_ok=True)
            status = folder.lstat()
            if status.st_uid == os.geteuid() and stat.S_ISDIR(status.st_mode) and not status.st_mode & 0o077:
                return folder
    return None
