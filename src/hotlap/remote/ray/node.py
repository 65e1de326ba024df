"""What runs in a Ray worker. It is sent by value and imports no hotlap, which the nodes need not have."""

import contextlib
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

_WATCHED = (
    # The pipe closes when the worker dies, which must end the job too.
    # It is moved off stdin, since on Windows a read there blocks the loading of DLLs such as NumPy's.
    "import os, runpy, sys, threading\n"
    "pipe = os.dup(0)\n"
    "os.dup2(os.open(os.devnull, os.O_RDONLY), 0)\n"
    "threading.Thread(target=lambda: (os.read(pipe, 1), os._exit(1)), daemon=True).start()\n"
    "sys.argv = sys.argv[1:]\n"
    "runpy.run_path(sys.argv[0], run_name='__main__')"
)
_CLEARER = (
    # Several times, since the job may write until it has ended too.
    "import os, shutil, sys, time\n"
    "os.read(0, 1)\n"
    "for _ in range(5): shutil.rmtree(sys.argv[1], ignore_errors=True); time.sleep(1)"
)
# Ray kills a worker's own children with it.
_AS_AN_ORPHAN = (
    "import subprocess, sys; subprocess.Popen([sys.executable, '-I', *sys.argv[1:]], start_new_session=True)"
)
_PREFIX = "hotlap-job-until-"
_SLACK_SECONDS = 600


@contextlib.contextmanager
def _job_folder(seconds: float) -> Iterator[Path]:
    """It holds samples, so it is removed even if this worker is killed, and by a later job if the whole node is."""
    for earlier in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        until = earlier.name.removeprefix(_PREFIX).partition("-")[0]
        if until.isdecimal() and int(until) < time.time():
            shutil.rmtree(earlier, ignore_errors=True)
    prefix = f"{_PREFIX}{time.time() + seconds + _SLACK_SECONDS:.0f}-"
    with tempfile.TemporaryDirectory(prefix=prefix, ignore_cleanup_errors=True) as name:
        command = [sys.executable, "-I", "-c", _AS_AN_ORPHAN, "-c", _CLEARER, name]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as starter:
            starter.wait()
            yield Path(name).resolve()


def perform_on_node(
    files: dict[str, bytes], code: str, python: str | None, seconds: float
) -> tuple[int | None, list[str], dict[str, bytes]]:
    """The job's exit status (None if it ran out of time), the end of what it printed, and the files of its answer."""
    with _job_folder(seconds) as folder, tempfile.TemporaryFile() as log:
        for path, content in files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(content)
        command = [python or sys.executable, "-c", _WATCHED, code, "code"]
        with subprocess.Popen(command, cwd=folder, stdin=subprocess.PIPE, stdout=log, stderr=log) as process:
            try:
                status = process.wait(seconds)
            except subprocess.TimeoutExpired:
                status = None
            finally:
                process.kill()
        log.seek(max(0, log.seek(0, 2) - (1 << 16)))
        out = folder / "out"
        answer = {file.relative_to(out).as_posix(): file.read_bytes() for file in out.rglob("*") if file.is_file()}
        return status, log.read().decode(errors="replace").splitlines(), answer
