"""What every way of reaching a device offers: run, push and pull."""

import contextlib
import math
import re
import shlex
import threading
import uuid
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from hotlap.errors import DeviceError
from hotlap.remote.client import KEPT_LINES, Finished, last_words

ANDROID_FOLDER = "/data/local/tmp"
JOB_FILE = ".job"
"""In a command's folder while it runs: its process group."""
_STOP_JOB = 'kill -s KILL -- "-$job" || { pkill -KILL -P "$job"; kill -s KILL "$job"; }'
GRACE_SECONDS = 10
"""The target's own limit ends a command first; this much later, the host stops waiting."""
_HEARTBEAT = "\x06"
_LONGEST_RUN_SECONDS = 30 * 86400
_WATCH_START_SECONDS = 5

# Plain POSIX sh, for dash, BusyBox and Android's mksh. Ending a client does not end its remote command, so a watcher
# writes a byte each second, and ends the job when nobody reads it any more or when its time is up. The last line
# carries the status, because adb exits 0 when its daemon dies and the farm's tool may always do so.
_STOP = f"{{ {_STOP_JOB}; }} 2>/dev/null"
_ABANDON = '[ -z "$folder" ] || rm -rf "$folder"'
_WATCHER = f"""\
while [ "$left" -gt 0 ]; do
  sleep 1 >/dev/null
  printf "\\006" || {{ {_STOP}; {_ABANDON}; exit; }}
  left=$((left - 1))
done
echo "$mark:timeout"; {_STOP}
"""
_SUPERVISOR = f"""\
alone=; command -v setsid >/dev/null 2>&1 && alone=setsid
$alone sh -c "$task" </dev/null 2>&1 &
job=$!
trap '' HUP PIPE
[ -z "$folder" ] || {{ echo "$job" >"$folder/{JOB_FILE}"; }} 2>/dev/null
export job folder left mark
$alone sh -c {shlex.quote(_WATCHER)} </dev/null 2>/dev/null &
watcher=$!
wait "$job" 2>/dev/null; status=$?
{{ kill -s KILL "$watcher"; kill -s KILL -- "-$watcher"; kill -s KILL -- "-$job"; wait "$watcher"; }} 2>/dev/null
[ -z "$folder" ] || rm -f "$folder/{JOB_FILE}"
echo "$mark:$status" || {_ABANDON}
"""
CLEAR = f'job=$(cat "$folder/{JOB_FILE}" 2>/dev/null) && [ -n "$job" ] && {{ {_STOP}; sleep 1; }}; rm -rf "$folder"'
"""Ends whatever still runs in $folder, and removes it."""
# The touch tells other runs that the folder is in use.
_CLEAR_WHEN_UNREAD = f"""\
trap '' HUP PIPE
while [ -d "$folder" ] && printf "\\006\\n" 2>/dev/null; do touch -c "$folder"; sleep 1; done
{CLEAR}
"""


class RanOutOfTime(DeviceError):
    pass


class Disconnected(DeviceError):
    pass


class _WatchEnded(Exception):
    pass


@dataclass(frozen=True)
class Reply:
    status: int
    lines: list[str]
    """The end of its stdout and stderr."""

    @property
    def said(self) -> str:
        return last_words(self.lines)


class Transport(ABC):
    address: str
    default_folder = ANDROID_FOLDER
    umask = "077"
    is_shared = False
    """Others get the same account after this user, so nothing may stay there."""
    patience = 60.0
    """Seconds for a command that should be instant."""

    @abstractmethod
    def shell(self, script: str, timeout: float, on_line: Callable[[str], None]) -> Finished:
        """Give a script to the target's sh."""

    @abstractmethod
    def push(self, file: Path, destination: str, on_bytes: Callable[[int], None]) -> None:
        """Copy a file to an absolute path in an existing folder. `on_bytes` hears how much has gone."""

    @abstractmethod
    def pull(self, folder: str, destination: Path) -> None:
        """Make `destination`, which does not exist yet, a copy of a folder."""

    def close(self) -> None:  # noqa: B027 - most have nothing to close
        pass

    @contextlib.contextmanager
    def watching(self, folder: str) -> Iterator[None]:
        """Have the target remove a folder if this process or the connection is lost, in or between commands."""
        started, ended = threading.Event(), threading.Event()

        def on_line(line: str) -> None:
            if ended.is_set():
                raise _WatchEnded
            if _HEARTBEAT in line:
                started.set()

        def watch() -> None:
            with contextlib.suppress(_WatchEnded, DeviceError):
                self.shell(f"folder={shlex.quote(folder)}\n{_CLEAR_WHEN_UNREAD}", _LONGEST_RUN_SECONDS, on_line)
            started.set()

        threading.Thread(target=watch, daemon=True).start()
        try:
            started.wait(_WATCH_START_SECONDS)
            yield
        finally:
            ended.set()

    def no_answer(self, finished: Finished) -> str:
        """Why a command never started."""
        return f"Could not reach {self.address}: {finished.said or 'it gave no answer'}."

    def run(
        self,
        script: str,
        *,
        folder: str = "",
        timeout: float | None = None,
        on_line: Callable[[str], None] | None = None,
        doing: str = "A command",
    ) -> Reply:
        """Run a script to its end, or raise. If the connection drops, the target removes `folder`, where it runs."""
        seconds, mark = math.ceil(timeout or self.patience), f"hotlap-{uuid.uuid4().hex[:12]}"
        task = f"umask {self.umask}; cd {shlex.quote(folder or '.')} || exit\n{script}"
        settings = {"task": task, "folder": folder, "left": str(seconds), "mark": mark}
        preamble = " ".join(f"{name}={shlex.quote(value)}" for name, value in settings.items())
        marks: list[str] = []
        lines: deque[str] = deque(maxlen=KEPT_LINES)

        def read(line: str) -> None:
            line = line.replace(_HEARTBEAT, "")
            running = marks == ["start"]  # the rest is the chatter of a login or of the farm's tool
            if found := re.search(rf"{mark}:(\w+)", line):
                marks.append(found[1])
                line = line[: found.start()]
            if running and line:
                lines.append(line)
                if on_line:
                    on_line(line)

        finished = self.shell(f'{preamble}\necho "$mark:start"\n{_SUPERVISOR}', seconds + GRACE_SECONDS, read)
        if "timeout" in marks:
            raise RanOutOfTime(
                f"{doing} on {self.address} did not finish in {seconds} s, and was stopped. "
                "If it needs longer, raise --remote-timeout."
            )
        if marks and marks[-1].isdigit():
            return Reply(int(marks[-1]), list(lines))
        if not marks:
            raise Disconnected(self.no_answer(finished))
        cause = "it stopped answering" if finished.status is None else last_words(finished.errors.splitlines(), 1)
        raise Disconnected(
            f"The connection to {self.address} dropped{f' ({cause})' if cause else ''}. "
            f"{doing} did not finish, and nothing of it was kept. Check the connection and try again."
        )

    def transfer_failed(self, doing: str, finished: Finished) -> DeviceError:
        cause = "it took too long" if finished.status is None else finished.said or "the connection dropped"
        return DeviceError(f"{doing} {self.address} failed: {cause}.")


def transfer_seconds(size: float) -> float:
    """Time enough at 50 kB/s."""
    return 120 + size / 50_000


PULL_SECONDS = 3600.0
