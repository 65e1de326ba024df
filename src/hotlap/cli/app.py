"""The `hotlap` command. Commands import their work when they run, so that --help stays quick."""

import io
import sys
from typing import Annotated

import typer

from hotlap.cli import bench, cache, compare, devices, export, inspect, kernels, run, tune
from hotlap.system.runtimes import switch_telemetry_off
from hotlap.version import __version__

app = typer.Typer(
    help="Find the fastest correct way to run a model on this hardware, prove it, and keep it.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for function in (tune.tune, run.run, bench.bench, compare.compare, inspect.inspect, export.export, devices.devices):
    app.command()(function)
app.add_typer(cache.app, name="cache")
app.add_typer(kernels.app, name="kernels")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"hotlap {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


def main(arguments: list[str] | None = None) -> None:
    switch_telemetry_off()  # a user's module may import a runtime before hotlap does
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a console or a pipe on Windows may lack ★, or a file name's letters
    app(arguments, prog_name="hotlap")
