"""`hotlap devices`."""

from typing import Annotated

import typer

from hotlap.cli import remote as remote_flags
from hotlap.cli.common import JsonFlag, VerboseFlag, command


def devices(
    trials: Annotated[bool, typer.Option(help="Run a tiny model through each installed provider.")] = True,
    on: remote_flags.OnFlag = None,
    remote_dir: remote_flags.RemoteDirFlag = None,
    remote_python: remote_flags.RemotePythonFlag = None,
    remote_timeout: remote_flags.RemoteTimeoutFlag = None,
    as_json: JsonFlag = False,
    verbose: VerboseFlag = False,
) -> None:
    """List this machine's CPU, GPUs and NPUs, what can drive each, and how to fix what cannot."""
    with command(as_json, verbose) as outcome:
        from hotlap.backends.providers import installed, survey
        from hotlap.remote.target import Remote
        from hotlap.report.devices import print_devices

        if remote := Remote.of(on, None, None, remote_dir, remote_python, remote_timeout):
            from hotlap.remote.devices import survey_remotely
            from hotlap.report.remote import show_devices

            outcome.document = survey_remotely(remote, trials)
            if not as_json:
                show_devices(outcome.document)
            return
        found = survey.devices(trials=trials)
        problems = [clash] if (clash := installed.clash()) else []
        outcome.document = {
            "devices": [device.to_json() for device in found],
            "problems": [{"reason": problem.reason, "fix": problem.fix} for problem in problems],
        }
        if not as_json:
            print_devices(found, problems)
