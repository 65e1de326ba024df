"""Devices in a terminal."""

from collections.abc import Iterator, Sequence
from typing import Any

from rich.console import Console
from rich.text import Text

from hotlap.backends.providers.survey import Device, ProviderStatus, device_from_json
from hotlap.hardware.memory import format_bytes
from hotlap.report import text

_INDENT = " " * 8


def show_devices(document: dict[str, Any]) -> None:
    """Those of this machine, of a target, or of each kind of node in a cluster."""
    console = text.console()
    console.soft_wrap = True  # a wrapped command could not be pasted
    headings = [(kind["name"], f"{kind['name']}: {kind['nodes']} node(s)") for kind in document.get("fleet", [])]
    for name, heading in headings or [(None, document.get("target", ""))]:
        if heading:
            console.print(text.plain(heading), style="cyan")
        _show_machine(console, [device_from_json(each) for each in document["devices"] if each.get("hardware") == name])
    for problem in document["problems"]:
        console.print(Text.assemble("\n", (f"{problem['reason']}.", "yellow"), f"\nfix: {problem['fix']}"))


def _show_machine(console: Console, devices: Sequence[Device]) -> None:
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
