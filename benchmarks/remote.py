"""What `--on` adds to a repeated `hotlap run`. Exits with 1 if that is 2 s or more.

python benchmarks/remote.py [ssh://HOST [REMOTE_PYTHON]]

Without a host it starts sshd on loopback, as the tests do. The local run does the same loading, so the difference is
the overhead.
"""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))  # there `remote` is a package, and not this file

from remote.commands import HOTLAP, write_model, write_samples
from remote.servers import Sshd

WIDTH = 5000  # 100 MB of weights
REPEATS = 5
TARGET_SECONDS = 2.0


def seconds(command):
    start = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True, stdin=subprocess.DEVNULL)
    return time.perf_counter() - start


def main(on=None, python=None):
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder = Path(name)
        if on is None:
            server = Sshd(folder)
            stack.callback(server.stop)
            os.environ["HOTLAP_SSH"] = server.client()
            on, python = "ssh://board", sys.executable
        write_model(folder / "model.onnx", WIDTH)
        write_samples(folder / "samples.npz", 8, WIDTH)
        here = [*HOTLAP, "run", folder / "model.onnx", "--samples", folder / "samples.npz", "-o", folder / "out.npz"]
        there = [*here, "--on", on, *(["--remote-python", python] if python else [])]
        first = seconds(there)
        pairs = [(seconds(here), seconds(there)) for _ in range(REPEATS)]
    local, remote = map(statistics.median, zip(*pairs, strict=True))
    overhead = statistics.median(far - near for near, far in pairs)
    print(f"local {local:.2f} s, first remote {first:.2f} s, repeated remote {remote:.2f} s")
    print(f"overhead {overhead:.2f} s, under {TARGET_SECONDS:g} s: {'met' if overhead < TARGET_SECONDS else 'MISSED'}")
    return overhead >= TARGET_SECONDS


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
