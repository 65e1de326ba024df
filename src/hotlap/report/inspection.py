"""A model's description, as facts and in a terminal."""

from typing import Any

from rich.table import Table

from hotlap.model.signature import ValueSpec, quoted
from hotlap.report import text
from hotlap.report.benchmark import place
from hotlap.report.machine import machine_facts
from hotlap.report.placement import placement_lines
from hotlap.report.tuning import details, verdict

_MOST_ROWS = 20


def show_inspection(report: dict[str, Any]) -> None:
    screen = text.console()
    screen.print(text.plain(report["model"]), style="bold", soft_wrap=True)
    for index, rows in enumerate(sections(report).values()):
        if index:
            screen.print()
        screen.print(text.fact_table(rows))
    if report.get("profile"):
        screen.print()
        screen.print(_profile_table(report["profile"]))
    for index, note in enumerate(report["notes"]):
        screen.print("\n" * (not index) + text.plain(note), soft_wrap=True)


def sections(report: dict[str, Any]) -> dict[str, list[tuple[str, str]]]:
    """Each has facts under their headings. One with no heading continues the last."""
    found = {"Model": _facts(report)}
    if native := report.get("native"):
        found["The native compiler"] = _native_facts(native)
    if plan := report.get("plan"):
        found["Plan"] = _plan_facts(plan)
    if "device" in report:
        lines = placement_lines(report) or ["the whole model"]
        found["Device"] = [("Runs on", place(report)), *_listed("Placement", lines)]
    return found


def _count(value: float, unit: str = "") -> str:
    scale, prefix = next(
        (pair for pair in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")) if value >= 0.9995 * pair[0]), (1, "")
    )
    return f"{value / scale:.3g} {prefix}{unit}".strip()


def _listed(heading: str, lines: list[str]) -> list[tuple[str, str]]:
    if len(lines) > _MOST_ROWS:
        lines = [*lines[:_MOST_ROWS], f"and {len(lines) - _MOST_ROWS} more, which --json lists"]
    return [("" if index else heading, line) for index, line in enumerate(lines)]


def _facts(report: dict[str, Any]) -> list[tuple[str, str]]:
    rows = []
    for part in ("inputs", "outputs"):
        rows += _listed(part.title(), [f"{spec['name']}: {ValueSpec(**spec).describe()}" for spec in report[part]])
    if kept := report.get("preprocessing"):
        limit = f", cut to {kept['most_tokens']} tokens" if kept["most_tokens"] else ""
        rows.append(("Samples", ("pairs of texts" if kept["pairs"] else kept["kind"]) + limit))
        rows += [(part.title(), quoted(kept[part])) for part in ("columns", "classes") if kept[part]]
    if "opsets" in report:
        others = [f"{domain} {version}" for domain, version in report["opsets"].items() if domain != "ai.onnx"]
        rows.append(("Opset", ", ".join(filter(None, [str(report["opset"] or ""), *others]))))
        maker = f", made by {report['producer']}" if report["producer"] else ""
        rows.append(("File", f"{text.size(report['file_bytes'])}, IR version {report['ir_version']}{maker}"))
    if report["parameters"] is not None:
        types = ", ".join(f"{_count(count)} {name}" for name, count in report["parameters_by_type"].items())
        rows.append(("Parameters", f"{report['parameters']:,}" + (f" ({types})" if types else "")))
    if operators := report["operators"]:
        counts = ", ".join(f"{name} {count}" for name, count in operators.items())
        rows.append(("Operators", f"{sum(operators.values()):,}: {counts}"))
    if report["flops"] is not None:
        at = f" at {text.shapes(report['shapes'], _MOST_ROWS)}" if report["shapes"] else ""
        rows.append(("FLOPs", f"{_count(report['flops'], 'FLOP')} in products and convolutions{at}"))
    return rows


def _native_facts(native: dict[str, Any]) -> list[tuple[str, str]]:
    takes, leaves, stretches = native["takes"], native["leaves"], native["stretches"]
    if native["reason"]:
        summary = f"{'not known' if native['whole'] is None else 'takes none of it'}, as {native['reason']}"
    elif native["whole"]:
        summary = "takes the whole model"
    else:
        count, left = sum(takes.values()), sum(each["count"] for each in leaves)
        summary = f"takes {count:,} of {count + left:,} operators, in {stretches} stretch{'es' * (stretches > 1)}"
    by_reason: dict[str, list[str]] = {}
    for each in leaves:
        by_reason.setdefault(each["reason"], []).append(f"{each['operator']} {each['count']}")
    rows = [("Native", summary)]
    rows += [("It takes", ", ".join(f"{name} {count}" for name, count in takes.items()))] * bool(takes and leaves)
    return rows + _listed("It leaves", [f"{', '.join(names)}: {reason}" for reason, names in by_reason.items()])


def _plan_facts(plan: dict[str, Any]) -> list[tuple[str, str]]:
    evidence = plan["evidence"]
    rewrites = f" (rewrites: {', '.join(plan['rewrites'])})" if plan["rewrites"] else ""
    rows = [("Recipe", f"{plan['recipe']} on {plan['device']}{rewrites}")]
    rows += _listed("Built for", [text.shapes(shapes, _MOST_ROWS) for shapes in plan["routes"][0]["shapes"]])
    rows += _listed("Falls back to", [f"{route['recipe']} on {route['device']}" for route in plan["routes"][1:]])
    if "winner" in evidence:
        search = f"{len(evidence['trials'])} trials in {evidence['seconds']:.0f} s, for {evidence['goal']}"
        rows += _listed("Evidence", [verdict(evidence), f"{search}.", *details(evidence)])
    return rows + _listed("Made on", [f"{heading}: {value}" for heading, value in machine_facts(plan["machine"])])


def _profile_table(entries: list[dict[str, Any]]) -> Table:
    several = len({entry.get("provider") for entry in entries}) > 1
    grid = text.table("Operator", "Calls>", "Time>", "Share>", "")
    for entry in entries[:_MOST_ROWS]:
        cells = [str(entry["count"]), text.duration(entry["microseconds"] / 1e3), f"{entry['share']:.1%}"]
        name = entry["operator"] + (f" on {entry['provider']}" if several else "")
        grid.add_row(text.plain(name), *cells, "█" * round(20 * entry["share"]))
    if rest := entries[_MOST_ROWS:]:
        grid.add_row(f"{len(rest)} more", "", "", f"{sum(entry['share'] for entry in rest):.1%}", style="dim")
    return grid
