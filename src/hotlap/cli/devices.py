"""`hotlap devices`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from hotlap.cli import options as flags
from hotlap.cli import remote as remote_flags
from hotlap.cli.common import SCHEMA_VERSION, JsonFlag, VerboseFlag, command
from hotlap.errors import CheckError, InputError

_REPORT = "hotlap-check.json"


@flags.taking({"provider": flags.DEVICE_SETUP["provider"]}, remote_flags.TARGET)
def devices(
    trials: Annotated[bool, typer.Option(help="Run a tiny model through each installed provider.")] = True,
    check: Annotated[
        bool, typer.Option("--check", help="Take two small models through load, tune and bench on each device.")
    ] = False,
    device: Annotated[str | None, flags.device("With --check: only this device.")] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help=f"With --check: the report.  [default: {_REPORT}]"),
    ] = None,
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

        provider, remote = shared.pop("provider"), Remote.among(shared)
        if check and remote:
            raise InputError(
                "--check tests the machine that it runs on. Install hotlap on the target, and run it there."
            )
        if not check and (device or provider or output):
            raise InputError("--device, --provider and --output go with --check.")
        if check:
            outcome.document = _check(trials, device, provider, output or Path(_REPORT), as_json)
            outcome.exit_status = 0 if outcome.document["passed"] else CheckError.exit_status
            return
        outcome.document = describe_devices(trials, remote)
        if not as_json:
            show_devices(outcome.document)


def _check(trials: bool, device: str | None, provider: str | None, output: Path, as_json: bool) -> dict[str, Any]:
    from hotlap.api.check_devices import check_devices, pairings_to_check
    from hotlap.api.devices import describe_devices
    from hotlap.backends.providers.choice import DeviceChoice
    from hotlap.report import destinations
    from hotlap.report.devices import show_check, show_devices, show_verdict

    path = destinations.check(output, ".json")
    pairings = pairings_to_check(DeviceChoice.of(device, provider=provider))
    listing = describe_devices(trials)
    if not as_json:
        show_devices(listing)
    document = check_devices(listing, pairings, (lambda _: None) if as_json else show_check)
    destinations.write(path, json.dumps({"schema_version": SCHEMA_VERSION, **document}, indent=1) + "\n")
    if not as_json:
        show_verdict(document, output)
    return document
