"""Charts as inline SVG. Positions across are percentages, so a chart fits any screen and its text keeps its size."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from hotlap.report import text
from hotlap.report.page.markup import Markup, tag

_ERROR_FLOOR = 1e-8  # a log scale has no zero
_FRONTIER_HEIGHT, _ROW_HEIGHT, _AXIS_HEIGHT = 250, 84, 22


@dataclass(frozen=True)
class Point:
    label: str
    error: float
    speedup: float
    interval: Sequence[float] | None
    kind: str
    """winner, baseline, passed or rejected."""


@dataclass(frozen=True)
class Spread:
    label: str
    summary: str
    counts: Sequence[Sequence[float]]
    """Pairs of milliseconds and how many took that long."""
    median: float
    kind: str = "passed"


def _log_scale(low: float, high: float) -> Callable[[float], float]:
    return lambda value: 100 * math.log(value / low) / math.log(high / low)


def _percent(value: float) -> str:
    return f"{value:.2f}%"


def _line(kind: str, x1: float, y1: float, x2: float, y2: float) -> Markup:
    return tag(f"line.{kind}", x1=_percent(x1), y1=f"{y1:.1f}", x2=_percent(x2), y2=f"{y2:.1f}")


def _label(kind: str, words: str, x: float, y: float, anchor: str = "middle", **more: Any) -> Markup:
    return tag(f"text.{kind}", words, x=_percent(x), y=f"{y:.1f}", text_anchor=anchor, **more)


def _round_steps(low: float, high: float, most: int) -> list[float]:
    unit = 10.0 ** math.floor(math.log10((high - low) / most))
    step = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= most)
    return [index * step for index in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _log_ticks(low: float, high: float, most: int = 6) -> list[float]:
    if high / low < 4:
        return _round_steps(low, high, most)
    decades = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for factors in ((1, 2, 5), (1, 3), (1,)):
        ticks = [factor * 10.0**power for power in decades for factor in factors if low <= factor * 10.0**power <= high]
        if len(ticks) <= most:
            return ticks
    return ticks[:: -math.ceil(len(ticks) / most)]


def frontier(points: list[Point], tolerance: float | None) -> Markup:
    """Speed-up against error. The line joins the trials that no other beats on both."""
    errors = [
        max(value, _ERROR_FLOOR) for value in (tolerance, *(point.error for point in points)) if value is not None
    ]
    low, high = min(errors) / 4, max(errors) * 4
    scale, top = _log_scale(low, high), 1.15 * max(point.speedup for point in points)

    def x(error: float) -> float:
        return scale(max(error, _ERROR_FLOOR))

    def y(speedup: float) -> float:
        return _FRONTIER_HEIGHT * (1 - min(speedup, top) / top)

    limit = 100 if tolerance is None else x(tolerance)
    parts = [tag("rect.beyond", x=_percent(limit), width=_percent(100 - limit), y=0, height=_FRONTIER_HEIGHT)]
    for tick in _round_steps(0, top, 5):
        parts += [_line("grid", 0, y(tick), 100, y(tick)), _label("tick", f"{tick:g}×", 0, y(tick) + 4, "end", dx=-6)]
    parts += [_label("tick", f"{tick:g}", x(tick), _FRONTIER_HEIGHT + 17) for tick in _log_ticks(low, high)]
    if tolerance is not None:
        side = ("end", -6) if limit > 30 else ("start", 6)
        parts.append(_line("limit", limit, 0, limit, _FRONTIER_HEIGHT))
        parts.append(_label("limit", f"tolerance {tolerance:g}", limit, _FRONTIER_HEIGHT - 8, side[0], dx=side[1]))
    best = None
    for point in sorted(points, key=lambda point: (point.error, -point.speedup)):
        if best and point.speedup > best.speedup:
            parts.append(_line("front", x(best.error), y(best.speedup), x(point.error), y(best.speedup)))
            parts.append(_line("front", x(point.error), y(best.speedup), x(point.error), y(point.speedup)))
        best = point if not best or point.speedup > best.speedup else best
    for point in sorted(points, key=lambda point: point.kind in ("winner", "baseline")):
        across, named = x(point.error), point.kind in ("winner", "baseline")
        if point.interval:
            parts.append(_line(f"interval.{point.kind}", across, y(point.interval[0]), across, y(point.interval[1])))
        tip = tag("title", f"{point.label}: {text.speedup(point.speedup)}, error {text.error(point.error)}")
        parts.append(
            tag(f"circle.{point.kind}", tip, cx=_percent(across), cy=f"{y(point.speedup):.1f}", r=4.5 + 2 * named)
        )
        if named:
            anchor, shift = ("end", -11) if across > 50 else ("start", 11)
            height = y(point.speedup) + (-8 if point.kind == "winner" else 17)
            parts.append(_label(f"name.{point.kind}", point.kind, across, height, anchor, dx=shift))
    chart = tag("svg", parts, height=_FRONTIER_HEIGHT + _AXIS_HEIGHT, role="img", aria_label="Speed-up against error")
    kinds = {"passed": "passed" if tolerance is None else "within the tolerance", "rejected": "rejected"}
    legend = tag("p.legend", (tag(f"span.{kind}", words) for kind, words in kinds.items()), tag("em", "error →"))
    return tag("figure.frontier", chart, legend)


def distributions(spreads: list[Spread], bins: int = 72) -> Markup:
    """A histogram for each, on one log scale. Every bin that holds a call is visible, so that no outlier is hidden."""
    times = [milliseconds for spread in spreads for milliseconds, _ in spread.counts]
    low, high = min(times) / 1.08, max(times) * 1.08
    x, ticks, rows = _log_scale(low, high), _log_ticks(low, high), []
    for spread in spreads:
        heights = [0.0] * bins
        for milliseconds, count in spread.counts:
            heights[int(x(milliseconds) * bins / 100)] += count
        parts = [_line("grid", x(tick), 0, x(tick), _ROW_HEIGHT) for tick in ticks]
        for index, count in enumerate(heights):
            if count:
                height = max(2.0, (_ROW_HEIGHT - 4) * count / max(heights))
                box = {"x": _percent(100 * index / bins), "width": _percent(88 / bins), "height": f"{height:.1f}"}
                parts.append(tag(f"rect.{spread.kind}", y=f"{_ROW_HEIGHT - height:.1f}", **box))
        parts.append(_line("grid", 0, _ROW_HEIGHT, 100, _ROW_HEIGHT))
        parts.append(_line("median", x(spread.median), 0, x(spread.median), _ROW_HEIGHT))
        rows.append(tag("p.series", tag("b", spread.label), tag("span", spread.summary)))
        rows.append(tag("svg", parts, height=_ROW_HEIGHT, role="img", aria_label=f"Latency of {spread.label}"))
    marks = [
        _label(
            "tick", text.duration(tick), x(tick), 17, "start" if x(tick) < 6 else "end" if x(tick) > 94 else "middle"
        )
        for tick in ticks
    ]
    return tag("figure", rows, tag("svg", marks, height=_AXIS_HEIGHT))
