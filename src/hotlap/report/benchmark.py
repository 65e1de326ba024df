"""A benchmark in words, which the terminal and the page share."""

from typing import Any

from hotlap.measure.latencies import PERCENTILES, calls_needed
from hotlap.measure.noise import NOISY_CONTENTION, NOISY_SPREAD
from hotlap.report import text

Result = dict[str, Any]
NOT_AVAILABLE = "not available"
WITHHELD = "–"

_NOTABLE_DRIFT = 0.02


def results_of(document: dict[str, Any]) -> list[Result]:
    return document.get("results", [document])


def place(result: Result) -> str:
    provider = result.get("provider")
    return result["device"] + (f" ({provider})" if provider and provider != "cpu" else "")


def labels(results: list[Result]) -> list[str]:
    """Each result by what sets it apart from the others."""
    parts = [
        [result["model"] for result in results],
        [place(result) for result in results],
        [f"batch {result['batch']}" for result in results],
        [f"{result['threads']} thread{'s' * (result['threads'] > 1)}" for result in results],
    ]
    telling = [values for values in parts if len(set(values)) > 1] or parts[:1]
    return [", ".join(values) for values in zip(*telling, strict=True)]


def per_second(value: float) -> str:
    return f"{value:,.0f}/s" if value >= 99.95 else f"{value:.3g}/s"


def typical_latency(result: Result, key: str = "latency_ms") -> float:
    return result[key]["p50"] or result[key]["mean"]


def first_token(result: Result) -> str:
    return text.duration(typical_latency(result, "first_token_ms")) if "first_token_ms" in result else ""


def token_rate(result: Result) -> str:
    return per_second(result["tokens_per_s"]) if result.get("tokens_per_s") else ""


def token_rate_range(result: Result) -> str:
    return " to ".join(map(per_second, result.get("tokens_per_s_range") or ()))


def energy(result: Result) -> str:
    if not (reading := result["energy"]):
        return NOT_AVAILABLE
    return "about " * reading["estimated"] + text.energy(reading["joules_per_inference"])


def _times(ratio: float, interval: list[float] | None, *, inverted: bool = False) -> tuple[str, str]:
    """A ratio, and its interval in brackets."""
    value, *ends = (1 / each if inverted else each for each in (ratio, *(interval or ())))
    digits = 2 if value < 10 else 1 if value < 100 else 0
    return f"{value:.{digits}f}×", f" (95%: {min(ends):.{digits}f}–{max(ends):.{digits}f})" if ends else ""


def standing(result: Result) -> str:
    """Against the first of its race."""
    if "speedup" not in result:
        return ""
    slower = result["tie"] is False and result["speedup"] < 1
    ratio, interval = _times(result["speedup"], result["speedup_interval"], inverted=slower)
    word = {True: ", a tie", None: ", too few rounds"}.get(result["tie"], " slower" if slower else " faster")
    return ratio + word + interval


def verdict(results: list[Result]) -> str:
    named = list(zip(labels(results), results, strict=True))
    if regressed := [(label, r["baseline"]) for label, r in named if r.get("baseline", {}).get("regressed")]:
        return " ".join(f"{label} regressed: {_change(change)}." for label, change in regressed)
    if doubted := [(label, r["baseline"]) for label, r in named if r.get("baseline", {}).get("inconclusive")]:
        return " ".join(f"{label} is inconclusive: {_change(change)}. {_doubt(change)}" for label, change in doubted)
    if "max_latency_ms" in results[0]:
        return " ".join(_rate_verdict(label, result) for label, result in named)
    if len(results) == 1:
        (result,) = results
        measure = "median" if result["latency_ms"]["p50"] else "mean"
        speed = f"{text.duration(typical_latency(result))} a call ({measure}), {per_second(result['throughput_per_s'])}"
        if first_token(result):
            rate = f", then {token_rate(result).replace('/s', ' tokens/s')}" * bool(token_rate(result))
            call = text.duration(typical_latency(result))
            speed = f"{first_token(result)} to the first token{rate}; {call} a call ({measure})"
        return f"{result['model']} on {place(result)}: {speed}."
    if sum("speedup" not in result for result in results) > 1:
        if token_rate(results[0]):
            label, best = max(named, key=lambda pair: pair[1]["tokens_per_s"] or 0)
            return f"Most tokens: {label}, with {token_rate(best)} after {first_token(best)} to the first."
        label, best = max(named, key=lambda pair: pair[1]["samples_per_s"] or pair[1]["throughput_per_s"])
        rate = per_second(best["samples_per_s"] or best["throughput_per_s"])
        unit = "samples" if best["samples_per_s"] else "calls"
        return f"Most {unit}: {label}, with {rate} at {text.duration(typical_latency(best))} a call."
    return _race_verdict(named)


