"""One run of the search: its clock, its workers, and trying a recipe."""

import contextlib
import errno
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from hotlap.backends.recipe import Recipe
from hotlap.backends.registry import backend_of
from hotlap.errors import DeviceError, HotlapError
from hotlap.executors.race import Lane, quieten, race
from hotlap.measure.ratio import Ratio
from hotlap.model.signature import Feed
from hotlap.model.state import State
from hotlap.plans.plan import Plan
from hotlap.plans.route import Route
from hotlap.search.builder import Builder
from hotlap.search.closed_loop import ClosedLoop, applying_in
from hotlap.search.routing import route_for, under_load
from hotlap.search.sizes import Sizes
from hotlap.search.split import SampleSet, SampleSplit
from hotlap.search.stress import Stress, worst_kind
from hotlap.search.trial import Drift, Trial, describe_trial
from hotlap.search.trial_cache import TrialCache
from hotlap.sources.request import Progress, Request
from hotlap.sources.staged import StagedSource
from hotlap.system.settings import seconds_setting
from hotlap.system.worker import Worker, WorkerError

_CLEAR_LOSS = 0.7
"""After the first rounds, a recipe under this share of the best speed is timed no further."""
_FIRST_ROUNDS, _MORE_ROUNDS = 3, 4
_LEAST_TIMED = 8
_SECONDS_IN_A_LOOP = {False: 0.25, True: 1.5}
"""Of a trial, by whether its recipe is lossy and may win."""
_GRACE_SECONDS, _GRACE_SHARE = 3.0, 0.1


class OutOfTime(Exception):
    pass


def valid_part(reference: Worker, feeds: list[Feed], timeout: float | None = None) -> SampleSet:
    """The made-up calls that the source can run, with its outputs. None, if one of them ends its process."""
    try:
        outputs = reference.call("outputs_if_valid", feeds, timeout=timeout)
    except WorkerError as error:
        if error.status == "timeout":
            raise
        return SampleSet([], [])
    return SampleSet(feeds, outputs).where([each is not None for each in outputs])


def fatal(error: WorkerError, doing: str) -> BaseException:
    """A worker's failure where the search cannot go on without it."""
    if isinstance(error.cause, HotlapError | OSError):
        return error.cause
    return DeviceError(f"{doing} failed: {error}")


