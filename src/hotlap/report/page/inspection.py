"""A model's description as a page."""

from typing import Any

from hotlap.report import text
from hotlap.report.inspection import sections
from hotlap.report.page.markup import bullets, definitions, page, section, table, tag


def inspection_page(report: dict[str, Any]) -> str:
    parts = [section(title, definitions(rows)) for title, rows in sections(report).items()]
    if entries := report.get("profile"):
        rows = [
            (each["operator"], str(each["count"]), text.duration(each["microseconds"] / 1e3), f"{each['share']:.1%}")
            for each in entries
        ]
        parts.append(section("Time by operator", table(("Operator", "Calls>", "Time>", "Share>"), rows)))
    return page(f"{report['model']}: hotlap inspect", tag("h1", report["model"]), parts, bullets(report["notes"]))
