"""The errors that hotlap raises, each with the command line's exit status."""

import importlib
import sys
from types import ModuleType


class HotlapError(Exception):
    """Base of every error that hotlap raises. The message names the cause and the next step."""

    exit_status = 2


class CheckError(HotlapError):
    """A check failed: a result is beyond its tolerance, or slower than its baseline."""

    exit_status = 1


class InputError(HotlapError, ValueError):
    """Bad usage or input."""

    exit_status = 2


class DeviceError(HotlapError):
    """A device, runtime or remote target is missing or failed."""

    exit_status = 3


def brief(error: BaseException, limit: int = 300) -> str:
    """Another library's error as one short line."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= limit else text[: limit - 1] + "…"


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:  # the second from a shared library that it loads
        raise DeviceError(
            f"This needs {module}, which could not be imported ({brief(error)}). "
            f"Install the extra hotlap[{extra}] with: {install_line(extra)}"
        ) from error


def install_line(extra: str) -> str:
    """It names the extra's own packages: hotlap is on no index, and the folder that it came from may be gone."""
    from importlib import metadata

    try:
        entries = [entry.partition(";") for entry in metadata.requires("hotlap") or ()]
    except metadata.PackageNotFoundError:
        entries = []
    packages = [f'"{package}"' for package, _, marker in entries if f"extra == '{extra}'" in marker]
    python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
    return f"{python} -m pip install " + (" ".join(packages) or f'".[{extra}]"  # in a checkout of hotlap')
