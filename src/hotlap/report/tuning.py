"""A search's result in a terminal."""

from typing import Any

from rich.table import Table
from rich.text import Text

from hotlap.report import text
from hotlap.report.placement import placement_lines

_RANKED_ROWS = 8
_NAMED_LAYERS = 4


def trial_table(trials: list[dict[str, Any]], winner: dict[str, Any] | None = None, goal: str = "latency") -> Table:
    extra = {"memory": ["Memory>"], "energy": ["Energy>"]}.get(goal, [])
    grid = text.table(
        "", "Recipe", "Per sample>" if goal == "throughput" else "Latency>", "Speed-up>", *extra, "Error>", ""
    )
    for trial in trials:
        passed = trial["status"] == "ok"
        costs = {"Memory>": text.size(trial["memory_bytes"]), "Energy>": text.energy(trial["energy_joules"])}
        reason = trial["reason"] or ""
        grid.add_row(
            "★" if trial == winner else " " if passed else "✗",
            text.plain(trial["recipe"]),
            text.duration(trial["latency_ms"]),
            text.speedup(trial["speedup"], trial["speedup_interval"]),
            *(costs[column] for column in extra),
            text.error(trial["error"]),
            text.plain("over the tolerance" if reason.startswith("error") and "is over" in reason else reason[:90]),
            style="bold green" if trial == winner else None if passed else "dim",
        )
    return grid


def show_tuning(report: dict[str, Any]) -> None:
    screen = text.console()
    ranked = _ranking(report)
    screen.print(trial_table(ranked, report["winner"], report["goal"]))
    if hidden := len(report["trials"]) - len(ranked):
        screen.print(f"   and {hidden} more, which --json lists", style="dim")
    screen.print()
    screen.print(Text(text.plain(verdict(report)), "bold"), soft_wrap=True)
    for line in details(report):
        screen.print(text.plain(line), soft_wrap=True)
    screen.print()
    screen.print(f"    model = hotlap.load({text.plain(report['plan'])!r})", style="cyan", soft_wrap=True)


