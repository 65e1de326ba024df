"""How good a picker is. Efficiency is the speed of its pick as a share of the best measured speed."""

from typing import Any

import numpy as np

from hotlap.kernels.tables.timings import Timings

SHORTLIST = 5


def score(timings: Timings, scores: np.ndarray, lead: np.ndarray | None = None) -> dict[str, Any]:
    """The report for a picker that gave each row a score, beside the best fixed configurations in hindsight."""
    ids = timings.config_ids
    tried = np.bincount(ids)
    # The extra zero keeps a configuration that was timed on one lucky shape from the top.
    fixed = (np.bincount(ids, timings.efficiency) / (tried + 1))[ids]
    report = {
        "shapes": len(timings.starts),
        "layers": len(set(timings.layers())),
        **_picks(timings, scores),
        "best_fixed": {"config": timings.row(int(fixed.argmax()), timings.config), **_picks(timings, fixed)},
    }
    if lead is not None and timings.vendor_ms is not None:
        picked = timings.places(scores) == 0
        speedup = np.nan_to_num(timings.vendor_ms / timings.measured["latency"], nan=1.0)[picked]
        chosen = lead[picked] > 1
        report["against_vendor"] = {
            "kernel_only": float(np.exp(np.log(speedup).mean())),
            "with_fallback": float(np.exp(np.log(np.where(chosen, speedup, 1)).mean())),
            "worst": float(np.where(chosen, speedup, 1).min()),
            "kernel_share": float(chosen.mean()),
        }
    return report


def _picks(timings: Timings, scores: np.ndarray) -> dict[str, Any]:
    places = timings.places(scores)

    def best_of(count: int) -> dict[str, float]:
        reached = np.maximum.reduceat(np.where(places < count, timings.efficiency, 0), timings.starts)
        return {"mean": float(reached.mean()), "p10": float(np.percentile(reached, 10)), "worst": float(reached.min())}

    return {"first_pick": best_of(1), "best_of_five": best_of(SHORTLIST)}
