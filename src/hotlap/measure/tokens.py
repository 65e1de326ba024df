"""When the tokens of a generating model arrive."""

import math
import statistics
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from hotlap.errors import InputError
from hotlap.measure.latencies import Latencies


class Generated(NamedTuple):
    """One call. The times are seconds from its start."""

    first: float
    last: float
    rows: int
    tokens: int
    """The new ones of all rows."""


class TokenClock:
    """A streamer for transformers' `generate`, which hands it the prompt and then each step's tokens."""

    def __init__(self) -> None:
        self.calls: list[Generated] = []
        self.start()

    def start(self) -> None:
        self._steps: list[tuple[float, Sequence[int]]] = []
        self._awaits_prompt, self._started = True, time.perf_counter()

    def put(self, tokens: Any) -> None:
        if not self._awaits_prompt:
            self._steps.append((time.perf_counter(), tokens.shape))
        self._awaits_prompt = False

    def end(self) -> None:
        self._awaits_prompt = True

    def stop(self) -> None:
        if not self._steps:
            raise InputError("its generate gave the streamer no token")
        (first, shape), (last, _) = self._steps[0], self._steps[-1]
        tokens = sum(math.prod(each) for _, each in self._steps)
        self.calls.append(Generated(first - self._started, last - self._started, shape[0], tokens))


def describe_tokens(calls: Sequence[Generated]) -> dict[str, Any]:
    """The rate leaves out the first token, whose time is that of reading the prompt."""
    firsts = Latencies()
    firsts.add([call.first for call in calls])
    rates = [(call.tokens - call.rows) / (call.last - call.first) for call in calls if call.last > call.first]
    return {
        "new_tokens": round(statistics.fmean(call.tokens / call.rows for call in calls)),
        "first_token_ms": firsts.in_milliseconds(),
        "tokens_per_s": statistics.median(rates) if rates else None,
        "tokens_per_s_range": [min(rates), max(rates)] if rates else None,
    }
