"""adb://, through the adb on the PATH and the user's own adb server, which is left running."""

import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path

from hotlap.errors import DeviceError, InputError
from hotlap.remote.client import Finished, call
from hotlap.remote.transport import PULL_SECONDS, Transport, transfer_seconds

_SERVER_SECONDS = 30
_ADVICE = {
    "unauthorized": "Unlock it and allow USB debugging in the dialog that it shows",
    "offline": "Reconnect it, or run `adb reconnect offline`",
    "no permissions": "Give your user access to the USB device (udev rules, or the plugdev group)",
    "authorizing": "Try again in a moment",
    "connecting": "Try again in a moment",
}


class Adb(Transport):
    def __init__(self, place: str) -> None:
        if not re.fullmatch(r"([\w\[][^\x00-\x1f]*)?", place):
            raise InputError(f"An adb target is adb://SERIAL, with a serial that `adb devices` lists, not {place!r}.")
        if not (program := shutil.which("adb")):
            raise DeviceError("adb was not found on the PATH. Install Android's platform tools.")
        self._program = program
        serial = self._choose(place or os.environ.get("ANDROID_SERIAL", ""))
        self.address = f"adb://{serial}"
        self._command = [program] if serial == "(no serial number)" else [program, "-s", serial]

    def _states(self) -> dict[str, str]:
        listed = call([self._program, "devices"], _SERVER_SECONDS)
        if listed.status != 0:
            raise DeviceError(f"`adb devices` failed: {listed.said or 'it gave no answer'}.")
        return dict(line.split("\t", 1) for line in listed.lines if "\t" in line)

    def _choose(self, serial: str) -> str:
        states = self._states()
        if serial not in states and re.fullmatch(r".+:\d+", serial):
            attempt = call([self._program, "connect", serial], _SERVER_SECONDS)
            if serial not in (states := self._states()):  # its exit status is 0 either way
                raise DeviceError(f"Could not reach adb://{serial}: {attempt.said or 'it gave no answer'}.")
        if not states:
            raise DeviceError("adb sees no device. Connect one, and turn on USB debugging in its developer options.")
        choices = ", ".join(f"adb://{name}" for name in states)
        if not serial and len(states) > 1:
            raise InputError(f"adb sees several devices. Choose one with --on: {choices}.")
        serial = serial or next(iter(states))
        if serial not in states:
            raise DeviceError(f"adb sees no device '{serial}'. It sees: {choices}.")
        if (state := states[serial]) != "device":
            advice = next((advice for sign, advice in _ADVICE.items() if state.startswith(sign)), "Boot it normally")
            raise DeviceError(f"adb://{serial} cannot be used: its state is '{state}'. {advice}.")
        return serial

    def shell(self, script: str, timeout: float, on_line: Callable[[str], None]) -> Finished:
        return call([*self._command, "shell", script], timeout, on_line=on_line)

    def push(self, file: Path, destination: str, on_bytes: Callable[[int], None]) -> None:
        size = file.stat().st_size
        finished = call([*self._command, "push", str(file.resolve()), destination], transfer_seconds(size))
        if finished.status != 0:
            raise self.transfer_failed("Uploading to", _without_summary(finished))
        on_bytes(size)

    def pull(self, folder: str, destination: Path) -> None:
        finished = call([*self._command, "pull", folder, str(destination.absolute())], PULL_SECONDS)
        if finished.status != 0:
            raise self.transfer_failed("Downloading from", _without_summary(finished))
        destination.mkdir(exist_ok=True)  # adb makes nothing of an empty folder


def _without_summary(finished: Finished) -> Finished:
    """adb prints "1 file pushed" even after a failure."""
    lines = [line for line in finished.lines if not re.search(r"\d+ files? (pushed|pulled)", line)]
    return Finished(finished.status, lines, finished.errors)


connect = Adb
