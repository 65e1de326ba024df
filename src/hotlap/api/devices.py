"""`hotlap.devices`."""

from typing import Any

from hotlap.backends.providers import installed, survey
from hotlap.backends.providers.survey import Device, device_from_json
from hotlap.remote.target import Remote


def devices(
    *,
    trials: bool = True,
    on: str | None = None,
    remote_dir: str | None = None,
    remote_python: str | None = None,
    remote_timeout: float | None = None,
) -> list[Device]:
    """The CPU, GPUs and NPUs of this machine, or of the target `on`.

    With `trials`, a tiny model is run through each installed provider, in a child process. Without, `usable` means
    only that nothing is known to be missing.
    """
    remote = Remote.among(locals())
    return [device_from_json(device) for device in describe_devices(trials, remote)["devices"]]


def describe_devices(trials: bool, remote: Remote | None = None) -> dict[str, Any]:
    """The JSON of `hotlap devices`."""
    if remote:
        from hotlap.remote.devices import survey_remotely

        return survey_remotely(remote, trials)
    problems = [clash] if (clash := installed.clash()) else []
    return {
        "devices": [device.to_json() for device in survey.devices(trials=trials)],
        "problems": [{"reason": problem.reason, "fix": problem.fix} for problem in problems],
    }
