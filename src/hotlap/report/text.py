"""Numbers and names as people read them."""

import re

from rich.console import Console
from rich.table import Table

from hotlap.model.signature import format_shape

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def console(*, stderr: bool = False) -> Console:
    """Markup is off, so that a name from a model stays text."""
    screen = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not screen.is_terminal:
        screen.width = 160
    return screen


def table(*columns: str) -> Table:
    """A borderless table. A column whose title ends in > is aligned to the right."""
    grid = Table(box=None, header_style="dim", pad_edge=False)
    for title in columns:
        right = title.endswith(">")
        grid.add_column(title.rstrip(">"), justify="right" if right else "left", no_wrap=right, overflow="fold")
    return grid


def fact_table(rows: list[tuple[str, str]]) -> Table:
    grid = table("", "")
    grid.show_header, grid.columns[0].style, grid.columns[0].no_wrap = False, "dim", True
    for row in rows:
        grid.add_row(*map(plain, row))
    return grid


def plain(text: object) -> str:
    """Without the control characters that could drive a terminal."""
    return _CONTROL.sub(" ", str(text))


def shapes(by_name: dict[str, list[int]], most: int | None = None) -> str:
    return ", ".join(f"{name} {format_shape(shape)}" for name, shape in list(by_name.items())[:most])


def duration(milliseconds: float | None) -> str:
    if milliseconds is None:
        return ""
    scale, unit = (1e3, "µs") if milliseconds < 0.9995 else (1, "ms") if milliseconds < 999.5 else (1e-3, "s")
    return f"{milliseconds * scale:.3g} {unit}"


def size(count: float | None) -> str:
    if count is None:
        return ""
    scale, unit = (1e9, "GB") if count >= 999.5e6 else (1e6, "MB") if count >= 999.5e3 else (1e3, "kB")
    return f"{count / scale:.3g} {unit}"


def energy(joules: float | None) -> str:
    if joules is None:
        return ""
    scale, unit = (1e6, "µJ") if joules < 0.9995e-3 else (1e3, "mJ") if joules < 0.9995 else (1, "J")
    return f"{joules * scale:.3g} {unit}"


def error(value: float | None) -> str:
    return "" if value is None else f"{value:.2g}"


def speedup(value: float | None, interval: list[float] | None = None) -> str:
    if value is None:
        return ""
    return f"{value:.2f}×" + (
        f" ({interval[0]:.2f}–{interval[1]:.2f})" if interval and interval[0] != interval[1] else ""
    )