def _race_verdict(named: list[tuple[str, Result]]) -> str:
    first, others = named[0][0], named[1:]
    if others[0][1]["tie"] is None:
        return "Too few calls to say which is faster. Raise --inferences."
    label, best = max(others, key=lambda pair: (pair[1]["tie"] is False and pair[1]["speedup"] > 1, pair[1]["speedup"]))
    slower = not best["tie"] and best["speedup"] < 1
    ratio, interval = _times(best["speedup"], best["speedup_interval"], inverted=slower)
    if best["tie"]:
        return f"A tie between {first} and {label}: {ratio}{interval}."
    return f"{first if slower else label} is {ratio} faster than {label if slower else first}{interval}."


def _rate_verdict(label: str, result: Result) -> str:
    bound, p99 = text.duration(result["max_latency_ms"]), text.duration(result["latency_ms"]["p99"])
    if not result["rate_per_s"]:
        alone = text.duration(typical_latency(result))
        return f"{label} holds a p99 of {bound} at no rate: with no queue, a call takes {alone}."
    rate = per_second(result["rate_per_s"])
    if "max_rate_per_s" in result:
        return f"{label} holds a p99 of {bound} up to {rate} (measured: {p99})."
    measured = "it cannot keep up" if result["overloaded"] else f"measured: {p99}"
    return f"{label} {'holds' if result['max_latency_met'] else 'breaks'} a p99 of {bound} at {rate} ({measured})."


def _change(change: dict[str, Any]) -> str:
    times = f"{text.duration(change['before_ms'])} → {text.duration(change['after_ms'])}"
    drift = change["machine_change"] or 0
    allowing = f", allowing for a CPU that took {drift:+.0%} on fixed work" * (abs(drift) >= _NOTABLE_DRIFT)
    return f"{times} at best ({change['change']:+.0%}{allowing}; threshold {change['threshold']:.0%})"


def _doubt(change: dict[str, Any]) -> str:
    if change["change"] > change["threshold"]:
        return "Other work on the CPU could explain that: stop it, and run again."
    return "Other work slowed the baseline's own run, which could hide a regression: record it again."


def labelled(results: list[Result], sentences: list[list[str]]) -> list[str]:
    """What holds for all results is said once, and the rest with the result's label."""
    lines = [
        line if all(line in others for others in sentences) else f"{label}: {line}"
        for label, own in zip(labels(results), sentences, strict=True)
        for line in own
    ]
    return list(dict.fromkeys(lines))


def warnings(results: list[Result]) -> list[str]:
    def overload(result: Result) -> list[str]:
        if not result.get("overloaded"):
            return []
        rate = per_second(result["rate_per_s"])
        return [
            f"Overloaded: calls arrive at {rate}, faster than they are served, so latency grows as the run goes on."
        ]

    lines, causes = labelled(results, [overload(result) for result in results]), []
    spread, other_load = (max(result["noise"][key] or 0 for result in results) for key in ("spread", "other_load"))
    if spread >= NOISY_SPREAD:
        causes.append(f"its rounds differ by {spread:.0%}")
    if other_load >= NOISY_CONTENTION:
        causes.append(f"other work took {other_load:.0%} of the CPU")
    if causes:
        lines.append(f"The machine was noisy: {' and '.join(causes)}. Close other work, and run again.")
    return lines


