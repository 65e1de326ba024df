"""What runs in a Ray worker. It is sent by value and imports no hotlap, which the nodes need not have."""

import subprocess
import sys
import tempfile
from pathlib import Path

_WATCHED = (
    # The pipe closes when the worker dies, which must end the job too.
    "import os, runpy, sys, threading\n"
    "threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()\n"
    "sys.argv = sys.argv[1:]\n"
    "runpy.run_path(sys.argv[0], run_name='__main__')"
)


def perform_on_node(
    files: dict[str, bytes], code: str, python: str | None, seconds: float
) -> tuple[int | None, list[str], dict[str, bytes]]:
    """The job's exit status (None if it ran out of time), the end of what it printed, and the files of its answer."""
    with tempfile.TemporaryDirectory(prefix="hotlap-") as name, tempfile.TemporaryFile() as log:
        folder = Path(name).resolve()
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
