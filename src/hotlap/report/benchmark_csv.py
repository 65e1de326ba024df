"""A benchmark as CSV."""

import csv
import io
from typing import Any

from hotlap.report import text
from hotlap.report.benchmark import Result, results_of

_FORMULA_STARTS = ("=", "+", "-", "@")


def benchmark_csv(document: dict[str, Any]) -> str:
    """One row for each result. An empty cell was not measured, or is withheld."""
    rows = [_row(result, document["machine"]) for result in results_of(document)]
    sheet = io.StringIO()
    writer = csv.DictWriter(sheet, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows({title: _cell(value) for title, value in row.items()} for row in rows)
    return sheet.getvalue()


def _row(result: Result, machine: dict[str, Any]) -> dict[str, Any]:
    def picked(*keys: str) -> dict[str, Any]:
        return {key: result.get(key) for key in keys}

    low, high = result.get("speedup_interval") or (None, None)
    return {
        **picked("model", "device", "provider", "recipe"),
        "shapes": text.shapes(result["shapes"]),
        **picked("batch", "threads", "rate_per_s", "inferences"),
        **{f"{name}_ms": value for name, value in result["latency_ms"].items()},
        **picked("throughput_per_s", "samples_per_s", "load_ms", "first_call_ms"),
        **picked("host_memory_bytes", "device_memory_bytes"),
        "joules_per_inference": (result["energy"] or {}).get("joules_per_inference"),
        "speedup": result.get("speedup"),
        "speedup_low": low,
        "speedup_high": high,
        **picked("tie", "max_rate_per_s", "overloaded", "noisy"),
        "baseline_change": result.get("baseline", {}).get("change"),
        "regressed": result.get("baseline", {}).get("regressed"),
        "device_name": result["device_name"] or machine["cpu"],
        "inconclusive": result.get("baseline", {}).get("inconclusive"),
        **(_token_cells(result) if "first_token_ms" in result else {}),
    }


def _token_cells(result: Result) -> dict[str, Any]:
    least, most = result["tokens_per_s_range"] or (None, None)
    return {
        **{key: result[key] for key in ("prompt_tokens", "new_tokens", "tokens_per_s")},
        "tokens_per_s_min": least,
        "tokens_per_s_max": most,
        **{f"first_token_{name}_ms": value for name, value in result["first_token_ms"].items()},
    }


def _cell(value: Any) -> Any:
    if isinstance(value, str):  # a spreadsheet runs text that starts like a formula
        value = text.plain(value)
        return "'" + value if value.lstrip().startswith(_FORMULA_STARTS) else value
    return f"{value:.6g}" if isinstance(value, float) else value
