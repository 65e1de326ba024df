"""One run of the search: its clock, its workers, and trying a recipe."""

import errno
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

from hotlap.backends.recipe import Recipe
from hotlap.errors import DeviceError, HotlapError
from hotlap.measure.ratio import Ratio
from hotlap.model.signature import Feed
from hotlap.plans.plan import Plan
from hotlap.plans.route import Route
from hotlap.search.evidence import Evidence, Part
from hotlap.search.hosted import Builder, Contestant
from hotlap.search.in_process import InProcess
from hotlap.search.race import Lane, race
from hotlap.search.request import Request
from hotlap.search.routing import route_for, under_load
from hotlap.search.study import Study
from hotlap.search.subject import Subject
from hotlap.search.trial import Trial
from hotlap.search.worker import Worker, WorkerError
from hotlap.settings import seconds_setting

_CLEAR_LOSS = 0.7
"""After the first rounds, a recipe under this share of the best speed is timed no further."""
_FIRST_ROUNDS, _MORE_ROUNDS = 3, 4
_LEAST_TIMED = 8


class OutOfTime(Exception):
    pass


class Progress:
    """Told what the search is doing. This one ignores it."""

    def stage(self, message: str) -> None: ...

    def budget(self, seconds: float) -> None: ...

    def trial(self, trial: dict[str, Any]) -> None: ...


def new_worker(subject: Subject) -> Worker:
    return cast(Worker, InProcess()) if subject.in_process else subject.new_worker()


def fatal(error: WorkerError, doing: str) -> BaseException:
    """A worker's failure where the search cannot go on without it."""
    if isinstance(error.cause, HotlapError | OSError):
        return error.cause
    return DeviceError(f"{doing} failed: {error}")


