"""The timings in what ExecuTorch's runners log."""

import re
from dataclasses import dataclass

_NUMBER = r"(\d+(?:\.\d+)?(?:e[-+]?\d+)?)"
_ITERATION = re.compile(rf"Iteration (\d+) of \d+: {_NUMBER} ms")
_TOTAL = re.compile(rf"Model executed successfully \d+ time\(s\) in {_NUMBER} ms")
_LOADED = re.compile(rf"(?:Model loaded in |^load: ){_NUMBER}", re.MULTILINE)
_ENN_MEAN = re.compile(rf"\d+ inference took {_NUMBER} ms, avg {_NUMBER} ms")
_ENN_STATISTIC = re.compile(rf"^(1st|avg): {_NUMBER}", re.MULTILINE)


@dataclass(frozen=True)
class Timings:
    """The runner's own, in milliseconds."""

    mean: float
    each: list[float]
    """Empty where the runner gives only a total."""
    load: float | None
    first: float | None
    includes_first: bool
    """The mean is over a cold first run too."""


def _load_time(log: str) -> float | None:
    return float(found[1]) if (found := _LOADED.search(log)) else None


def generic_timings(log: str, count: int, warm_up: int) -> Timings | None:
    """This runner has no warm-up of its own, so the first iterations are dropped where it lists them."""
    each = [float(time) for time in dict(_ITERATION.findall(log)).values()]
    if len(each) == count + warm_up:  # logcat drops lines when they come quickly
        return Timings(sum(each[warm_up:]) / count, each[warm_up:], _load_time(log), each[0], not warm_up)
    total = _TOTAL.search(log)
    return Timings(float(total[1]) / (count + warm_up), [], _load_time(log), None, True) if total else None


def enn_timings(log: str) -> Timings | None:
    statistics = {name: float(time) for name, time in _ENN_STATISTIC.findall(log)}
    logged = _ENN_MEAN.search(log)
    mean = float(logged[2]) if logged else statistics.get("avg")
    return None if mean is None else Timings(mean, [], _load_time(log), statistics.get("1st"), not logged)
