"""The flags that name a remote target."""

import logging
import sys
from pathlib import Path
from typing import Annotated

import typer

from hotlap.cli.options import Group, choice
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


TARGET: Group = {
    "on": Annotated[
        str | None,
        typer.Option(
            metavar="TARGET",
            callback=_showing_progress,
            help="ssh://[user@]host[:port], adb://[serial], devicefarm:// or ray://host:port.",
        ),
    ],
    "remote_dir": Annotated[str | None, typer.Option(metavar="DIR", help="Where to work on the target.")],
    "remote_python": Annotated[
        str | None, typer.Option(metavar="PATH", help="The target's Python.  [default: python3]")
    ],
    "remote_timeout": Annotated[
        float | None, typer.Option(metavar="SECONDS", help="The limit on one command on the target.")
    ],
}
RUNNER: Group = {
    "runner": Annotated[Path | None, typer.Option(metavar="PATH", help="An ExecuTorch runner built for the target.")],
    "runner_kind": Annotated[
        str | None, choice("--runner-kind", "generic|enn", "generic enn", "Where the runner's name does not tell.")
    ],
}
CHIPSET: Group = {
    "chipset": Annotated[
        str | None, choice("--chipset", "E9955|E9965", "E9955 E9965", "The Exynos chip, for the enn backend.")
    ]
}
