"""A benchmark as a page."""

from typing import Any

from hotlap.report import benchmark as words
from hotlap.report import text
from hotlap.report.page.charts import Spread, distributions
from hotlap.report.page.markup import Markup, bullets, definitions, page, section, table, tag, tiles
from hotlap.report.page.shared import machine_section, placement


def benchmark_page(document: dict[str, Any]) -> str:
    results = words.results_of(document)
    named = list(zip(words.labels(results), results, strict=True))
    models = ", ".join(dict.fromkeys(result["model"] for result in results))
    header = tag(
        "header",
        tag("p.kicker", "hotlap bench"),
        tag("h1" if document["passed"] else "h1.failed", words.verdict(results)),
        _tiles(results[0]) if len(results) == 1 else None,
        bullets(words.warnings(results), "warnings"),
        bullets(words.remarks(results)),
    )
    places = {words.place(result) + result["model"]: (label, result) for label, result in reversed(named)}
    if len(results) == 1:
        figures: list[Markup] = [definitions(words.facts(results[0]))]
    else:
        figures = [table(list(cells), zip(*cells.values(), strict=True)) for cells in words.columns(results)]
        figures.append(definitions(words.common_facts(results)))
    spreads = [_spread(label, result) for label, result in named if result["histogram_ms"]]
    caption = "Every timed call, on a log scale. The line marks the median."
    return page(
        f"{models}: hotlap bench",
        header,
        section("Latency", distributions(spreads), caption=caption) if spreads else None,
        section("Results", figures),
        section(
            "Placement",
            definitions(
                (f"{result['model']}, {result['recipe']}", placement(result)) for _, result in reversed(places.values())
            ),
        ),
        machine_section(document["machine"]),
    )


def _tiles(result: dict[str, Any]) -> Markup:
    latency = result["latency_ms"]
    tail = next((name for name in ("p99", "p95", "p90") if latency[name]), "max")
    memory = ("Host memory", text.size(result["host_memory_bytes"]) or words.WITHHELD, "at its peak")
    if words.first_token(result):
        return tiles(
            ("First token", words.first_token(result), _extremes(result["first_token_ms"])),
            ("Later tokens", words.token_rate(result) or words.WITHHELD, words.token_rate_range(result)),
            ("Whole call", text.duration(words.typical_latency(result)), _extremes(latency)),
            memory,
        )
    return tiles(
        ("Median" if latency["p50"] else "Mean", text.duration(words.typical_latency(result)), "a call"),
        (tail, text.duration(latency[tail]) or words.WITHHELD, f"of {result['inferences']:,} calls"),
        ("Throughput", words.per_second(result["throughput_per_s"]), f"from {result['threads']} thread(s)"),
        memory,
    )


def _extremes(times: dict[str, float]) -> str:
    return f"{text.duration(times['min'])} to {text.duration(times['max'])}"


def _spread(label: str, result: dict[str, Any]) -> Spread:
    latency = result["latency_ms"]
    summary = " · ".join(f"{name} {text.duration(latency[name])}" for name in ("p50", "p90", "p99") if latency[name])
    return Spread(label, summary, result["histogram_ms"], words.typical_latency(result))