def _ranking(report: dict[str, Any]) -> list[dict[str, Any]]:
    """The best few, always with the winner, the baseline and the first failures."""
    trials = sorted(report["trials"], key=lambda trial: -(trial["speedup"] or 0))
    if report["goal"] == "memory":
        trials.sort(key=lambda trial: trial["memory_bytes"] or float("inf"))
    failures = [trial for trial in trials if trial["status"] in ("failed", "timeout", "unavailable")][:3]
    always = [report["winner"], report["baseline"], *failures]
    timed = [trial for trial in trials if trial["latency_ms"] and trial not in always]
    lossy = [trial for trial in timed if trial["status"] != "ok"][: _RANKED_ROWS // 2 - 1]
    shown = always + (lossy + [trial for trial in timed if trial not in lossy])[: _RANKED_ROWS - 2]
    return [trial for trial in trials if trial in shown]


def verdict(report: dict[str, Any]) -> str:
    winner, baseline, samples = report["winner"], report["baseline"], report["samples"]
    if samples["held_out"]:
        evidence = f"{samples['held_out']} held-out samples"
    else:
        evidence = f"{samples['selection']} {'generated input' if samples['generated'] else 'sample'}"
        evidence += "s" * (samples["selection"] != 1)
    measure = f"{report['metric']} error" if report["metric"] else "error"
    if unlike := report.get("unlike_error"):
        evidence += f" and {text.error(unlike)} on inputs unlike them"
    accuracy = f"{measure} {text.error(report['error'])} on {evidence} ({limits(report)})"
    cached = " [cached]" if report.get("cached") else ""
    if report["baseline_won"]:
        better = {"memory": "smaller", "energy": "more frugal"}.get(report["goal"], "faster")
        kept = f"keeping {baseline['recipe']} at {text.duration(baseline['latency_ms'])}"
        return f"{report['model']}: nothing {better} was found; {kept}, {accuracy}.{cached}"
    low, high = report["speedup_interval"]
    change = f"{text.duration(baseline['latency_ms'])} → {text.duration(winner['latency_ms'])}"
    speed = f"{report['speedup']:.2f}× {'faster' if low > 1 else 'the speed'} (95%: {low:.2f}–{high:.2f}), {change}"
    if report["goal"] == "memory":
        speed = f"{text.size(baseline['memory_bytes'])} → {text.size(winner['memory_bytes'])} of memory, {speed}"
    elif report["goal"] == "energy":
        speed = f"{text.energy(baseline['energy_joules'])} → {text.energy(winner['energy_joules'])} a call, {speed}"
    return f"{report['model']}: {speed}, {accuracy}.{cached}"


def limits(report: dict[str, Any]) -> str:
    """What the winner was held to."""
    named = {"tolerance": report["tolerance"], "max drop": report.get("max_drop")}
    return ", ".join(f"{name} {value:g}" for name, value in named.items() if value is not None)


def _accuracy(report: dict[str, Any]) -> str:
    accuracy, samples = report["accuracy"], report["samples"]
    low, high = accuracy["drop_interval"]
    return (
        f"Accuracy {accuracy['source']:.2f}% → {accuracy['tuned']:.2f}% on {samples['labels']:,} "
        f"{'held-out ' * bool(samples['held_out'])}labels: a drop of {accuracy['drop']:.2f} points "
        f"(95%: {low:.2f} to {high:.2f})."
    )


def details(report: dict[str, Any]) -> list[str]:
    lines = [_accuracy(report)] if "accuracy" in report else []
    if loop := report.get("closed_loop"):
        lines.append(
            f"On its own state for {loop['steps']:,} steps in {loop['streams']:,} stream{'s' * (loop['streams'] > 1)}, "
            f"the error is {text.error(loop['error'])}, and {text.error(loop['end_error'])} at the end."
        )
    if (share := report.get("fast_route_share", 1)) < 1:
        lines.append(f"{share:.0%} of the held-out calls take the fast route. The speed-up includes the others.")
    if sizes := report.get("fast_route_sizes"):
        lines.append(f"A call takes the fast route only if {'; and '.join(sizes)}.")
    if load := report.get("throughput"):
        lines.append(
            f"Call it in batches of {load['batch']} from {load['callers']} thread(s) for {load['samples_per_s']:,.0f} "
            f"samples/s. The baseline does {load['baseline_samples_per_s_one_at_a_time']:,.0f}/s one at a time; "
            "the speed-up compares the two under the same load."
        )
    for output in report["outputs"]:
        if "top1_total" in output:
            lines.append(
                f"Top-1 answers changed in '{output['name']}': {output['top1_changed']} of {output['top1_total']}."
            )
    if kept := report.get("layers", {}).get("fp32"):
        more = f" and {len(kept) - _NAMED_LAYERS} more" if len(kept) > _NAMED_LAYERS else ""
        lines.append(f"Kept in float: {', '.join(kept[:_NAMED_LAYERS])}{more}.")
    if report["looser"]:
        offers = [
            f"--tolerance {hint['tolerance']:g} would give {hint['speedup']:.1f}×" for hint in report["looser"][:2]
        ]
        lines.append("; ".join(offers) + ".")
    if report.get("placement"):
        lines += placement_lines({**report, "compile_cache": None}) + report["device_notes"]
    return lines + report["notes"]


def show_overview(results: list[dict[str, Any]]) -> None:
    """One row for each of several models."""
    grid = text.table("Model", "Speed-up>", "Error>", "Plan")
    for result in results:
        if "failure" in result:
            grid.add_row(text.plain(result["model"]), "", "", text.plain(result["failure"]), style="red")
        else:
            speed = text.speedup(result["speedup"], result["speedup_interval"])
            grid.add_row(text.plain(result["model"]), speed, text.error(result["error"]), text.plain(result["plan"]))
    screen = text.console()
    screen.print()
    screen.print(grid)
