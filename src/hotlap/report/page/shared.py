"""The sections that both reports have."""

from typing import Any

from hotlap.report.machine import machine_facts
from hotlap.report.page.markup import Markup, bullets, definitions, joined, section
from hotlap.report.placement import placement_lines


def placement(report: dict[str, Any]) -> Markup:
    lines = placement_lines(report) if report.get("placement") or report.get("fallbacks") else []
    return joined(bullets(lines or [f"The whole model ran on {report['device']}."]))


def machine_section(machine: dict[str, Any]) -> Markup:
    return section("Machine", definitions(machine_facts(machine)))
