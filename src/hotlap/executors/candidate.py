"""One way to run a model, loaded, as a search checks and times it."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

from hotlap.backends.onnxruntime_session import plain_message
from hotlap.errors import InputError
from hotlap.measure.timing import Call, peak_memory, take_turn, wait_until_quiet
from hotlap.measure.tokens import TokenClock
from hotlap.model.samples import byte_size
from hotlap.model.signature import Feed


class Candidate:
    clock: TokenClock | None = None
    """Only a model that generates has one."""

    def __init__(
        self,
        answer: Callable[[Feed], list[Any]],
        call: Callable[[Feed], Call] | None = None,
        details: dict[str, Any] | None = None,
        calls_handed_on: Callable[[], int] = int,
    ) -> None:
        self.answer = answer
        """A flat feed's flat outputs, through the call that users make."""
        self.call = call or (lambda feed: (answer, (feed,)))
        """That call itself, with its arguments in the user's form, for timing."""
        self.details = {} if details is None else details
        self.calls_handed_on = calls_handed_on
        """How many calls a plan's first route has not answered."""
        self._calls: list[Call] = []

    def outputs(self, feeds: list[Feed]) -> list[list[Any]]:
        return [self.answer(feed) for feed in feeds]

    def outputs_if_valid(self, feeds: list[Feed]) -> list[list[Any] | None]:
        outputs: list[list[Any] | None] = [None] * len(feeds)
        for at, feed in enumerate(feeds):
            with contextlib.suppress(Exception):
                outputs[at] = self.answer(feed)
        return outputs

    def apply(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """For calls that depend on each other's answers. `function` takes `answer` first."""
        return function(self.answer, *arguments)

    def routed_outputs(self, feeds: list[Feed]) -> tuple[list[list[Any]], list[bool]]:
        """Also whether the plan's first route gave each."""
        outputs, fast = [], []
        for feed in feeds:
            before = self.calls_handed_on()
            outputs.append(self.answer(feed))
            fast.append(self.calls_handed_on() == before)
        return outputs, fast

    def reference(
        self, feeds: list[Feed], numbers: list[int], least: int, seconds: float, max_bytes: int, budget: float
    ) -> tuple[list[list[Any]], float, bool]:
        """Outputs for as many feeds as time and memory allow, the seconds for one, and whether `budget` ran out."""
        outputs: list[list[Any]] = []
        start, size, is_cut_short = time.monotonic(), 0, False
        for number, feed in zip(numbers, feeds, strict=True):
            spent = time.monotonic() - start
            if len(outputs) >= least and (spent > seconds or size > max_bytes):
                break
            # At a power of two, so that the same budget makes the same split again, and the search resumes.
            if is_cut_short := len(outputs).bit_count() == 1 and spent * min(2, len(feeds) / len(outputs)) > budget:
                break
            try:
                outputs.append(self.answer(feed))
            except Exception as error:
                raise InputError(f"The model itself fails on sample {number}: {plain_message(error)}") from error
            size += byte_size(outputs[-1])
        return outputs, max((time.monotonic() - start) / len(outputs), 1e-6), is_cut_short

    def hold(self, feeds: list[Feed]) -> None:
        """Keep these calls for timing, and make each once: a first call may build its route."""
        self._calls = [self.call(feed) for feed in feeds]
        first_of_each_shape = {
            str([getattr(v, "shape", None) for v in feed.values()]): at for at, feed in enumerate(feeds)
        }
        for function, arguments in (self._calls[at] for at in first_of_each_shape.values()):
            function(*arguments)

    def turn(self, indices: list[int], seconds: float, callers: int) -> float:
        return take_turn([self._calls[index % len(self._calls)] for index in indices], seconds, callers)

    def rest(self) -> None:
        wait_until_quiet()

    def energy_turn(self, indices: list[int], seconds: float, device: str) -> tuple[float, float | None]:
        """Seconds and joules for one call."""
        from hotlap.hardware.energy import energy_meter

        meter = energy_meter(device)
        if meter is None:
            return self.turn(indices, seconds, 1), None
        with meter.measure() as reading:
            cost = take_turn([self._calls[index % len(self._calls)] for index in indices], seconds)
        return cost, reading.joules and reading.joules / reading.seconds * cost

    def facts(self) -> tuple[int | None, dict[str, Any]]:
        return peak_memory(), self.details
