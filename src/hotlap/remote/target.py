"""Which remote target the caller asked for, checked."""

import importlib
import logging
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hotlap.errors import InputError
from hotlap.system.settings import StrPath, setting

if TYPE_CHECKING:
    from hotlap.remote.transport import Transport

TRANSPORTS = ("ssh", "adb", "devicefarm")
"""Each is a module of this package with a function `connect(place)`."""
RUNNER_KINDS = ("generic", "enn")
KEYWORDS = ("on", "runner", "runner_kind", "remote_dir", "remote_python", "remote_timeout", "chipset")
PROGRESS_LOG = "hotlap.remote.progress"


@dataclass(frozen=True)
class Remote:
    scheme: str
    place: str
    """What follows the scheme."""
    runner: Path | None = None
    runner_kind: str | None = None
    folder: str | None = None
    python: str | None = None
    timeout: float | None = None
    """Seconds for one command on the target. None leaves it to the job."""
    chipset: str | None = None

    @classmethod
    def of(
        cls,
        on: str | None,
        runner: StrPath | None = None,
        runner_kind: str | None = None,
        remote_dir: StrPath | None = None,
        remote_python: StrPath | None = None,
        remote_timeout: float | None = None,
        chipset: str | None = None,
    ) -> "Remote | None":
        """From the public keywords. None means this machine."""
        if chipset is not None and runner is None:
            raise InputError("A chipset is for tuning with a runner. Give --on and --runner too.")
        if on is None:
            if any(given is not None for given in (runner, runner_kind, remote_dir, remote_python, remote_timeout)):
                raise InputError("--runner and the --remote options are for a remote target. Name one with --on.")
            return None
        scheme, separator, place = str(on).partition("://")
        if not separator or scheme not in (*TRANSPORTS, "ray"):
            raise InputError(
                f"A target is ssh://[user@]host[:port], adb://[serial], devicefarm:// or ray://host:port, not {on!r}."
            )
        if scheme == "ray" and runner is not None:
            raise InputError("--runner is for ssh://, adb:// and devicefarm:// targets, not for Ray.")
        folder, python = remote_dir or setting("remote_dir"), remote_python or setting("remote_python")
        if folder and re.search(r"[\x00-\x1f]", str(folder)):
            raise InputError("The remote folder's name cannot hold a line break or another control character.")
        return cls(
            scheme,
            place.removesuffix("/"),
            *checked_runner(runner, runner_kind),
            str(folder) if folder else None,
            str(python) if python else None,
            _seconds(setting("remote_timeout") if remote_timeout is None else remote_timeout),
            chipset,
        )

    @classmethod
    def among(cls, keywords: Mapping[str, Any]) -> "Remote | None":
        """From all of a function's keywords."""
        return cls.of(*map(keywords.get, KEYWORDS))

    def __str__(self) -> str:
        return f"{self.scheme}://{self.place}"

    def connect(self) -> "Transport":
        if self.scheme not in TRANSPORTS:
            raise InputError("A ray:// target is for `tune` and `devices`. To use one machine, name it with ssh://.")
        return importlib.import_module(f"{__package__}.{self.scheme}").connect(self.place)


def tell(message: str) -> None:
    """Progress, which the command line shows."""
    logging.getLogger(PROGRESS_LOG).info("%s", "".join(filter(str.isprintable, message)))


def checked_runner(runner: StrPath | None, kind: str | None) -> tuple[Path | None, str | None]:
    if kind is not None and (runner is None or kind not in RUNNER_KINDS):
        raise InputError(f"--runner-kind is {' or '.join(RUNNER_KINDS)}, and goes with --runner.")
    if runner is None:
        return None, None
    path = Path(runner).expanduser().absolute()
    if not path.is_file():
        raise InputError(f"The runner {path} is not a file. Give its path on this machine; hotlap uploads it.")
    return path, kind or ("enn" if "enn" in re.split(r"[^a-z]+", path.name.lower()) else "generic")


def _seconds(value: str | float | None) -> float | None:
    if value is None:
        return None
    try:
        if 0 < float(value) < math.inf:
            return float(value)
    except (TypeError, ValueError):
        pass
    raise InputError(f"The remote time limit must be a number of seconds above 0, not {value!r}.")
