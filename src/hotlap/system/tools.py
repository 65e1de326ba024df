"""Vendor tools and system files, either of which may be missing or stuck."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class ToolResult:
    status: int | None
    """The exit status; None if the tool could not start or did not finish."""
    output: str
    """Its stdout and stderr, or why there is no status."""

    @property
    def ok(self) -> bool:
        return self.status == 0


def run_tool(command: Sequence[str], timeout: float) -> ToolResult:
    """Run a command, and return within `timeout` seconds whatever it does."""
    # A file, not a pipe: a stuck tool's children would hold a pipe open. Its own group keeps Ctrl-C from it.
    with tempfile.TemporaryFile() as output:
        try:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
        except OSError as error:
            return ToolResult(None, f"could not start ({error.strerror})")
        try:
            process.wait(timeout)
        except subprocess.TimeoutExpired:
            return ToolResult(None, f"did not finish in {timeout:g} s")
        finally:
            if process.returncode is None:
                _kill(process)
        output.seek(0)
        return ToolResult(process.returncode, output.read().decode(errors="replace"))


def _kill(process: subprocess.Popen[bytes]) -> None:
    # A process blocked inside a driver cannot die, so the wait is short.
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        if sys.platform == "win32":
            process.kill()
        else:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait(0.2)


def read_text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def read_number(path: Path) -> int | None:
    """A sysfs file that holds one decimal or 0x-prefixed number."""
    try:
        return int(read_text(path), 0)
    except ValueError:
        return None