def remarks(results: list[Result]) -> list[str]:
    def of(result: Result) -> list[str]:
        lines = []
        withheld = next((name for name in ("p50", "p90", "p95", "p99") if result["latency_ms"][name] is None), None)
        # Some runners on a device log no single call's time, and generating is too slow to expect a tail of.
        if withheld and not result.get("only_totals") and (withheld == "p50" or not first_token(result)):
            lines.append(f"Too few calls for {withheld}, which needs {calls_needed(PERCENTILES[withheld]):,}.")
        if (change := result.get("baseline")) and not (change["regressed"] or change["inconclusive"]):
            within = ", which is under a microsecond" * (change["change"] > change["threshold"])
            lines.append(f"No regression from the baseline: {_change(change)}{within}.")
        return lines + result["notes"]

    return labelled(results, [of(result) for result in results])


def facts(result: Result) -> list[tuple[str, str]]:
    """One result, as headings with their values."""
    calls = f"{result['inferences']:,} from {result['threads']} thread{'s' * (result['threads'] > 1)}"
    if result["rate_per_s"]:
        calls += f", arriving at random at {per_second(result['rate_per_s'])} and timed from when each was due"
    samples = f" ({per_second(result['samples_per_s'])} in samples)" if (result["batch"] or 1) > 1 else ""
    mode = f", mode {result['pmode']}" if result["pmode"] else ""
    counter = f" a call ({result['energy']['source']})" if result["energy"] else ""
    return [
        ("Device", f"{place(result)}, {result['device_name']}{mode}"),
        ("Recipe", result["recipe"]),
        ("Inputs", (text.shapes(result["shapes"]) or "none") + " (generated)" * result["generated_inputs"]),
        ("Calls", f"{calls}, after {result['warmup_runs']:,} to warm up"),
        ("Load", text.duration(result["load_ms"]) or (NOT_AVAILABLE if "target" in result else "loaded already")),
        ("First call", text.duration(result["first_call_ms"]) or NOT_AVAILABLE),
        *_token_facts(result),
        ("Whole call" if first_token(result) else "Latency", _percentiles(result["latency_ms"])),
        ("Throughput", per_second(result["throughput_per_s"]) + samples),
        ("Host memory", text.size(result["host_memory_bytes"]) or NOT_AVAILABLE),
        ("Device memory", text.size(result["device_memory_bytes"]) or NOT_AVAILABLE),
        ("Energy", energy(result) + counter),
    ]


def _percentiles(times: dict[str, float | None]) -> str:
    return "  ".join(f"{name} {text.duration(ms)}" for name, ms in times.items() if ms)


def _token_facts(result: Result) -> list[tuple[str, str]]:
    if not first_token(result):
        return []
    prompt = f", after a prompt of {result['prompt_tokens']:,}" if result["prompt_tokens"] else ""
    rows = [
        ("Tokens", f"{result['new_tokens']:,} new{prompt}"),
        ("First token", _percentiles(result["first_token_ms"])),
    ]
    return rows + [("Later tokens", f"{token_rate(result)} (from {token_rate_range(result)})")] * bool(
        token_rate(result)
    )


def common_facts(results: list[Result]) -> list[tuple[str, str]]:
    """The inputs and the load, where all results had the same."""
    first, *others = map(facts, results)
    return [row for row in first if row[0] in ("Inputs", "Calls", "Tokens") and all(row in rows for rows in others)]


def columns(results: list[Result]) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
    """Several results' speeds, and their other costs. A title that ends in > is a number's."""
    speeds = {
        "Model": labels(results),
        "First token>": list(map(first_token, results)),
        "Tokens>": list(map(token_rate, results)),
        **{
            f"{name}>": [text.duration(result["latency_ms"][name]) or WITHHELD for result in results]
            for name in (("min", "p50", "max") if first_token(results[0]) else ("mean", "p50", "p90", "p99"))
        },
        "Calls>": [per_second(result["throughput_per_s"]) for result in results],
        "Samples>": [per_second(result["samples_per_s"]) if result["samples_per_s"] else "" for result in results],
        "Against the first": [standing(result) for result in results],
    }
    costs = {
        "Model": labels(results),
        "Load>": [text.duration(result["load_ms"]) for result in results],
        "First call>": [text.duration(result["first_call_ms"]) for result in results],
        "Host memory>": [text.size(result["host_memory_bytes"]) for result in results],
        "Device memory>": [text.size(result["device_memory_bytes"]) or NOT_AVAILABLE for result in results],
        "Energy>": [energy(result) for result in results],
    }
    return {title: cells for title, cells in speeds.items() if any(cells)}, costs
