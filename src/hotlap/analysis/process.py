"""A candidate for `bench`, `compare` and `inspect`: in a worker, or in this process if it was given as an object."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from hotlap.backends.onnxruntime_session import plain_message
from hotlap.errors import DeviceError, HotlapError, InputError
from hotlap.executors.candidate import Candidate
from hotlap.measure.load import Turn, closed_loop, open_loop
from hotlap.measure.noise import Contention
from hotlap.measure.timing import Call, peak_memory, wait_until_quiet
from hotlap.measure.yardstick import time_yardstick
from hotlap.model.signature import Feed, shapes_of
from hotlap.system.runtimes import import_runtime
from hotlap.system.worker import InProcess, Worker, WorkerError


class _Warnings(logging.Handler):
    """What hotlap logs in a worker, which the user would otherwise never see."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


class TimedCandidate:
    def __init__(self, opener: Callable[[], Candidate], in_worker: bool) -> None:
        self._warnings = _Warnings()
        if in_worker:
            logging.getLogger("hotlap").addHandler(self._warnings)
            for library in ("onnx", "onnxruntime"):  # so that the load time is the model's
                import_runtime(library)
        start = time.perf_counter()
        self._candidate = opener()
        self._load_seconds = time.perf_counter() - start
        self._calls: list[Call] = []
        self._contention = Contention()

    def facts(self) -> dict[str, Any]:
        details = self._candidate.details
        notes = [*details.get("notes", []), *self._warnings.messages]
        costs = {"load_seconds": self._load_seconds, "peak_memory": peak_memory(), "contention": self._contention}
        return {**details, **costs, "notes": notes}

    def outputs(self, feeds: list[Feed], first_number: int = 0) -> list[list[Any]]:
        results = []
        for number, feed in enumerate(feeds, first_number):
            with _blaming(number):
                results.append(self._candidate.answer(feed))
        return results

    def values(self, names: list[str], feed: Feed) -> list[Any]:
        """Only these outputs, of a model that `open_build` opened."""
        run: Callable[..., list[Any]] = self._candidate.call(feed)[0]
        with _blaming(None):
            return run(names, feed, None)

    def warm_up(self, feeds: list[Feed], runs: int) -> tuple[float, float]:
        """Keep the calls. Returns the seconds of the very first, and of the quickest made here."""
        self._calls = [self._candidate.call(feed) for feed in feeds]
        # A new shape may build a route of its own, which is no part of the steady state.
        each_shape = {str(shapes_of(feed)): number for number, feed in enumerate(feeds)}
        unseen = [number for number in each_shape.values() if runs and len(each_shape) > 1]
        times = []
        for number in [0, *unseen, *(run % len(feeds) for run in range(runs))]:
            function, arguments = self._calls[number]
            with _blaming(None):
                start = time.perf_counter()
                function(*arguments)
                times.append(time.perf_counter() - start)
        wait_until_quiet()
        return times[0], min(times)

    def turn(self, first: int, settings: dict[str, Any], then_rest: bool) -> Turn:
        """`settings` are `open_loop`'s if they hold a rate, and otherwise `closed_loop`'s."""
        first %= len(self._calls)
        loop: Callable[..., Turn] = open_loop if "rate" in settings else closed_loop
        with _blaming(None), self._contention.watching():
            worked, began = time.process_time(), time.perf_counter()
            turn = loop(self._calls[first:] + self._calls[:first], **settings)
            turn.busy_cores = (time.process_time() - worked) / (time.perf_counter() - began)
        if clock := self._candidate.clock:  # the untimed calls came first
            turn.generated, clock.calls = clock.calls[-turn.latencies.count :], []
        turn.fastest_each = turn.fastest_each[-first:] + turn.fastest_each[:-first]  # back in the held order
        if self._candidate.details["device"] == "cpu":
            turn.yardstick = time_yardstick(turn.busy_cores)
        if then_rest:
            wait_until_quiet()
        return turn

    def energy(self, settings: dict[str, Any]) -> dict[str, Any] | None:
        """From a turn of its own, since polling a counter would disturb the timed ones."""
        from hotlap.hardware.energy import energy_meter

        if (meter := energy_meter(self._candidate.details["device"])) is None:
            return None
        with meter.measure() as reading:
            turn = self.turn(0, settings, then_rest=False)
        wait_until_quiet()
        if reading.joules is None:
            return None
        return {
            "joules_per_inference": reading.joules / turn.finished,
            "watts": reading.joules / reading.seconds,
            "source": meter.source,
            "estimated": meter.estimated,
        }


@contextmanager
def _blaming(number: int | None) -> Iterator[None]:
    try:
        yield
    except (DeviceError, MemoryError):
        raise
    except Exception as error:
        cause = plain_message(error).removeprefix("The model cannot run on this input: ")
        raise _CallFailed(f"{'one of its inputs' if number is None else f'sample {number}'}: {cause}") from error


class _CallFailed(InputError):
    pass


class CandidateProcess:
    """The caller's side of a `TimedCandidate`: its methods by name, failing with hotlap's own errors."""

    def __init__(self, name: str, opener: Callable[[], Candidate], in_process: bool, generated: bool = False) -> None:
        self._name, self._generated = name, generated
        self._worker = InProcess() if in_process else Worker()
        with self._translating():
            self._worker.host(TimedCandidate, opener, not in_process)

    def call(self, method: str, *arguments: Any) -> Any:
        with self._translating():
            return self._worker.call(method, *arguments)

    @contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except WorkerError as error:
            if isinstance(error.cause, _CallFailed):
                advice = " The inputs were generated: give --shape or --samples." if self._generated else ""
                raise InputError(f"{self._name} fails on {str(error.cause).rstrip('.')}.{advice}") from error
            if isinstance(error.cause, HotlapError | OSError):
                raise error.cause from None
            raise DeviceError(f"Running {self._name} failed: {error}") from error

    def __enter__(self) -> "CandidateProcess":
        return self

    def __exit__(self, *_: object) -> None:
        self._worker.close()
