"""A search's result as a page."""

import statistics
from typing import Any

from hotlap.report import text
from hotlap.report.page.charts import Point, Spread, distributions, frontier
from hotlap.report.page.markup import Markup, bullets, joined, page, section, table, tag, tiles
from hotlap.report.page.shared import machine_section, placement
from hotlap.report.tuning import details, limits, verdict

Report = dict[str, Any]
_NAMED_LAYERS = 8
_SCHEMES = {"fp32": "kept in float", "static": "in int8 with fixed scales", "rows": "in int8, scaled by row"}


def tuning_page(document: Report) -> str:
    """`document` is one model's report, or holds several under "results"."""
    reports = document.get("results", [document])
    tuned = [report for report in reports if "failure" not in report]
    return page(
        f"{', '.join(report['model'] for report in reports)}: hotlap tune",
        _overview(reports) if len(reports) > 1 or not tuned else None,
        (tag("article", _sections(report)) for report in tuned),
    )


def _overview(reports: list[Report]) -> Markup:
    rows = [
        (report["model"], "", "", report["failure"])
        if "failure" in report
        else (report["model"], _speedup(report), text.error(report["error"]), report["winner"]["recipe"])
        for report in reports
    ]
    heading = tag("h1", f"{sum('failure' not in report for report in reports)} of {len(reports)} models tuned")
    return tag(
        "header", tag("p.kicker", "hotlap tune"), heading, table(["Model", "Speed-up>", "Error>", "Result"], rows)
    )


def _speedup(trial: Report) -> str:
    return text.speedup(trial["speedup"], trial["speedup_interval"])


def _sections(report: Report) -> Markup:
    return joined(
        _header(report),
        tag("div.pair", _frontier(report), _latency(report)),
        section("Trials", _trials(report), caption="Speed-ups are against the baseline, timed in the same rounds."),
        section("Outputs", _outputs(report)) if report["outputs"] else None,
        section(
            "Placement",
            placement(report),
            bullets([_layers(scheme, names) for scheme, names in report.get("layers", {}).items() if names]),
        ),
        machine_section(report["machine"]),
    )


def _layers(scheme: str, names: list[str]) -> str:
    more = f" and {len(names) - _NAMED_LAYERS} more" if len(names) > _NAMED_LAYERS else ""
    return f"{len(names)} layer(s) {_SCHEMES.get(scheme, scheme)}: {', '.join(names[:_NAMED_LAYERS])}{more}."


def _header(report: Report) -> Markup:
    winner, baseline, (low, high) = report["winner"], report["baseline"], report["speedup_interval"]
    costs = ("Memory", text.size(winner["memory_bytes"]), f"was {text.size(baseline['memory_bytes'])}")
    return tag(
        "header",
        tag("p.kicker", f"hotlap tune · {report['goal']} on {report['device']}"),
        tag("h1", verdict({**report, "cached": False})),
        tiles(
            ("Speed-up", text.speedup(report["speedup"]), f"95%: {low:.2f}–{high:.2f}"),
            (
                "Per sample" if report["goal"] == "throughput" else "Latency",
                text.duration(winner["latency_ms"]),
                f"was {text.duration(baseline['latency_ms'])}",
            ),
            ("Accuracy", f"{accuracy['tuned']:.2f}%", f"was {accuracy['source']:.2f}%")
            if (accuracy := report.get("accuracy"))
            else ("Error", text.error(report["error"]), limits(report)),
            costs
            if winner["memory_bytes"] and baseline["memory_bytes"]
            else ("Trials", str(len(report["trials"])), ""),
        ),
        bullets(
            [f"Recipe: {winner['recipe']}.", *(line for line in details(report) if not line.startswith("Kept in"))]
        ),
    )


def _kind(trial: Report, report: Report) -> str:
    if trial in (report["winner"], report["baseline"]):
        return "winner" if trial == report["winner"] else "baseline"
    return "passed" if trial["status"] == "ok" else "rejected"


def _frontier(report: Report) -> Markup | None:
    points = [
        Point(trial["recipe"], trial["error"], trial["speedup"], trial["speedup_interval"], _kind(trial, report))
        for trial in report["trials"]
        if trial["speedup"] and trial["error"] is not None
    ]
    caption = "Each dot is a trial. The line joins those that no other beats on both."
    return section("Speed against error", frontier(points, report["tolerance"]), caption=caption) if points else None


def _latency(report: Report) -> Markup | None:
    spreads = []
    for role in ("baseline",) if report["baseline_won"] else ("baseline", "winner"):
        if rounds := report.get("rounds_ms", {}).get(role):
            span = f"{text.duration(min(rounds))} to {text.duration(max(rounds))} in {len(rounds)} rounds"
            counts = [(milliseconds, 1) for milliseconds in rounds]
            spreads.append(Spread(report[role]["recipe"], span, counts, statistics.median(rounds), role))
    caption = "Fresh rounds, timed after the search. The line marks the median."
    return section("Latency", distributions(spreads, bins=56), caption=caption) if spreads else None


def _trials(report: Report) -> Markup:
    trials = sorted(report["trials"], key=lambda trial: -(trial["speedup"] or 0))
    kinds = [_kind(trial, report) for trial in trials]
    rows = [
        (
            trial["recipe"],
            text.duration(trial["latency_ms"]),
            _speedup(trial),
            text.error(trial["error"]),
            text.size(trial["memory_bytes"]),
            joined(
                tag(
                    f"span.badge.{kind}",
                    kind if kind == "winner" or (kind, trial["status"]) == ("baseline", "ok") else trial["status"],
                ),
                trial["reason"] or _why_not(trial, kind, report),
            ),
        )
        for trial, kind in zip(trials, kinds, strict=True)
    ]
    return table(["Recipe", "Latency>", "Speed-up (95%)>", "Error>", "Memory>", "Result"], rows, kinds)


def _why_not(trial: Report, kind: str, report: Report) -> str:
    if kind != "passed":
        return ""
    slower = (trial["speedup_interval"] or [0, 0])[1] < report["speedup_interval"][0]
    return "slower than the winner" if slower else "no clear gain on the winner"


def _outputs(report: Report) -> Markup:
    rows = [
        (
            output["name"],
            *(text.error(output[key]) for key in ("error", "worst_sample", "worst_channel")),
            "" if output["cosine"] is None else f"{output['cosine']:.6f}",
            f"{output['top1_changed']} of {output['top1_total']}" if "top1_total" in output else "",
        )
        for output in report["outputs"]
    ]
    return table(["Output", "Error>", "Worst sample>", "Worst channel>", "Cosine>", "Top-1 changed>"], rows)
