"""Checking and timing a program as a whole, and leaving out the parts that spoil it or do not help."""

import math
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from hotlap.measure.ratio import LEAST_GAIN, Ratio, paired_ratio, unpaired_ratio
from hotlap.measure.timing import wait_until_quiet
from hotlap.programs.parts import Part, followed
from hotlap.programs.results import Difference, Leaf, difference, leaves_of
from hotlap.programs.site import Site, Untunable
from hotlap.programs.tuning import Job, Tuner
from hotlap.sources.request import Progress, Request

ROUNDS, _LEAST_ROUNDS, _MOST_ROUNDS = 6, 2, 21  # 6 is the fewest whose extremes are a 95% interval
_LEAST_TURN = 0.05
_CLEAR_GAIN, _GREAT_GAIN = 1.15, 2.0
_SLOW_RUN, _SLOW_ROUNDS, _MORE_TURNS = 2.0, 3, 2  # seconds; and the 3 timings against 5 that `unpaired_ratio` needs
_SAFER = 3


class Timing(NamedTuple):
    speedup: Ratio
    before: list[float]
    after: list[float]

    @property
    def is_short(self) -> bool:
        """Too few for an interval of 95%."""
        return len(self.before) == len(self.after) < ROUNDS


class Proof:
    def __init__(
        self, run: Callable[[], Any], reference: list[Leaf], request: Request, progress: Progress, deadline: float
    ) -> None:
        assert request.tolerance is not None
        self._run, self._reference, self._request, self._tolerance = run, reference, request, request.tolerance
        self._progress, self._deadline = progress, deadline

    def difference(self, jobs: Sequence[Job]) -> Difference:
        try:
            with followed(_parts(jobs), checks=True):
                leaves = leaves_of(self._run())
        except Untunable as fault:
            return Difference(math.inf, math.inf, str(fault))
        except Exception as error:  # its message may quote the user's text
            return Difference(math.inf, math.inf, f"is a {type(error).__name__}")
        return difference(self._reference, leaves, self._tolerance)

    def is_within(self, found: Difference) -> bool:
        return found.least_tolerance <= self._tolerance

    def right_ones(self, jobs: list[Job], tuner: Tuner) -> list[Job]:
        """A program can magnify a part's error, so a part that spoils it gets a second, stricter search."""
        self._progress.stage("Checking the program's result")
        if len(jobs) > 1 and self.is_within(self.difference(jobs)):
            return jobs
        kept: list[Job] = []
        for job in jobs:
            found = self.difference([*kept, job])
            while not self.is_within(found) and job.part:
                error, spoilt = job.part.model.report["error"] or 0.0, f"spoils the result, which {found.explain()}"
                is_lossy = job.site.is_lossy(job.part.model)
                if is_lossy and error:
                    stricter = error * max(self._tolerance / found.least_tolerance, 0.01) / _SAFER
                    tuner.tune(job, replace(self._request, tolerance=float(f"{stricter:.1g}")))
                if not (is_lossy and error and job.part):
                    job.part, job.reason = None, f"{spoilt} when it is tuned"
                    break
                found = self.difference([*kept, job])
            kept += [job] if job.part else []
        return kept

    def helpful_ones(self, jobs: list[Job]) -> tuple[list[Job], Timing | None]:
        """With the timing of those together. Each of several must make the others faster still."""
        self._progress.stage("Timing the program")
        jobs = list(jobs)
        for job in reversed(jobs[:] if len(jobs) > 1 else []):
            others = [each for each in jobs if each is not job]
            if others and (ratio := self._race(others, jobs, len(jobs) + 1).speedup).value <= 1:
                jobs, job.part, job.reason = others, None, _no_gain(ratio)
        timing = self._race([], jobs, 1)
        if timing.speedup.low > 1 and timing.speedup.value >= LEAST_GAIN:
            return jobs, timing
        for job in jobs:
            job.part, job.reason = None, _no_gain(timing.speedup)
        return [], None

    def _race(self, before: list[Job], after: list[Job], races_left: int) -> Timing:
        now = time.monotonic()
        ends, times = now + (self._deadline - now) / races_left, (list[float](), list[float]())
        for number in range(_MOST_ROUNDS):
            for side in (0, 1)[:: 1 if number % 2 else -1]:
                with followed(_parts((before, after)[side]), checks=False):
                    times[side].append(self._turn())
            ratio, rounds = paired_ratio(*times), number + 1
            # A slow program's own runs are most of the wait, so a great gain is shown with more of the fast ones.
            is_great = min(times[0]) > max(_SLOW_RUN, _GREAT_GAIN * max(times[1]))
            if is_great and rounds == _SLOW_ROUNDS and races_left == 1:
                with followed(_parts(after), checks=False):
                    more = times[1] + [self._turn() for _ in range(_MORE_TURNS)]
                if (unpaired := unpaired_ratio(times[0], more)).low > _CLEAR_GAIN:
                    return Timing(unpaired, times[0], more)
            is_decided = ratio.low > _CLEAR_GAIN or ratio.high < LEAST_GAIN or (races_left > 1 and ratio.low > 1)
            is_decided |= rounds >= 2 * ROUNDS and (ratio.low > 1 or ratio.value < LEAST_GAIN)
            is_late = time.monotonic() + (time.monotonic() - now) / rounds > ends
            if (is_decided and rounds >= (ROUNDS if races_left == 1 else 3)) or (is_late and rounds >= _LEAST_ROUNDS):
                break
        return Timing(ratio, *times)

    def _turn(self) -> float:
        wait_until_quiet()
        start, runs = time.perf_counter(), 0
        while not runs or time.perf_counter() - start < _LEAST_TURN:
            self._run()
            wait_for_devices()
            runs += 1
        return (time.perf_counter() - start) / runs


def _parts(jobs: Sequence[Job]) -> list[Part]:
    return [job.part for job in jobs if job.part]


def repeatable(run: Callable[[], Any], sites: Sequence[Site]) -> Callable[[], Any]:
    """A program that generates may sample its tokens, so it draws the same numbers in each run."""
    if not any(site.tunes_itself for site in sites):
        return run
    import torch

    def seeded() -> Any:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return run()

    return seeded


def wait_for_devices() -> None:
    torch = sys.modules.get("torch")
    if torch and (torch.cuda.is_initialized() or (torch.accelerator.is_available() and not torch.cuda.is_available())):
        torch.accelerator.synchronize()


def _no_gain(ratio: Ratio) -> str:
    return f"makes the program no faster when it is tuned ({ratio.value:.2f}×)"
