"""A comparison in a terminal."""

import math
from typing import Any

from rich.text import Text

from hotlap.report import text
from hotlap.report.benchmark import place


def show_comparison(report: dict[str, Any]) -> None:
    screen = text.console()
    sides = [(role.title(), report[role]) for role in ("reference", "other")]
    screen.print(
        text.fact_table([(role, f"{side['model']} on {place(side)}: {side['recipe']}") for role, side in sides])
    )
    grid = text.table("", "Output", "Error>", "Worst sample>", "Worst channel>", "Cosine>", "Top-1 changed>", "")
    for output in report["outputs"]:
        measured = output["cosine"] is not None
        grid.add_row(
            " " if output["passed"] else "✗",
            text.plain(output["name"]),
            text.error(output["error"]) if math.isfinite(output["error"]) else "",
            f"{text.error(output['worst_sample'])} (#{output['worst_sample_index']})" if measured else "",
            text.error(output["worst_channel"]) if measured else "",
            f"{output['cosine']:.6f}" if measured else "",
            f"{output['top1_changed']} of {output['top1_total']}" if output["class_scores"] else "",
            text.plain(output["fault"] or ""),
        )
    screen.print()
    screen.print(grid)
    screen.print()
    for line in [*_layer_lines(report["layers"]), *report["notes"]]:
        screen.print(text.plain(line), soft_wrap=True)
    screen.print(Text(text.plain(report["verdict"]), "bold green" if report["passed"] else "bold red"), soft_wrap=True)


def _layer_lines(found: dict[str, Any] | None) -> list[str]:
    if not found:
        return []
    size = f"an error of {text.error(found['error'])}" if math.isfinite(found["error"]) else "another shape or a NaN"
    lines = [
        f"They first part at node '{found['node']}' ({found['operator']}), with {size} on sample {found['sample']}."
    ]
    if found["only_with_fusion"]:
        lines.append("The difference appears only with fusion on: node by node, the two agree.")
    if found["first_difference"]:
        lines.append(f"A smaller difference begins at node '{found['first_difference']}'.")
    if found["compared"] < found["total"]:
        lines.append(
            f"{found['compared']} of the reference's {found['total']} values have a counterpart, "
            "so the cause may be a node just before."
        )
    return lines