class SearchState:
    def __init__(
        self,
        source: StagedSource,
        cache: TrialCache,
        split: SampleSplit,
        sizes: Sizes,
        request: Request,
        tolerance: float,
        started: float,
        progress: Progress,
        loop: ClosedLoop | None = None,
    ) -> None:
        self.source, self.cache, self.split, self.sizes, self.request = source, cache, split, sizes, request
        self.tolerance, self.progress, self.executor = tolerance, progress, source.executor
        self.is_strict, self.loop = request.is_strict(tolerance), loop
        self.trials = {
            trial.recipe.key: trial if self.is_strict else replace(trial, unlike=None)
            for trial in cache.trials()
            if trial.unlike or not (self.is_strict and trial.recipe.lossy and trial.passes(tolerance))
            if trial.fault or bool(trial.drift) == bool(loop)
        }
        self.resumed = len(self.trials)
        self.has_news = False
        """Whether any trial has run to its end since the cache was read."""
        self.setbacks: set[str] = set()
        """What failed, and may not the next time."""
        self.notes = [*split.notes, *(loop.notes if loop else ())]
        self.latency = split.latency
        self.table_sizes = dict(source.table_sizes)
        self.started = started
        self.open_seconds = 0.0
        """How long a candidate takes to load."""
        self.budget = math.inf
        self.deadline: Callable[[], float] = lambda: math.inf
        self.fallback = source.baseline
        self.complete = self.is_interrupted = False
        self._builder: Worker | None = None
        self._pace_setter: Worker | None = None
        self._reference: Worker | None = None

    @cached_property
    def stress(self) -> Stress:
        return Stress(self.source.signature, self.split, self.table_sizes, self.reference, self.executor.overhead)

    def close_builder(self) -> None:
        if self._builder:
            self._builder.close()

    def close(self) -> None:
        self.close_builder()
        for worker in filter(None, (self._pace_setter, self._reference)):
            worker.close()
        self._pace_setter = self._reference = None

    # Time

    @property
    def budget_ends(self) -> float:
        return self.started + self.budget

    @property
    def last_moment(self) -> float:
        """A little past the budget, since a confirmation that is nearly done is worth finishing."""
        return self.budget_ends + max(_GRACE_SECONDS, _GRACE_SHARE * self.budget)

    @property
    def check_seconds(self) -> float:
        """For one call whose outputs are wanted."""
        return self.latency + self.executor.overhead

    @property
    def loop_seconds(self) -> float:
        """For one pass through all the streams."""
        return self.loop.steps * self.check_seconds if self.loop else 0.0

    @property
    def time_limit(self) -> float:
        """For one step of a trial, whatever the budget."""
        return seconds_setting("trial_seconds") or max(180.0, 2000 * self.latency)

    def time_left(self, *, unlimited: bool = False) -> float:
        left = self.deadline() - self.executor.now()
        if left <= 0:
            raise OutOfTime
        return left if unlimited else min(left, self.time_limit)

    def has_time(self, seconds: float) -> bool:
        return self.executor.now() + seconds < min(self.deadline(), self.last_moment)

    @contextlib.contextmanager
    def until(self, deadline: float | Callable[[], float]) -> Iterator[None]:
        """Work in this block raises OutOfTime at the deadline."""
        before, self.deadline = self.deadline, deadline if callable(deadline) else lambda: deadline
        try:
            with self.blaming():
                yield
        finally:
            self.deadline = before

    def raise_unless_own_fault(self, error: WorkerError) -> None:
        if error.status == "timeout" and self.executor.now() >= self.deadline():
            raise OutOfTime from None
        if isinstance(error.cause, OSError) and error.cause.errno in (errno.ENOSPC, errno.EDQUOT):
            raise error.cause
        if isinstance(error.cause, self.executor.fatal_errors):
            raise error.cause

    @contextlib.contextmanager
    def blaming(self) -> Iterator[None]:
        """A WorkerError that leaves this block is the recipe's own, and not the budget's or the disk's."""
        try:
            yield
        except WorkerError as error:
            self.raise_unless_own_fault(error)
            raise

    # Workers

    def build(self, method: str, *arguments: Any) -> Any:
        """Call the builder, which is started again after a crash."""
        with self.blaming():
            if not (self._builder and self._builder.alive):
                split = self.split
                feeds = (split.calibration or split.selection).feeds
                hosted = (Builder, self.source, self.cache.folder, feeds, split.generated, self.cache.split_size)
                self._builder = self.executor.start(*hosted, timeout=self.time_left())
            return self._builder.call(method, *arguments, timeout=self.time_left())

    def route(self, recipe: Recipe) -> tuple[Route, dict[str, Any]]:
        """Make a recipe's files. Returns its route and its rewrites' remarks."""
        needs_files = recipe.rewrites or backend_of(recipe).compiled_file(recipe)
        if not needs_files or replace(recipe, batch=1, callers=1).key == self.source.baseline.key:
            model, remarks = self.source.source_model, {}
        else:
            model, remarks = self.build("prepare", recipe)
        if model is None:
            raise WorkerError(remarks["reason"], "skipped")
        return route_for(recipe, model, self.split), remarks

    def draft(self, routes: list[Route]) -> Plan:
        """A plan over the cache entry's own files."""
        source, state = self.source, self.loop.state if self.loop else State()
        return Plan(self.cache.folder, source.signature, routes, source.kind, extra=source.plan_extra, state=state)

    def candidate(self, opener: Callable[..., Any], *arguments: Any, for_the_source: bool = False) -> Worker:
        before, limit = self.executor.now(), self.time_left()
        worker = self.executor.start(opener, *arguments, timeout=limit, for_the_source=for_the_source)
        took = self.executor.now() - before
        self.open_seconds = (self.open_seconds + took) / 2 if self.open_seconds else took
        return worker

    def eager(self, opener: Callable[..., Any], *arguments: Any) -> Worker:
        """A candidate that runs the user's own model and nothing else."""
        return self.candidate(opener, *arguments, for_the_source=True)

    def alone(self, route: Route) -> Worker:
        """A worker for one route. The source takes the calls that the route's checks hand on, and no others."""
        backup = Route(self.fallback, self.source.source_model) if route.checks else replace(route, buckets=[])
        arguments = (self.source.open_plan, self.draft([route, backup]), self.request.device)
        return self.candidate(*arguments, for_the_source=route.recipe == self.source.baseline)

    def reference(self, feeds: list[Feed]) -> SampleSet:
        with self.blaming():
            if self.source.baseline_is_reference and self._pace_setter and self._pace_setter.alive:
                try:
                    return valid_part(self._pace_setter, feeds, self.time_left())
                finally:
                    with contextlib.suppress(WorkerError):
                        quieten(self._pace_setter)
            if not (self._reference and self._reference.alive):
                self._reference = self.eager(self.source.open_reference, self.cache.folder)
            return valid_part(self._reference, feeds, self.time_left())

    def own_outputs(self, worker: Worker, feeds: list[Feed]) -> list[list[Any] | None]:
        outputs, fast = worker.call("routed_outputs", feeds, timeout=self.time_left())
        return [each if is_own else None for each, is_own in zip(outputs, fast, strict=True)]

    def lane(self, worker: Worker, recipe: Recipe, feeds: list[Feed] | None = None) -> Lane:
        # Each new shape costs a call to warm up, and a slow model's rounds reach only a few.
        held = (feeds or self.split.timed)[: max(_LEAST_TIMED, int(1 / self.latency))]
        worker.call("hold", under_load(held, recipe), timeout=self.time_left())
        quieten(worker)
        return Lane(worker, recipe)

    def race(self, lanes: list[Lane], rounds: int, first_round: int = 0) -> None:
        for number in range(first_round, first_round + rounds):
            self.time_left()
            race(lanes, number, self.latency, len(self.split.timed), energy=self.request.goal == "energy")

    def baseline_lane(self) -> Lane:
        """The baseline stays alive, to be timed in the same rounds as every trial."""
        baseline = self.source.baseline
        if not (self._pace_setter and self._pace_setter.alive):
            try:
                with self.blaming():
                    worker = self.alone(Route(baseline, self.source.source_model))
                    self._pace_setter = self.lane(worker, baseline).worker
            except WorkerError as error:
                raise fatal(error, "The baseline") from error
        return Lane(self._pace_setter, baseline)

    # Trials

    def attempt(self, recipe: Recipe) -> Trial:
        """The recipe's trial, from an earlier run if there was one."""
        if recipe.key not in self.trials:
            self.progress.stage(f"Trying {recipe.name}")
            try:
                with self.blaming():
                    trial = self._run_baseline() if recipe == self.source.baseline else self._run(recipe)
            except WorkerError as error:
                trial = Trial(recipe, error.status, str(error))
            if trial.fault in (None, "skipped"):
                self.cache.record(trial)
                self.has_news = True
            else:  # a runtime may be repaired by the next run, and a worker may not be killed again
                self.setbacks.add(recipe.key)
            self.conclude(trial)
        return self.trials[recipe.key]

    def conclude(self, trial: Trial) -> None:
        self.trials[trial.recipe.key] = trial
        self.progress.trial(describe_trial(trial, self.tolerance))

    def skip(self, recipe: Recipe, reason: str) -> None:
        self.trials.setdefault(recipe.key, Trial(recipe, "skipped", reason))

    def _run_baseline(self) -> Trial:
        lane = self.baseline_lane()
        self.race([lane], _FIRST_ROUNDS if self.has_time(20 * self.latency) else 1)
        return self._judged(lane, Ratio(1, 1, 1), {}, hopeless=False)

    def _run(self, recipe: Recipe) -> Trial:
        route, remarks = self.route(recipe)
        with self.alone(route) as worker:
            baseline, lane = lanes = [self.baseline_lane(), self.lane(worker, recipe)]
            self.race(lanes, _FIRST_ROUNDS)
            best = max((trial.speed for trial in self.passing()), default=0)
            hopeless = self.request.goal == "latency" and lane.speedup_over(baseline).high < _CLEAR_LOSS * best
            if not hopeless:
                self.race(lanes, _MORE_ROUNDS, _FIRST_ROUNDS)
            trial = self._judged(lane, lane.speedup_over(baseline), remarks, hopeless)
            if not (self.is_strict and recipe.lossy):
                return trial
            outputs = partial(self.own_outputs, worker)
            errors = self.stress.unlike_errors(self.stress.guards.around(route), outputs, final=False)
        return replace(trial, unlike=worst_kind(errors))

    def _judged(self, lane: Lane, speedup: Ratio, remarks: dict[str, Any], hopeless: bool) -> Trial:
        memory, details = lane.worker.call("facts")
        part = self._checking_part(lane.recipe, hopeless)
        accuracy = self.split.judge(part, lane.worker.call("outputs", part.feeds, timeout=self.time_left()))
        figures = (accuracy, lane.latency, speedup, memory, lane.energy)
        reason = details.get("handed_on_because") and f"it hands these calls on: {details.pop('handed_on_because')}"
        trial = Trial(lane.recipe, None, reason, *figures, remarks | details, is_held_out=bool(self.split.held_out))
        if not self.loop:
            return trial
        steps = int(_SECONDS_IN_A_LOOP[lane.recipe.lossy and not hopeless] / self.check_seconds)
        return replace(trial, drift=self.drift(self.loop.for_a_trial(steps), lane.worker))

    def drift(self, loop: ClosedLoop, worker: Worker) -> Drift:
        limit = min(self.time_limit + 3 * loop.steps * self.check_seconds, self.time_left(unlimited=True))
        with self.blaming():
            return loop.drift(self.split, applying_in(worker, limit))

    def _checking_part(self, recipe: Recipe, hopeless: bool) -> SampleSet:
        """What a trial is judged on. The confirmation checks the winner on everything, so this may be short."""
        split = self.split
        part = split.selection if recipe.calibrated else split.searchable
        if recipe.lossy and not hopeless:
            return part.first(max(len(split.selection), int(1 / self.check_seconds)))
        return part.first(max(2, int(0.25 / self.check_seconds)))

    def passing(self) -> list[Trial]:
        """Trials that may win, the best first."""
        trials = [
            trial for trial in self.trials.values() if trial.passes(self.tolerance) and self.may_win(trial.recipe)
        ]
        return sorted(trials, key=self.cost)

    def may_win(self, recipe: Recipe) -> bool:
        """When another device was asked for, a baseline on the CPU only sets the pace."""
        is_cpu_baseline = recipe.backend == self.source.baseline.backend and recipe.device == "cpu"
        return self.request.device.allows_cpu or not is_cpu_baseline

    def cost(self, trial: Trial) -> float:
        if self.request.goal == "memory":
            return trial.memory or float("inf")
        if self.request.goal == "energy":
            return trial.energy or float("inf")
        return 1 / trial.speed if trial.speed else float("inf")
