"""Devices and placement, for the terminal."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.text import Text

from hotlap.backends.providers.provider import Obstacle
from hotlap.backends.providers.survey import Device, ProviderStatus
from hotlap.hardware.memory import format_bytes
from hotlap.report import text

_INDENT = " " * 8


def print_devices(devices: Sequence[Device], problems: Sequence[Obstacle]) -> None:
    console = text.console()
    console.soft_wrap = True  # a wrapped command could not be pasted
    for device in devices:
        facts = [
            device.cores and f"{device.cores} usable core{'s' * (device.cores > 1)}",
            device.memory_bytes and format_bytes(device.memory_bytes),
            " ".join(device.features),
            device.driver and f"driver {device.driver}",
        ]
        about = ", ".join(str(fact) for fact in facts if fact)
        console.print(Text.assemble((f"{device.id:<8}{device.name}", "bold"), "  ", about))
        for line in _provider_lines(device):
            console.print(Text(_INDENT) + line)
    if len(devices) == 1:
        console.print(Text("No GPU or NPU was found.", "dim"))
    for problem in problems:
        console.print(Text.assemble("\n", (f"{problem.reason}.", "yellow"), f"\nfix: {problem.fix}"))


def _provider_lines(device: Device) -> Iterator[Text]:
    if not device.providers:
        yield Text(f"not usable: {device.reason}", "red")
    # Providers that are held back by the same thing share a line.
    groups: dict[object, list[ProviderStatus]] = {}
    for status in sorted(device.providers, key=lambda status: not status.usable):
        groups.setdefault((status.reason, status.fix, status.ran, status.lower_precision), []).append(status)
    for group in groups.values():
        status, names = group[0], ", ".join(member.name for member in group)
        if status.ran:
            precision = f", in {status.lower_precision}" if status.lower_precision else ""
            yield Text.assemble(("works  ", "green"), f"{names}: ran a tiny model{precision}")
        elif status.usable:
            yield Text.assemble(("found  ", "cyan"), f"{names}: installed, not tried")
        else:
            yield Text.assemble(("no     ", "dim" if device.usable else "red"), f"{names}: {status.reason}")
            if status.fix:
                yield Text(f"       fix: {status.fix}", "dim" if device.usable else "")


def device_facts(report: Mapping[str, Any]) -> dict[str, Any]:
    """The part of a model's report that says where it runs, for a command's JSON."""
    keys = ("provider", "options", "lower_precision", "memory_limit_bytes", "compile_cache", "placement")
    return {
        "device": report["device"],
        **{key: report.get(key) for key in keys},
        **{key: report.get(key, []) for key in ("fallbacks", "device_notes")},
    }


def placement_lines(report: Mapping[str, Any]) -> list[str]:
    """Where a loaded model runs, from its report, as plain lines."""
    lines = []
    for entry in (report.get("placement") or {}).get("providers", []):
        share = "" if entry["time_share"] is None else f", {entry['time_share']:.1%} of the time"
        lines.append(f"{entry['name']}: {entry['nodes']} node{'s' * (entry['nodes'] != 1)}{share}")
    if fell_back := (report.get("placement") or {}).get("fell_back"):
        lines.append("Fell back to the CPU: " + ", ".join(f"{count} {name}" for name, count in fell_back.items()))
    if limit := report.get("memory_limit_bytes"):
        lines.append(f"Memory limit: {format_bytes(limit)}")
    if cache := report.get("compile_cache"):
        lines.append(f"Compile cache: {cache['state']}" + (f" ({cache['path']})" if cache["path"] else ""))
    lines += [f"Passed over {f['provider']} on {f['device']}: {f['reason']}" for f in report.get("fallbacks", [])]
    return [text.plain(line) for line in lines]  # operators' names come from the model
