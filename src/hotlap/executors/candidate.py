"""The objects that workers host."""

import contextlib
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hotlap.backends.onnxruntime_session import plain_message
from hotlap.backends.recipe import Recipe
from hotlap.backends.request import DeviceRequest
from hotlap.errors import InputError
from hotlap.measure.timing import Call, peak_memory, take_turn, wait_until_quiet
from hotlap.model.samples import byte_size
from hotlap.model.signature import Feed
from hotlap.plans.plan import Plan, read_plan
from hotlap.rewrites.job import NotApplicable
from hotlap.sources.staged import Handle, StagedSource


class Contestant:
    """One way to run the model, checked and timed."""

    def __init__(self, open_handle: Callable[..., Handle], *arguments: Any) -> None:
        self._handle = open_handle(*arguments)
        self._calls: list[Call] = []

    def outputs(self, feeds: list[Feed]) -> list[list[Any]]:
        return [self._handle.outputs(feed) for feed in feeds]

    def outputs_if_valid(self, feeds: list[Feed]) -> list[list[Any] | None]:
        outputs: list[list[Any] | None] = [None] * len(feeds)
        for at, feed in enumerate(feeds):
            with contextlib.suppress(Exception):
                outputs[at] = self._handle.outputs(feed)
        return outputs

    def routed_outputs(self, feeds: list[Feed]) -> tuple[list[list[Any]], list[bool]]:
        """Also whether the plan's first route gave each."""
        outputs, fast = [], []
        for feed in feeds:
            before = self._handle.calls_handed_on()
            outputs.append(self._handle.outputs(feed))
            fast.append(self._handle.calls_handed_on() == before)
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
                outputs.append(self._handle.outputs(feed))
            except Exception as error:
                raise InputError(f"The model itself fails on sample {number}: {plain_message(error)}") from error
            size += byte_size(outputs[-1])
        return outputs, max((time.monotonic() - start) / len(outputs), 1e-6), is_cut_short

    def hold(self, feeds: list[Feed]) -> None:
        """Keep these calls for timing, and make each once: a first call may build its route."""
        self._calls = [self._handle.call(feed) for feed in feeds]
        first_of_each_shape = {
            str([getattr(v, "shape", None) for v in feed.values()]): at for at, feed in enumerate(feeds)
        }
        for function, arguments in (self._calls[at] for at in first_of_each_shape.values()):
            function(*arguments)
        wait_until_quiet()

    def turn(self, indices: list[int], seconds: float, callers: int) -> float:
        cost = take_turn([self._calls[index % len(self._calls)] for index in indices], seconds, callers)
        wait_until_quiet()
        return cost

    def energy_turn(self, indices: list[int], seconds: float, device: str) -> tuple[float, float | None]:
        """Seconds and joules for one call."""
        from hotlap.hardware.energy import energy_meter

        meter = energy_meter(device)
        if meter is None:
            return self.turn(indices, seconds, 1), None
        with meter.measure() as reading:
            cost = take_turn([self._calls[index % len(self._calls)] for index in indices], seconds)
        wait_until_quiet()
        return cost, reading.joules and reading.joules / reading.seconds * cost

    def facts(self) -> tuple[int, dict[str, Any]]:
        return peak_memory(), self._handle.details


def open_saved(source: StagedSource, folder: Path, request: DeviceRequest) -> Handle:
    """Read a plan from disk as `load` does."""
    return source.open_plan(read_plan(folder), request)


class Builder:
    """Rewrites models. It lives through many trials, since it holds what calibration found."""

    def __init__(self, source: StagedSource, folder: Path, feeds: list[Feed], generated: bool, split: int) -> None:
        from hotlap.rewrites.rewriter import Rewriter

        self._source = source
        self._workshop = Rewriter(folder, source.source_model, source.signature, feeds, generated, split)

    def survey(self) -> Any:
        return self._source.survey(self._workshop)

    def prepare(self, recipe: Recipe) -> tuple[str | None, dict[str, Any]]:
        """The recipe's main file and what its rewrites have to say for the report, or None and a reason."""
        try:
            model = self._source.prepare(recipe, self._workshop)
        except NotApplicable as reason:
            return None, {"reason": str(reason) or "its rewrites do not apply"}
        wait_until_quiet()
        return model, self._workshop.remarks(recipe.rewrites)

    def apply(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(self._workshop, *arguments)


class Prober:
    def errors(self, plan: Plan, request: DeviceRequest) -> list[float | None]:
        """Each tuned route's error on the plan's probes; None where they cannot tell."""
        from hotlap.plans.probes import probe_error

        errors: list[float | None] = []
        for route in plan.routes[:-1]:
            try:
                error = probe_error(plan, route, request)
            except Exception:
                logging.getLogger("hotlap").debug("No probes for %s", route.recipe.name, exc_info=True)
                error = None
            errors.append(error if error is not None and error < 1 else None)
        return errors
