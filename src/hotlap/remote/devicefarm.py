"""devicefarm://, through Samsung's devicefarm-cli, on the device that the user has reserved with it."""

import posixpath
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from hotlap.errors import DeviceError, InputError
from hotlap.remote.client import Finished, call
from hotlap.remote.transport import PULL_SECONDS, Transport, transfer_seconds

_PROGRAM = "devicefarm-cli"
_LATE_SECONDS = 3.0
"""A download can appear a moment after the tool has ended."""


class DeviceFarm(Transport):
    address = "devicefarm://"
    umask = "000"  # its transfers may run as another user: Samsung's own scripts open their folders to all
    patience = 120.0

    def __init__(self, place: str) -> None:
        if place:
            raise InputError(f"devicefarm:// takes no name: it is the device that you reserved with `{_PROGRAM} -Q`.")
        if not (program := shutil.which(_PROGRAM)):
            raise DeviceError(f"{_PROGRAM} was not found on the PATH. Get it from Samsung's SoC developer site.")
        self._program = program

    def shell(self, script: str, timeout: float, on_line: Callable[[str], None]) -> Finished:
        return call([self._program, "-E", script], timeout, on_line=on_line)

    def no_answer(self, finished: Finished) -> str:
        return f"{super().no_answer(finished)} Reserve a device with `{_PROGRAM} -Q`, and wait until -C says assigned."

    def push(self, file: Path, destination: str, on_bytes: Callable[[int], None]) -> None:
        folder, name = posixpath.split(destination)
        size = file.stat().st_size
        with tempfile.TemporaryDirectory(prefix="hotlap-") as scratch:
            named = shutil.copyfile(file, Path(scratch, name))  # -U keeps the file's name
            finished = call([self._program, "-U", str(named), folder], transfer_seconds(size))
        if finished.status != 0:
            raise self.transfer_failed("Uploading to", finished)
        on_bytes(size)

    def pull(self, folder: str, destination: Path) -> None:
        with tempfile.TemporaryDirectory(dir=destination.parent.absolute()) as scratch:
            finished = call([self._program, "-D", folder, scratch], PULL_SECONDS)
            copy = Path(scratch, posixpath.basename(folder))  # -D puts the folder inside the one that it is given
            deadline = time.monotonic() + _LATE_SECONDS
            while finished.status == 0 and not copy.is_dir() and time.monotonic() < deadline:
                time.sleep(0.1)
            if finished.status != 0 or not copy.is_dir():
                raise self.transfer_failed("Downloading from", finished)
            copy.rename(destination)


connect = DeviceFarm
