"""The errors that hotlap raises, each with the command line's exit status."""

import importlib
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
    except ImportError as error:
        raise DeviceError(
            f"This needs {module}, which could not be imported ({brief(error)}). "
            f'Install it from the hotlap checkout with: pip install ".[{extra}]"'
        ) from error
