"""A machine's description, as headings with their values."""

from typing import Any

from hotlap.report import text


def machine_facts(machine: dict[str, Any]) -> list[tuple[str, str]]:
    versions = {**machine.get("runtimes", {}), "hotlap": machine.get("hotlap")}
    rows = [
        ("CPU", f"{machine.get('cpu')}, {machine.get('cores')} usable core(s)"),
        ("Instructions", ", ".join(machine.get("features", []))),
        ("Memory", text.size(machine.get("memory_bytes"))),
        ("System", f"{machine.get('system')} on {machine.get('arch')}"),
        ("Software", ", ".join(f"{name} {version}" for name, version in versions.items() if version)),
    ]
    return [row for row in rows if row[1]]
