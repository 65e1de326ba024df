"""`devices` on a target."""

from typing import Any

from hotlap.backends.providers.survey import Device, ProviderStatus
from hotlap.remote.job import Job, perform
from hotlap.remote.target import Remote
from hotlap.remote.workspace import Workspace, open_workspace
from hotlap.version import __version__

_SECONDS = 900
_FACTS = {
    "model": "getprop ro.product.model",
    "chip": "getprop ro.soc.model",
    "platform": "getprop ro.board.platform",
    "android": "getprop ro.build.version.release",
    "cpu": "grep '^model name' /proc/cpuinfo | head -n 1 | cut -d: -f2",
    "arch": "uname -m",
    "system": "uname -s",
    "cores": "grep -c ^processor /proc/cpuinfo",
    "memory": "sed -n 's/^MemTotal: *//; s/ kB$//p; q' /proc/meminfo",
    "enn": "ls /vendor/lib64/libenn_public_api_cpp.so /system/lib64/libenn_public_api_cpp.so | head -n 1",
}


def survey_remotely(remote: Remote, trials: bool) -> dict[str, Any]:
    job = Job("devices", {"trials": trials}, seconds=_SECONDS)
    if remote.scheme == "ray":
        from hotlap.remote.ray.fleet import survey_fleet

        return survey_fleet(remote, job)
    with open_workspace(remote) as workspace:
        if remote.scheme == "ssh" or remote.python:
            return {**perform(job, workspace, remote).document, "target": workspace.address}
        return {"devices": [d.to_json() for d in phone_devices(workspace)], "problems": [], "target": workspace.address}


def _shell_facts(workspace: Workspace) -> dict[str, str]:
    """What a shell alone can tell. Empty where the device has no answer."""
    script = "\n".join(f'echo "fact:{name}=$({{ {command}; }} 2>/dev/null)"' for name, command in _FACTS.items())
    lines = workspace.run(script, doing="Describing the device").lines
    pairs = (line.partition("fact:")[2].partition("=") for line in lines if "fact:" in line)
    facts = dict.fromkeys(_FACTS, "") | {name: "".join(filter(str.isprintable, v)).strip() for name, _, v in pairs}
    chip = facts["chip"] or facts["platform"] or facts["cpu"] or facts["arch"]
    return {**facts, "name": f"{chip} ({facts['model']})" if facts["model"] else chip}


def describe_machine(workspace: Workspace) -> dict[str, Any]:
    """A device with no Python, in the form of a plan's `machine`."""
    facts = _shell_facts(workspace)
    return {
        "cpu": facts["name"],
        "arch": facts["arch"],
        "cores": int(facts["cores"]) if facts["cores"].isdigit() else None,
        "features": [],
        "system": "Android" if facts["android"] else facts["system"],
        "memory_bytes": int(facts["memory"]) * 1024 if facts["memory"].isdigit() else None,
        "runtimes": {},
        "hotlap": __version__,
    }


def phone_devices(workspace: Workspace) -> list[Device]:
    facts = _shell_facts(workspace)

    def device(name: str, kind: str, runner: str, **more: Any) -> Device:
        ways = (ProviderStatus(f"ExecuTorch, with --runner {runner}", usable=True, ran=False),)
        return Device(name, kind, facts["name"], usable=True, reason=None, fix=None, providers=ways, **more)

    cores, memory = (int(facts[name]) if facts[name].isdigit() else None for name in ("cores", "memory"))
    cpu = device("cpu", "cpu", "executor_runner", cores=cores, memory_bytes=memory and memory * 1024)
    return [cpu, *([device("npu:0", "npu", "enn_executor_runner")] if facts["enn"] else [])]
