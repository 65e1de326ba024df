"""A benchmark in a terminal."""

from typing import Any

from rich.table import Table
from rich.text import Text

from hotlap.report import text
from hotlap.report.benchmark import columns, common_facts, facts, labelled, remarks, results_of, verdict, warnings
from hotlap.report.placement import placement_lines


def _table(cells: dict[str, list[str]]) -> Table:
    grid = text.table(*cells)
    for row in zip(*cells.values(), strict=True):
        grid.add_row(*map(text.plain, row))
    return grid


def show_benchmark(document: dict[str, Any]) -> None:
    screen, results = text.console(), results_of(document)
    rows = facts(results[0]) if len(results) == 1 else common_facts(results)
    grids = [text.fact_table(rows)] if rows else []
    for grid in grids if len(results) == 1 else [*grids, *map(_table, columns(results))]:
        screen.print(grid)
        screen.print()
    screen.print(Text(text.plain(verdict(results)), "bold" if document["passed"] else "bold red"), soft_wrap=True)
    placed = [placement_lines(result) if result.get("placement") else [] for result in results]
    for line in [*labelled(results, placed), *remarks(results)]:
        screen.print(text.plain(line), soft_wrap=True)


def show_summary(document: dict[str, Any]) -> None:
    """On stderr, beside JSON or CSV."""
    results = results_of(document)
    for line in [verdict(results), *remarks(results)]:
        text.console(stderr=True).print(text.plain(line), soft_wrap=True)


def show_warnings(document: dict[str, Any]) -> None:
    for line in warnings(results_of(document)):
        text.console(stderr=True).print(Text(text.plain(line), "yellow"), soft_wrap=True)
