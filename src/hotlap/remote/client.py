"""Running a transport's local program (ssh, adb, devicefarm-cli) under a time limit, with no shell."""

import contextlib
import queue
import subprocess
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import IO

import psutil

from hotlap.errors import DeviceError

KEPT_LINES = 200
_LONGEST_LINE = 1 << 20
_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Finished:
    status: int | None
    """None if it ran out of time."""
    lines: list[str]
    """The end of its stdout."""
    errors: str

    @property
    def said(self) -> str:
        """Both streams, since adb prints some of its errors on stdout."""
        return last_words([*self.lines, *self.errors.splitlines()])


def last_words(lines: Iterable[str], count: int = 3) -> str:
    """Printable text only: what a target prints must not drive the user's terminal."""
    cleaned = ("".join(filter(str.isprintable, line)).strip() for line in lines)
    return " | ".join([line[:300] for line in cleaned if line][-count:]).rstrip(".")


def call(
    command: Sequence[str],
    timeout: float,
    *,
    feed: Iterable[bytes] = (),
    on_line: Callable[[str], None] | None = None,
    into: IO[bytes] | None = None,
) -> Finished:
    """`feed` is its stdin. Its stdout goes to `into`, or line by line to `on_line`."""
    # A file, not a pipe: the server that ssh or adb leaves running would hold a pipe open.
    with tempfile.TemporaryFile() as errors:
        try:
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=into or subprocess.PIPE, stderr=errors)
        except OSError as error:
            raise DeviceError(f"{command[0]} could not be started ({error.strerror}).") from error
        threading.Thread(target=_write, args=(process.stdin, feed), daemon=True).start()
        deadline = time.monotonic() + timeout
        kept: deque[str] = deque(maxlen=KEPT_LINES)
        status = None
        try:
            for line in _lines(process, deadline):
                kept.append(line)
                if on_line:
                    on_line(line)
            with contextlib.suppress(subprocess.TimeoutExpired):
                status = process.wait(max(0, deadline - time.monotonic()))
        finally:
            if process.poll() is None:
                _kill(process)
        errors.seek(max(0, errors.seek(0, 2) - 8192))
        return Finished(status, list(kept), errors.read().decode(errors="replace"))


def _write(stream: IO[bytes], chunks: Iterable[bytes]) -> None:
    with contextlib.suppress(OSError), stream:  # the exit status and the checks on what arrived tell of a failure
        for chunk in chunks:
            stream.write(chunk)


def _lines(process: subprocess.Popen[bytes], deadline: float) -> Iterable[str]:
    if (stream := process.stdout) is None:
        return
    inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def read() -> None:
        with stream:
            while line := stream.readline(_LONGEST_LINE):
                inbox.put(line)
        inbox.put(b"")

    threading.Thread(target=read, daemon=True).start()
    idle_polls = 0
    # After the program has ended, something that it started may still hold the pipe.
    while time.monotonic() < deadline and idle_polls < 10:
        try:
            line = inbox.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            idle_polls += process.poll() is not None
            continue
        if not line:
            return
        yield line.decode(errors="replace").rstrip("\r\n")


def _kill(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(process.pid).children(recursive=True):
            if "fork-server" not in child.cmdline():  # adb's server is the user's, whoever started it
                child.kill()
    process.kill()
    process.wait()
