"""What `accelerate` did, in a few lines."""

from typing import Any

from hotlap.report import text


def summary(report: dict[str, Any]) -> str:
    if report["reason"]:
        lines = [f"The program is unchanged. {report['reason']}"]
    elif report["speedup"] is None:
        lines = ["The program uses plans that were tuned elsewhere, so its speed here is not known."]
    else:
        times = f"{text.duration(report['baseline_run_ms'])} → {text.duration(report['run_ms'])}"
        gain = text.speedup(report["speedup"], report["speedup_interval"])
        lines = [f"The program runs {gain} as fast ({times}), with an error of {text.error(report['error'])}."]
    for part in report["parts"]:
        gain = _closeness(part) if "kl" in part else text.speedup(part["speedup"])
        lines.append(f"{part['share']:6.0%}  {part['name']} ({part['model']}): {part['winner']['recipe']} {gain}")
    if not report["reason"]:
        lines += [f"{part['share']:6.0%}  {part['reason']}" for part in report["left"]]
        lines.append(f"{report['outside_share']:6.0%}  outside the models")
    return "\n".join(text.plain(line).rstrip() for line in lines)


def _closeness(part: dict[str, Any]) -> str:
    before = f", and {part['source_kl']:.2g} in its own 16 bits" if part["source_kl"] else ""
    agreement = f"the same top token in {part['same_top_token']:.1%} of {part['predictions']} predictions"
    return f"(KL {part['kl']:.2g}{before}; {agreement})"
