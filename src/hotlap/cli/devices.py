"""`hotlap devices`."""

from typing import Annotated, Any

import typer

from hotlap.cli import options as flags
from hotlap.cli import remote as remote_flags
from hotlap.cli.common import JsonFlag, VerboseFlag, command


@flags.taking(remote_flags.TARGET)
def devices(
    trials: Annotated[bool, typer.Option(help="Run a tiny model through each installed provider.")] = True,
    *,
    as_json: JsonFlag = False,
    verbose: VerboseFlag = False,
    **shared: Any,
) -> None:
    """List this machine's CPU, GPUs and NPUs, what can drive each, and how to fix what cannot."""
    with command(as_json, verbose) as outcome:
        from hotlap.api.devices import describe_devices
        from hotlap.remote.target import Remote
        from hotlap.report.devices import show_devices

        outcome.document = describe_devices(trials, Remote.among(shared))
        if not as_json:
            show_devices(outcome.document)
