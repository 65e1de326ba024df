"""Proving the winner on samples and timings that did not choose it."""

import contextlib
import math
import time
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from hotlap.errors import CheckError, DeviceError
from hotlap.measure.error import Accuracy
from hotlap.measure.ratio import LEAST_GAIN, Ratio, paired_ratio
from hotlap.plans.plan import Plan
from hotlap.plans.route import Route
from hotlap.search.assembly import assemble, with_probes
from hotlap.search.finalists import keeps_pace
from hotlap.search.hosted import open_saved
from hotlap.search.mixed import mix_precisions
from hotlap.search.race import Lane, turn_seconds
from hotlap.search.session import OutOfTime, Session
from hotlap.search.sizes import SizeCheck
from hotlap.search.trial import Trial
from hotlap.search.worker import Worker, WorkerError

_LEAST_SECONDS_SAVED = 1e-6
_SAFER = 0.75
_WORKERS = 10  # about as many as a confirmation starts
_WRAPPER_MATTERS_BELOW = 1e-3


@dataclass(frozen=True)
class Verdict:
    plan: Plan
    winner: Trial
    """With the confirmation's accuracy and timings."""
    baseline_won: bool
    baseline_latency: float
    notes: list[str]
    rounds: dict[str, list[float]]
    """Seconds a sample in each fresh round, of the winner and the baseline."""


class Rejected(Exception):
    def __init__(self, status: str, reason: str) -> None:
        super().__init__(reason)
        self.status = status


def reserve_seconds(session: Session) -> float:
    """About how long the confirmation takes, which the search leaves free."""
    evidence = session.evidence
    checked = len(evidence.searchable) + len(evidence.held_out) + 40
    rounds = 36 * (2 * max(session.latency, turn_seconds(session.latency)) + 0.05)
    return 2 + _WORKERS * session.start_seconds + session.latency * checked + rounds


