"""What the kernel commands found, in a terminal."""

from typing import Any

from hotlap.report.text import plain


def show_ranking(report: dict[str, Any]) -> None:
    ranking = report["ranking"]
    headings = {"tflops": "TFLOPS", "calls_per_ms": "Calls/ms", "calls_per_unit": "1/time"}
    field, heading = next(pair for pair in headings.items() if pair[0] in ranking[0])
    digits = 2 if ranking[0][field] >= 10 else 4
    print(f"Rank  {heading:>9}  Kernel ({len(ranking)} of {report['candidates']}, as predicted)")
    for place, entry in enumerate(ranking, 1):
        print(f"{place:>4}  {entry[field]:>9.{digits}f}  {plain(entry['kernel_name'])}")


def show_scores(report: dict[str, Any]) -> None:
    print(
        f"{report['rows']:,} timings ({report['failed_rows']:,} failed) of {report['configurations']:,} configurations "
        f"on {report['shapes']:,} shapes"
    )
    print(f"Problem:        {', '.join(report['problem_columns'])}")
    print(f"Configuration:  {', '.join(report['config_columns'])}")
    if not (result := report["validation"]):
        return
    title = f"Efficiency on {result['layers']} {'held-out ' if 'folds' in result else ''}layers"
    print(f"\n{title:<36}{'mean':>9}{'p10':>9}{'worst':>9}")
    for picker, picks in (("Model", result), ("Best fixed", result["best_fixed"])):
        for key in ("first_pick", "best_of_five"):
            print(f"{picker + ', ' + key.replace('_', ' '):<36}" + "".join(f"{x:>9.2%}" for x in picks[key].values()))
    fixed = ", ".join(f"{name}={value}" for name, value in result["best_fixed"]["config"].items())
    print(f"\nBest fixed configuration: {plain(fixed)}")
    if vendor := result.get("against_vendor"):
        print(
            f"Speed against the vendor's library, geometric mean: {vendor['kernel_only']:.3f}×\n"
            f"Leaving it the {1 - vendor['kernel_share']:.0%} of shapes that it is predicted to win: "
            f"{vendor['with_fallback']:.3f}×"
        )
