"""Where a loaded model runs, as lines of text."""

from collections.abc import Mapping
from typing import Any

from hotlap.hardware.memory import format_bytes
from hotlap.report import text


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
