"""Devices in a terminal."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from hotlap.backends.providers.provider import CPU_PROVIDER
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


def show_check(check: dict[str, Any]) -> None:
    """One line, as each step of `--check` ends."""
    nodes, precision = check.get("nodes", {}), check.get("lower_precision")
    facts = [
        check["reason"],
        check.get("recipe"),
        "median_ms" in check and f"{check['median_ms']:.3g} ms",
        "error" in check and f"error {check['error']:.1g}",
        precision and f"in {precision}",
        nodes and f"{sum(nodes.values()) - nodes.get(CPU_PROVIDER, 0)} of {sum(nodes.values())} nodes",
    ]
    colour = {"ok": "green", "failed": "red"}.get(check["status"], "dim")
    where = f"{check['device']} {check['provider']}  {check['model']:<14}{check['step']:<6}"
    console = text.console()
    console.soft_wrap = True
    console.print(
        Text.assemble((f"{check['status']:<8}", colour), where, ", ".join(str(fact) for fact in facts if fact))
    )


def show_verdict(document: dict[str, Any], path: Path) -> None:
    checked = {check["device"] for check in document["checks"]}
    failed = sum(check["status"] == "failed" for check in document["checks"])
    console = text.console()
    console.soft_wrap = True
    if others := [device["id"] for device in document["devices"] if device["id"] not in checked]:
        console.print(Text(f"Not checked: {', '.join(others)}.", "yellow"))
    verdict = f"{failed} of {len(document['checks'])} checks failed" if failed else "Every check passed"
    console.print(Text(f"{verdict}. Wrote {path}, which is what to attach to a bug report."))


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