class Confirmation:
    def __init__(self, session: Session, scratch: Path) -> None:
        self._session, self._scratch = session, scratch
        self._baseline = session.trials[session.subject.baseline.key]
        self._baseline_competes = self._baseline in session.passing()
        self._narrowed_baseline: tuple[Route, dict[str, str]] | None = None
        self.rejections: dict[str, Rejected] = {}

    def choose(self, ranked: list[Trial], search_until: float) -> Verdict:
        """The first of `ranked` that holds up. After one fails on accuracy, only safer ones are considered."""
        session, ceiling, ties = self._session, math.inf, 0
        while trial := next((t for t in ranked if self._is_candidate(t, ceiling)), None):
            if self._baseline_competes and (self._is_baseline(trial) or not self._looks_better(trial) or ties >= 2):
                break
            try:
                return self._confirm(trial)
            except WorkerError as error:
                self.rejections[trial.recipe.key] = Rejected(error.status, f"in the confirmation, {error}")
            except Rejected as rejection:
                self.rejections[trial.recipe.key] = rejection
                ties += rejection.status == "ok"
                if rejection.status == "inaccurate" and trial.recipe.lossy:
                    ceiling = _SAFER * trial.needed_tolerance
                    ranked = self._add_safer(ceiling, search_until)
        if self._baseline_competes:
            load = ranked[0].recipe if session.request.goal == "throughput" and ranked else self._baseline.recipe
            recipe = replace(self._baseline.recipe, batch=load.batch, callers=load.callers)
            try:
                return self._confirm(replace(self._baseline, recipe=recipe))
            except Rejected as rejection:
                self.rejections[self._baseline.recipe.key] = rejection
                self._baseline_competes, session.fallback = False, session.subject.last_resort
                session.attempt(session.fallback)
                return self.choose([t for t in session.passing() if not t.recipe.lossy], 0)
        raise self._nothing_passed()

    def _is_candidate(self, trial: Trial, ceiling: float) -> bool:
        return trial.recipe.key not in self.rejections and (not trial.recipe.lossy or trial.needed_tolerance <= ceiling)

    def _is_baseline(self, trial: Trial) -> bool:
        return replace(trial.recipe, batch=1, callers=1).key == self._baseline.recipe.key

    def _looks_better(self, trial: Trial) -> bool:
        return self._session.cost(trial) * LEAST_GAIN <= self._session.cost(self._baseline)

    def _add_safer(self, tolerance: float, search_until: float) -> list[Trial]:
        session = self._session
        session.deadline = search_until
        try:
            mix_precisions(session, tolerance)
        except OutOfTime:
            session.complete = False
        session.deadline = math.inf
        return [trial for trial in session.passing() if keeps_pace(session, trial)]

    def _nothing_passed(self) -> Exception:
        session = self._session
        trials = [trial for trial in session.trials.values() if session.may_win(trial.recipe)]
        reasons = [str(rejection) for rejection in self.rejections.values()]
        reasons += [
            t.accuracy.explain(session.tolerance) for t in trials if t.accuracy and not t.passes(session.tolerance)
        ]
        if reasons:
            return CheckError(f"No way to run {session.subject.name} passed its check: {reasons[0]}.")
        cause = next((trial.reason for trial in trials if trial.reason), "no backend offers it")
        return DeviceError(f"Nothing ran on {session.request.device.choice}: {cause}")

    def _confirm(self, trial: Trial) -> Verdict:
        session = self._session
        session.progress.stage(f"Confirming {trial.recipe.name}")
        routes: list[Route] = []
        notes: list[str] = []
        if not self._is_baseline(trial):
            routes, notes = self._routes(trial)
        (*general, last), doubts = self._general_path
        notes += doubts
        session.close()
        plan = assemble(session, [*routes, *general], last.recipe, self._scratch)
        with self._open(plan) as worker:
            accuracy = self._check(worker, trial.recipe.lossy)
            lanes = self._time(plan, trial, worker)
        winner, today = lanes[0], lanes[1]
        speedup = Ratio(1, 1, 1) if self._is_baseline(trial) else winner.speedup_over(today)
        if routes and self._baseline_competes:
            self._require_gain(lanes)
        confirmed = replace(trial, accuracy=accuracy, latency=winner.latency, speedup=speedup, energy=winner.energy)
        rounds = {"winner": winner.seconds, "baseline": today.seconds}
        return Verdict(
            with_probes(session, plan, accuracy.error),
            confirmed,
            not routes,
            winner.latency * speedup.value,
            notes,
            rounds,
        )

    @cached_property
    def _sizes(self) -> SizeCheck:
        return SizeCheck(self._session)

    @property
    def _general_path(self) -> tuple[list[Route], list[str]]:
        """What takes the calls that the winner does not. Even the baseline can be wrong at other sizes."""
        session, subject = self._session, self._session.subject
        route = Route(session.fallback, subject.source_model)
        if subject.kind == "onnx" and session.fallback == subject.baseline:
            self._narrowed_baseline = self._narrowed_baseline or self._sizes.narrow(route, only_failures=True)
            narrowed, limits = self._narrowed_baseline
            if limits:
                notes = [f"At other sizes of '{axis}' the baseline is wrong ({why})." for axis, why in limits.items()]
                return [narrowed, Route(subject.last_resort, subject.source_model)], notes
        return [route], []

    def _routes(self, trial: Trial) -> tuple[list[Route], list[str]]:
        """The winner and, for sizes that it gets wrong, the best full-precision recipe that gets them right."""
        session = self._session
        route, limits = self._sizes.narrow(session.route(trial.recipe)[0])
        routes = [route]
        exact = [t for t in session.passing() if not t.recipe.lossy and t.recipe.key not in self.rejections]
        on_device = [t for t in exact if t.recipe.device == trial.recipe.device and t is not trial]
        worthwhile = [t for t in on_device if t.speed > 1.1 or t.recipe.device != session.fallback.device]
        if trial.recipe.lossy and (limits or route.bounds) and worthwhile:
            general = replace(session.route(worthwhile[0].recipe)[0], buckets=[])
            part = session.evidence.held_out + session.evidence.selection
            part = part.first(max(4, int(1 / session.latency)))
            with contextlib.suppress(WorkerError), session.alone(general) as worker:
                outputs = worker.call("outputs", part.feeds, timeout=session.time_limit)
                if session.evidence.judge(part, outputs).passes(session.tolerance):
                    routes.append(self._sizes.narrow(general)[0])
        notes = [f"Other sizes of '{axis}' take a slower, full-precision path: {why}." for axis, why in limits.items()]
        return routes, notes

    def _open(self, plan: Plan) -> Worker:
        return self._session.contestant(open_saved, self._session.subject, plan.folder, self._session.request.device)

    def _check(self, worker: Worker, lossy: bool) -> Accuracy:
        """Every sample must pass. The figure that is reported is the held-out samples'."""
        session, evidence = self._session, self._session.evidence
        results, outputs = [], []
        for label, part in (("the held-out samples", evidence.held_out), ("all samples", evidence.searchable)):
            if part:
                limit = session.time_limit + 3 * len(part) * session.latency
                outputs += worker.call("outputs", part.feeds, timeout=limit)
                results.append(evidence.judge(part, outputs[-len(part) :]))
                if not results[-1].passes(session.tolerance):
                    raise Rejected("inaccurate", f"on {label}, {results[-1].explain(session.tolerance)}")
        if lossy and evidence.held_out:
            # A classifier's error sits in its few borderline inputs, of which the trials may have met none.
            unfitted = evidence.held_out + evidence.selection
            if (upper := evidence.judge(unfitted, outputs[: len(unfitted)]).upper_error) > session.tolerance:
                raise Rejected("inaccurate", f"the error varies so much by sample that it may be {upper:.2g} on others")
        return results[0]

    def _time(self, plan: Plan, trial: Trial, first: Worker) -> list[Lane]:
        """The plan, the baseline as users call it and, where Model's lighter call flatters, the baseline in one."""
        session, subject = self._session, self._session.subject
        feeds = session.evidence.timed
        totals: list[Lane] = []
        # Memory layout biases a whole process, so the rounds are spread over several where they start quickly.
        processes = 1 if self._is_baseline(trial) else 3 if session.latency < 0.1 else 2
        for number in range(processes):
            with contextlib.ExitStack() as stack:
                workers = [stack.enter_context(self._open(plan)) if number else first]
                workers.append(stack.enter_context(session.contestant(subject.open_as_today, session.study.folder)))
                if session.latency < _WRAPPER_MATTERS_BELOW and not self._is_baseline(trial):
                    workers.append(stack.enter_context(session.alone(Route(subject.baseline, subject.source_model))))
                lanes = [session.lane(worker, trial.recipe, feeds) for worker in workers]
                session.race(lanes, 6, first_round=6 * number)
            totals = totals or [Lane(lane.worker, lane.recipe) for lane in lanes]
            for total, lane in zip(totals, lanes, strict=True):
                total.seconds += lane.seconds
                total.joules += lane.joules
            if number and time.monotonic() > session.budget_ends:
                break
        return totals

    def _require_gain(self, lanes: list[Lane]) -> None:
        winner, goal = lanes[0], self._session.request.goal
        for baseline in lanes[1:]:
            ratio = winner.speedup_over(baseline)
            if goal in ("memory", "energy"):
                better = ratio.high >= 1
                if goal == "energy" and winner.joules and len(winner.joules) == len(baseline.joules):
                    better = better and paired_ratio(baseline.joules, winner.joules).low > 1
            else:
                saved = winner.latency * (ratio.value - 1) * winner.recipe.batch
                better = ratio.low > 1 and ratio.value >= LEAST_GAIN and saved >= _LEAST_SECONDS_SAVED
            if not better:
                raise Rejected("ok", f"no better than the baseline when timed again ({ratio.value:.2f}×)")
