"""`hotlap devices`."""

from typing import Annotated

import typer

from hotlap.cli.common import JsonFlag, VerboseFlag, command


def devices(
    trials: Annotated[bool, typer.Option(help="Run a tiny model through each installed provider.")] = True,
    as_json: JsonFlag = False,
    verbose: VerboseFlag = False,
) -> None:
    """List this machine's CPU, GPUs and NPUs, what can drive each, and how to fix what cannot."""
    with command(as_json, verbose) as outcome:
        from hotlap.backends.providers import installed, survey
        from hotlap.report.devices import print_devices

        found = survey.devices(trials=trials)
        problems = [clash] if (clash := installed.clash()) else []
        outcome.document = {
            "devices": [device.to_json() for device in found],
            "problems": [{"reason": problem.reason, "fix": problem.fix} for problem in problems],
        }
        if not as_json:
            print_devices(found, problems)