class Session:
    def __init__(
        self,
        subject: Subject,
        study: Study,
        evidence: Evidence,
        request: Request,
        tolerance: float,
        started: float,
        on_trial: Callable[[Trial], None],
        progress: Progress,
    ) -> None:
        self.subject, self.study, self.evidence, self.request = subject, study, evidence, request
        self.tolerance, self.progress, self._on_trial = tolerance, progress, on_trial
        self.trials = {trial.recipe.key: trial for trial in study.trials()}
        self.resumed = len(self.trials)
        self.notes = list(evidence.notes)
        self.latency = max(evidence.latency, 1e-6)
        self.started = started
        self.start_seconds = 0.0
        """How long the first contestant took to load."""
        self.deadline = self.budget_ends = float("inf")
        self.fallback = subject.baseline
        self.positions: int | None = None
        self.complete = False
        self._builder: Worker | None = None
        self._pace_setter: Worker | None = None

    def close_builder(self) -> None:
        if self._builder:
            self._builder.close()

    def close(self) -> None:
        self.close_builder()
        if self._pace_setter:
            self._pace_setter.close()

    # Time

    @property
    def time_limit(self) -> float:
        """For one step of a trial, whatever the budget."""
        return seconds_setting("trial_seconds") or max(180.0, 2000 * self.latency)

    def time_left(self) -> float:
        left = self.deadline - time.monotonic()
        if left <= 0:
            raise OutOfTime
        return min(left, self.time_limit)

    def _blame(self, error: WorkerError) -> None:
        """Raise unless the failure is the recipe's own."""
        if error.status == "timeout" and time.monotonic() >= self.deadline:
            raise OutOfTime from None
        if isinstance(error.cause, OSError) and error.cause.errno in (errno.ENOSPC, errno.EDQUOT):
            raise error.cause

    # Workers

    def build(self, method: str, *arguments: Any) -> Any:
        """Call the builder, which is started again after a crash."""
        try:
            if not (self._builder and self._builder.alive):
                feeds = (self.evidence.calibration or self.evidence.selection).feeds
                arguments_for_host = (Builder, self.subject, self.study.folder, feeds, self.evidence.generated)
                self._builder = new_worker(self.subject).host(*arguments_for_host, timeout=self.time_left())
            return self._builder.call(method, *arguments, timeout=self.time_left())
        except WorkerError as error:
            self._blame(error)
            raise

    def route(self, recipe: Recipe) -> tuple[Route, dict[str, Any]]:
        """Make a recipe's files. Returns its route and its rewrites' remarks."""
        if recipe.backend == self.subject.baseline.backend and not recipe.rewrites and self.subject.kind == "onnx":
            model, remarks = self.subject.source_model, {}
        else:
            model, remarks = self.build("prepare", recipe)
        return route_for(recipe, model, self.subject, self.evidence, self.positions), remarks

    def draft(self, routes: list[Route]) -> Plan:
        """A plan over the study's own files."""
        subject = self.subject
        return Plan(self.study.folder, subject.signature, routes, subject.kind, extra=subject.plan_extra())

    def contestant(self, open_handle: Callable[..., Any], *arguments: Any) -> Worker:
        before = time.monotonic()
        worker = new_worker(self.subject).host(Contestant, open_handle, *arguments, timeout=self.time_left())
        self.start_seconds = self.start_seconds or time.monotonic() - before
        return worker

    def alone(self, route: Route) -> Worker:
        """A worker for one route. The route backs itself up, so that the source cannot hide its failures."""
        plan = self.draft([route, replace(route, buckets=[])])
        return self.contestant(self.subject.open_plan, plan, self.request.device)

    def lane(self, worker: Worker, recipe: Recipe, feeds: list[Feed] | None = None) -> Lane:
        # Each new shape costs a call to warm up, and a slow model's rounds reach only a few.
        held = (feeds or self.evidence.timed)[: max(_LEAST_TIMED, int(1 / self.latency))]
        worker.call("hold", under_load(held, recipe), timeout=self.time_left())
        return Lane(worker, recipe)

    def race(self, lanes: list[Lane], rounds: int, first_round: int = 0) -> None:
        numbers = range(first_round, first_round + rounds)
        race(lanes, numbers, self.latency, len(self.evidence.timed), energy=self.request.goal == "energy")

    def baseline_lane(self) -> Lane:
        """The baseline stays alive, to be timed in the same rounds as every trial."""
        baseline = self.subject.baseline
        if not (self._pace_setter and self._pace_setter.alive):
            try:
                self._pace_setter = self.alone(Route(baseline, self.subject.source_model))
                self.lane(self._pace_setter, baseline)
            except WorkerError as error:
                self._blame(error)
                raise fatal(error, "The baseline") from error
        return Lane(self._pace_setter, baseline)

    # Trials

    def attempt(self, recipe: Recipe) -> Trial:
        """The recipe's trial, from an earlier run if there was one."""
        if recipe.key not in self.trials:
            self.progress.stage(f"Trying {recipe.name}")
            try:
                trial = self._run(recipe)
            except WorkerError as error:
                self._blame(error)
                trial = Trial(recipe, error.status, str(error))
            self.trials[recipe.key] = trial
            if trial.fault != "unavailable":  # a driver may be installed by the next run
                self.study.record(trial)
            self._on_trial(trial)
        return self.trials[recipe.key]

    def skip(self, recipe: Recipe, reason: str) -> None:
        self.trials.setdefault(recipe.key, Trial(recipe, "skipped", reason))

    def _run(self, recipe: Recipe) -> Trial:
        route, remarks = self.route(recipe)
        with self.alone(route) as worker:
            lane = self.lane(worker, recipe)
            lanes = [lane] if recipe == self.subject.baseline else [self.baseline_lane(), lane]
            self.race(lanes, _FIRST_ROUNDS)
            best = max((trial.speed for trial in self.passing()), default=0)
            hopeless = self.request.goal == "latency" and lane.speedup_over(lanes[0]).high < _CLEAR_LOSS * best
            if not hopeless:
                self.time_left()
                self.race(lanes, _MORE_ROUNDS, _FIRST_ROUNDS)
            memory, details = worker.call("facts")
            part = self._checking_part(recipe, hopeless)
            accuracy = self.evidence.judge(part, worker.call("outputs", part.feeds, timeout=self.time_left()))
        speedup = lane.speedup_over(lanes[0]) if len(lanes) > 1 else Ratio(1, 1, 1)
        return Trial(recipe, None, None, accuracy, lane.latency, speedup, memory, lane.energy, {**remarks, **details})

    def _checking_part(self, recipe: Recipe, hopeless: bool) -> Part:
        """What a trial is judged on. The confirmation checks the winner on everything, so this may be short."""
        evidence = self.evidence
        part = evidence.selection if recipe.calibrated else evidence.searchable
        if recipe.lossy and not hopeless:
            return part.first(max(len(evidence.selection), int(2 / self.latency)))
        return part.first(max(4, int(0.5 / self.latency)))

    def passing(self) -> list[Trial]:
        """Trials that may win, the best first."""
        trials = [
            trial for trial in self.trials.values() if trial.passes(self.tolerance) and self.may_win(trial.recipe)
        ]
        return sorted(trials, key=self.cost)

    def may_win(self, recipe: Recipe) -> bool:
        """When another device was asked for, a baseline on the CPU only sets the pace."""
        is_cpu_baseline = recipe.backend == self.subject.baseline.backend and recipe.device == "cpu"
        return self.request.device.allows_cpu or not is_cpu_baseline

    def cost(self, trial: Trial) -> float:
        if self.request.goal == "memory":
            return trial.memory or float("inf")
        if self.request.goal == "energy":
            return trial.energy or float("inf")
        return 1 / trial.speed if trial.speed else float("inf")
