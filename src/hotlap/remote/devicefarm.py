"""devicefarm://, through Samsung's devicefarm-cli, on the device that the user has reserved with it."""

import base64
import contextlib
import math
import posixpath
import shutil
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from shlex import quote

from hotlap.errors import DeviceError, InputError
from hotlap.remote.client import Finished, call
from hotlap.remote.transport import CLEAR, PULL_SECONDS, Transport, transfer_seconds

_PROGRAM = "devicefarm-cli"
_LATE_SECONDS = 3.0
"""A download can appear a moment after the tool has ended."""
LEASE_SECONDS = 120
"""The device removes a run's folder when it has heard nothing for this long, beyond a call's own time limit."""
_LEASE = ".lease"
_CLEAR_WHEN_EXPIRED = f"""\
left={LEASE_SECONDS} last=
while [ -d "$folder" ] && [ "$left" -gt 0 ]; do
  touch -c "$folder"; sleep 1; left=$((left - 1))
  read -r seconds mark <"$folder/{_LEASE}" && [ "$mark" != "$last" ] && last=$mark left=$seconds
done
{CLEAR}
"""


def _one_line(script: str) -> str:
    """The tool is closed, and is known to pass on only single lines with no quotes or $ in them."""
    return f"echo {base64.b64encode(script.encode()).decode()} | base64 -d | sh"


class DeviceFarm(Transport):
    address = "devicefarm://"
    umask = "000"  # its transfers may run as another user: Samsung's own scripts open their folders to all
    is_shared = True
    patience = 120.0

    def __init__(self, place: str) -> None:
        if place:
            raise InputError(f"devicefarm:// takes no name: it is the device that you reserved with `{_PROGRAM} -Q`.")
        if not (program := shutil.which(_PROGRAM)):
            raise DeviceError(f"{_PROGRAM} was not found on the PATH. Get it from Samsung's SoC developer site.")
        self._program, self._watched, self._turn = program, "", threading.RLock()

    def shell(self, script: str, timeout: float, on_line: Callable[[str], None] | None = None) -> Finished:
        with self._turn:
            script = f"{self._lease(timeout)}\n{script}\n{self._lease(0)}"
            return call([self._program, "-E", _one_line(script)], timeout, on_line=on_line)

    def _lease(self, seconds: float) -> str:
        if not self._watched:
            return ""
        terms = f"{math.ceil(seconds) + LEASE_SECONDS} {uuid.uuid4().hex[:8]}"
        return f"{{ echo {terms} >{quote(f'{self._watched}/{_LEASE}')}; }} 2>/dev/null"

    def _transfer(self, arguments: list[str], seconds: float) -> Finished:
        with self._turn:
            call([self._program, "-E", _one_line(self._lease(seconds) or ":")], self.patience)
            return call([self._program, *arguments], seconds)

    @contextlib.contextmanager
    def watching(self, folder: str) -> Iterator[None]:
        """With a lease that each call renews, since the tool is not known to take two calls at once."""
        ended = threading.Event()

        def renew() -> None:
            while not ended.wait(LEASE_SECONDS / 4):
                with contextlib.suppress(DeviceError):
                    self.shell("", self.patience)

        self._watched = folder
        detached = f"folder={quote(folder)} setsid sh -c {quote(_CLEAR_WHEN_EXPIRED)} </dev/null >/dev/null 2>&1 &"
        self.shell(f"trap '' HUP; {detached}", self.patience)
        threading.Thread(target=renew, daemon=True).start()
        try:
            yield
        finally:
            ended.set()
            self._watched = ""

    def no_answer(self, finished: Finished) -> str:
        return f"{super().no_answer(finished)} Reserve a device with `{_PROGRAM} -Q`, and wait until -C says assigned."

    def push(self, file: Path, destination: str, on_bytes: Callable[[int], None]) -> None:
        folder, name = posixpath.split(destination)
        size = file.stat().st_size
        with tempfile.TemporaryDirectory(prefix="hotlap-") as scratch:
            named = shutil.copyfile(file, Path(scratch, name))  # -U keeps the file's name
            finished = self._transfer(["-U", str(named), folder], transfer_seconds(size))
        if finished.status != 0:
            raise self.transfer_failed("Uploading to", finished)
        on_bytes(size)

    def pull(self, folder: str, destination: Path) -> None:
        with tempfile.TemporaryDirectory(dir=destination.parent.absolute()) as scratch:
            finished = self._transfer(["-D", folder, scratch], PULL_SECONDS)
            copy = Path(scratch, posixpath.basename(folder))  # -D puts the folder inside the one that it is given
            deadline = time.monotonic() + _LATE_SECONDS
            while finished.status == 0 and not copy.is_dir() and time.monotonic() < deadline:
                time.sleep(0.1)
            if finished.status != 0 or not copy.is_dir():
                raise self.transfer_failed("Downloading from", finished)
            copy.rename(destination)


connect = DeviceFarm
