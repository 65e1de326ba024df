"""The flags that name a remote target."""

import logging
import sys
from pathlib import Path
from typing import Annotated

import typer

from hotlap.remote.target import PROGRESS_LOG


class _ToStderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr, flush=True)  # looked up each time: a live display replaces it


def _showing_progress(target: str | None) -> str | None:
    progress = logging.getLogger(PROGRESS_LOG)
    if target and not progress.handlers:
        progress.addHandler(_ToStderr())
        progress.setLevel(logging.INFO)
    return target


OnFlag = Annotated[
    str | None,
    typer.Option(
        "--on",
        metavar="TARGET",
        callback=_showing_progress,
        help="ssh://[user@]host[:port], adb://[serial], devicefarm:// or ray://host:port.",
    ),
]
RunnerFlag = Annotated[
    Path | None, typer.Option("--runner", metavar="PATH", help="An ExecuTorch runner built for the target.")
]
RunnerKindFlag = Annotated[
    str | None, typer.Option("--runner-kind", metavar="generic|enn", help="Where the runner's name does not tell.")
]
RemoteDirFlag = Annotated[str | None, typer.Option("--remote-dir", metavar="DIR", help="Where to work on the target.")]
RemotePythonFlag = Annotated[
    str | None, typer.Option("--remote-python", metavar="PATH", help="The target's Python.  [default: python3]")
]
RemoteTimeoutFlag = Annotated[
    float | None, typer.Option("--remote-timeout", metavar="SECONDS", help="The limit on one command on the target.")
]
ChipsetFlag = Annotated[
    str | None, typer.Option("--chipset", metavar="E9955|E9965", help="The Exynos chip, for the enn backend.")
]
