"""Proving the winner on samples and timings that did not choose it."""

import contextlib
import math
from dataclasses import dataclass, replace
from typing import Any

from hotlap.backends.interface import Target
from hotlap.backends.registry import backend_of
from hotlap.errors import CheckError, DeviceError, brief
from hotlap.executors.candidate import Candidate
from hotlap.executors.race import Lane, turn_seconds
from hotlap.measure.drop import Drop
from hotlap.measure.error import Accuracy
from hotlap.measure.ratio import LEAST_GAIN, Ratio, paired_ratio
from hotlap.model.signature import Feed
from hotlap.plans.plan import Plan
from hotlap.plans.route import Route
from hotlap.search.assembly import assemble, with_probes
from hotlap.search.finalists import keeps_pace
from hotlap.search.limits import Limited, allowed_on_unlike_inputs, baseline_routes, find_limits
from hotlap.search.mixed import mix_precisions
from hotlap.search.state import OutOfTime, SearchState
from hotlap.search.stress import worst_kind
from hotlap.search.trial import NO_KIND, UNLIKE_MARGIN, Drift, Trial
from hotlap.system.worker import Worker, WorkerError

_LEAST_SECONDS_SAVED = 1e-6
_SAFER, _LEAST_STEP, _LEAST_FIRST_STEP = 0.75, 0.9, 0.99
_ROUNDS = 6  # the fewest whose extremes are a 95% interval
_WRAPPER_MATTERS_BELOW = 1e-3
_MOST_TIMED = 48
_CLEAR_GAIN, _NARROW = 1.3, 1.25
_LEAST_STEP_AFTER_A_DROP, _LAST_STEP = 1.5, 0.1
"""Each recipe that meets the held-out labels may pass by luck, so few should."""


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
    fast_share: float
    """Of the held-out calls, those that the winner itself answered."""
    unlike_errors: dict[str, float]
    drop: Drop | None
    """On the held-out labels, whichever route answered."""


class Rejected(Exception):
    def __init__(self, status: str, reason: str, needed: float = 0.0, *, by_labels: bool = False) -> None:
        """`needed` is the tolerance that would have passed, where that is known."""
        super().__init__(reason)
        self.status, self.needed, self.by_labels = status, needed, by_labels


def _is_settled(speedup: Ratio) -> bool:
    """Whether more rounds would change neither the verdict nor, by much, the figure."""
    return speedup.low > _CLEAR_GAIN and speedup.high < _NARROW * speedup.low


def _used_tolerance(accuracy: Accuracy) -> float:
    return accuracy.least_tolerance if accuracy.exempt else accuracy.error


class Confirmation:
    def __init__(self, state: SearchState) -> None:
        self._state = state
        self._baseline = state.trials[state.source.baseline.key]
        self._baseline_competes = self._baseline in state.passing()
        self._general, self._doubts = baseline_routes(state)
        self.rejections: dict[str, Rejected] = {}

    # Time

    def _seconds_to_check(self) -> float:
        split = self._state.split
        return self._state.check_seconds * (len(split.searchable) + len(split.held_out)) + self._state.loop_seconds

    def _seconds_to_race(self) -> float:
        latency, overhead = self._state.latency, self._state.executor.overhead
        return _ROUNDS * 2 * (1.2 * max(latency, turn_seconds(latency)) + 0.05 + overhead) + 2 * latency

    def _seconds_for_the_baseline(self) -> float:
        checks = 1 + bool(self._state.source.plan_extra.get("stand_ins"))  # a module's export is checked too
        return 0.5 + 2 * self._state.open_seconds + checks * self._seconds_to_check()

    def _seconds_to_close(self) -> float:
        """From a winner's limits to its verdict."""
        return 0.5 + 4 * self._state.open_seconds + self._seconds_to_check() + self._seconds_to_race()

    def reserve_seconds(self) -> float:
        """About how long confirming the leader takes, which the search leaves free."""
        state = self._state
        if not state.passing():  # as where a device was asked for, and has had no trial yet
            return 0.0
        leader = state.passing()[0]
        if self._baseline_competes and not self._is_worth_confirming(leader):
            return self._seconds_for_the_baseline()
        stressed = (12 if leader.recipe.lossy else 6) * state.stress.unlike_count(leader.recipe.lossy, final=True)
        limits = (
            2 * state.open_seconds
            + stressed * (2 * state.split.latency + state.executor.overhead)
            + state.sizes.seconds
            + 1
        )
        once = limits + self._seconds_to_close() + self._seconds_to_race() + 2 * state.open_seconds
        # The trials can only forecast what the labels will say.
        return once + (limits + self._seconds_to_check() if state.split.max_drop and leader.recipe.lossy else 0)

    # Choosing

    def choose(self, ranked: list[Trial]) -> Verdict:
        """The best of `ranked` that holds up. After one fails on accuracy, only safer ones are considered."""
        state, ceiling, ties, confirmed = self._state, math.inf, 0, list[Verdict]()
        while ties < 2 or not self._baseline_competes:
            done = {*self.rejections, *(each.winner.recipe.key for each in confirmed)}
            safe = [t for t in ranked if not t.recipe.lossy or t.needed_tolerance <= ceiling]
            trial = next((t for t in safe if t.recipe.key not in done), None)
            if not trial or (self._baseline_competes and not self._is_worth_confirming(trial)):
                break
            if not all(self._may_beat(trial, each) for each in confirmed):
                break
            spare = 0 if confirmed else self._seconds_for_the_baseline()
            try:
                with state.until(state.last_moment - spare if self._baseline_competes or confirmed else math.inf):
                    confirmed.append(self._confirm(trial))
            except OutOfTime:
                state.complete = False
                self.rejections[trial.recipe.key] = Rejected("ok", "the budget left no time to confirm it")
                break
            except WorkerError as error:
                state.setbacks.add(f"confirming {trial.recipe.key}")
                self.rejections[trial.recipe.key] = Rejected(error.status, f"in the confirmation, {error}")
            except Rejected as rejection:
                self.rejections[trial.recipe.key] = rejection
                ties += rejection.status == "ok" and not trial.recipe.lossy
                if rejection.status == "inaccurate" and trial.recipe.lossy:
                    # As much safer as it missed by, where that is known. Small steps must not use up the budget.
                    least = _LEAST_FIRST_STEP if ceiling == math.inf else _LEAST_STEP
                    step = min(least, state.tolerance / rejection.needed) if rejection.needed else _SAFER
                    ceiling = max(step, 0.5) * trial.needed_tolerance
                    if rejection.by_labels and not state.has_time(self.reserve_seconds()):
                        ceiling = _LAST_STEP * trial.needed_tolerance  # there is no time for another miss
                    ranked = self._add_safer(ceiling)
        if confirmed:
            return max(confirmed, key=lambda verdict: verdict.winner.speed)
        if self._baseline_competes:
            load = ranked[0].recipe if state.request.goal == "throughput" and ranked else self._baseline.recipe
            recipe = replace(self._baseline.recipe, batch=load.batch, callers=load.callers)
            try:
                return self._confirm_baseline(replace(self._baseline, recipe=recipe))
            except Rejected as rejection:
                self.rejections[self._baseline.recipe.key] = rejection
                self._baseline_competes, state.fallback = False, state.source.last_resort or state.fallback
                self._general, self._doubts = baseline_routes(state)
                state.attempt(state.fallback)
                return self.choose([t for t in state.passing() if not t.recipe.lossy])
        raise self._nothing_passed()

    def _may_beat(self, trial: Trial, verdict: Verdict) -> bool:
        """A winner may be slower than the next in line: if it hands many calls on, or if its own trial was lucky."""
        if verdict.fast_share < 1:
            return trial.speed > LEAST_GAIN * verdict.winner.speed
        return (
            self._state.request.goal in ("latency", "throughput") and trial.speed > _CLEAR_GAIN * verdict.winner.speed
        )

    def finished(self, verdict: Verdict) -> Verdict:
        state = self._state

        def failure(route: Route) -> str | None:
            split, names = state.split, state.source.signature.output_names
            state.complete &= (in_time := state.has_time(self._seconds_to_check()))
            part = split.held_out + split.searchable if in_time else split.fresh
            try:
                target = Target(verdict.plan.folder / route.model, state.source.signature)
                run = backend_of(route.recipe).build(target, route.recipe).run
                accuracy = split.judge(part, [run(names, feed, None) for feed in part.feeds])
                candidate = Candidate(lambda feed: run(names, feed, None))
                drift = state.loop.drift(split, candidate.apply) if state.loop else None
            except Exception as error:
                return brief(error)
            if not accuracy.passes(state.tolerance):
                return accuracy.explain(state.tolerance)
            return drift.reason if drift and drift.least_tolerance > state.tolerance else None

        if (
            backend_of(verdict.winner.recipe).takes == "onnx" and verdict.fast_share == 1
        ):  # the winner has vouched for it
            return verdict
        plan, notes = state.source.finished(verdict.plan, failure)
        return replace(verdict, plan=plan, notes=verdict.notes + notes)

    def _is_worth_confirming(self, trial: Trial) -> bool:
        is_baseline = replace(trial.recipe, batch=1, callers=1).key == self._baseline.recipe.key
        return not is_baseline and self._state.cost(trial) * LEAST_GAIN <= self._state.cost(self._baseline)

    def _add_safer(self, tolerance: float) -> list[Trial]:
        state = self._state
        try:
            with state.until(0 if state.is_interrupted else state.budget_ends - self.reserve_seconds()):
                mix_precisions(state, tolerance)
        except OutOfTime:
            state.complete = False
        return [trial for trial in state.passing() if keeps_pace(state, trial)]

    def _nothing_passed(self) -> Exception:
        state = self._state
        trials = [trial for trial in state.trials.values() if state.may_win(trial.recipe)]
        reasons = [str(rejection) for rejection in self.rejections.values()]
        reasons += [reason for trial in trials if (reason := trial.explain(state.tolerance))]
        if reasons:
            return CheckError(f"No way to run {state.source.name} passed its check: {reasons[0]}.")
        unexplained = "no backend offers it" if state.complete else "the budget ran out. Give a larger one"
        cause = next((trial.reason for trial in trials if trial.reason), unexplained)
        return DeviceError(f"Nothing ran on {state.request.device.choice}: {cause}")

    # Confirming

    def _assemble(self, routes: list[Route], trial: Trial) -> Plan:
        return assemble(self._state, routes, self._state.cache.folder / f"plan-{trial.recipe.key}.partial")

    def _confirm_baseline(self, trial: Trial) -> Verdict:
        """It runs on in the process that set the pace, which is the same call on the same file."""
        state = self._state
        state.progress.stage(f"Confirming {trial.recipe.name}")
        state.close_builder()
        worker = state.baseline_lane().worker
        state.complete &= (in_time := state.has_time(self._seconds_to_check() + 1))
        accuracy, _, drop = self._check(worker, lossy=False, only_fresh=not in_time)
        trial = replace(trial, drift=self._check_streams(worker, lossy=False))
        lane = state.lane(worker, trial.recipe, state.split.fresh.feeds[:_MOST_TIMED])
        state.race([lane], _ROUNDS if state.has_time(self._seconds_to_race() + 1) else 2)
        winner = replace(trial, accuracy=accuracy, latency=lane.latency, speedup=Ratio(1, 1, 1), energy=lane.energy)
        plan = with_probes(state, self._assemble(self._general, trial), _used_tolerance(accuracy))
        rounds = dict.fromkeys(("winner", "baseline"), lane.seconds)
        return Verdict(plan, winner, True, lane.latency, self._doubts, rounds, 1, {}, drop)

    def _confirm(self, trial: Trial) -> Verdict:
        state = self._state
        state.progress.stage(f"Confirming {trial.recipe.name}")
        limited = self._limited(trial)
        routes = self._routes(trial, limited)
        state.close()
        plan = self._assemble(routes, trial)
        with self._open(plan) as worker:
            accuracy, fast, drop = self._check(worker, trial.recipe.lossy)
            trial = replace(trial, drift=self._check_streams(worker, trial.recipe.lossy))
            lanes = self._time(plan, trial, worker, fast)
        winner, speedup, share = lanes[0], lanes[0].speedup_over(lanes[1]), sum(fast) / len(fast)
        if self._baseline_competes:
            self._require_gain(lanes, share)
        notes = [f"Some sizes of '{axis}' take a slower path: {why}." for axis, why in limited.failures.items()]
        return Verdict(
            with_probes(state, plan, _used_tolerance(accuracy)),
            replace(trial, accuracy=accuracy, latency=winner.latency, speedup=speedup, energy=winner.energy),
            False,
            winner.latency * speedup.value,
            notes + self._doubts,
            {"winner": winner.seconds, "baseline": lanes[1].seconds},
            share,
            limited.unlike_errors,
            drop,
        )

    def _limited(self, trial: Trial) -> Limited:
        state = self._state
        route = state.route(trial.recipe)[0]
        limited = find_limits(state, route, self._seconds_to_close())
        if limited.batch_error > state.tolerance:
            raise Rejected("inaccurate", f"error {limited.batch_error:.2g} in batches of {trial.recipe.batch}")
        kind, error = worst_kind(limited.unlike_errors)
        if kind == NO_KIND and not state.is_strict:
            return replace(limited, unlike_errors={})
        if (needed := error * (UNLIKE_MARGIN if trial.recipe.lossy else 1)) > allowed_on_unlike_inputs(state, route):
            raise Rejected("inaccurate", replace(trial, unlike=(kind, error)).explain_unlike(), needed)
        return limited

    def _routes(self, winner: Trial, limited: Limited) -> list[Route]:
        state = self._state
        if state.source.last_resort:
            return [limited.route, *self._second_route(winner, limited), *self._general]
        if not winner.recipe.lossy:
            return [state.route(winner.recipe)[0]]
        # Not `state.passing()`, which leaves out the CPU when the NPU was asked for.
        exact = [t for t in state.trials.values() if not t.recipe.lossy and t.recipe.key not in self.rejections]
        for trial in sorted((t for t in exact if t.passes(state.tolerance)), key=state.cost):
            route = state.route(trial.recipe)[0]
            with contextlib.suppress(Rejected), state.alone(route) as worker:
                self._check(worker, lossy=False)
                self._check_streams(worker, lossy=False)
                return [limited.route, route]
        raise Rejected("skipped", "no exact recipe can take the calls that it cannot")

    def _second_route(self, winner: Trial, limited: Limited) -> list[Route]:
        """For the calls that a lossy winner hands on, the best full-precision recipe."""
        state, route = self._state, limited.route
        exact = [t for t in state.passing() if not t.recipe.lossy and t.recipe.key not in self.rejections]
        on_device = [t for t in exact if t.recipe.device == winner.recipe.device and t is not winner]
        worthwhile = [t for t in on_device if t.speed > 1.1 or t.recipe.device != state.fallback.device]
        # A backend that checks itself was limited only where the source could not vouch for it, as its others would be.
        is_cut = route.longest and not backend_of(winner.recipe).has_own_checks
        hands_on = limited.failures or route.guarded_inputs or is_cut
        if not (winner.recipe.lossy and hands_on and worthwhile and state.has_time(2 * self._seconds_to_close())):
            return []
        general = replace(worthwhile[0], recipe=replace(worthwhile[0].recipe, fixed_shapes=False, batch=1, callers=1))
        with contextlib.suppress(WorkerError, Rejected):
            return [self._limited(general).route]
        return []

    def _open(self, plan: Plan) -> Worker:
        return self._state.candidate(self._state.source.open_saved, plan.folder, self._state.request.device)

    def _check(self, worker: Worker, lossy: bool, only_fresh: bool = False) -> tuple[Accuracy, list[bool], Drop | None]:
        """Every sample must pass. Returns the error on the held-out calls that the winner took, those, and the drop.

        Calls that were handed on are judged apart, or their exact answers would dilute the winner's error.
        """
        state, split = self._state, self._state.split
        every = split.fresh if only_fresh else split.held_out + split.searchable
        limit = min(state.time_limit + 3 * len(every) * state.check_seconds, state.time_left(unlimited=True))
        with state.blaming():
            outputs, fast = worker.call("routed_outputs", every.feeds, timeout=limit)

        def judge(count: int, route_is_fast: bool) -> Accuracy | None:
            chosen = [at < count and each == route_is_fast for at, each in enumerate(fast)]
            given: list[Any] = [each for each, is_chosen in zip(outputs, chosen, strict=True) if is_chosen]
            return split.judge(every.where(chosen), given, forecast=False) if given else None

        if not (fresh := judge(len(split.fresh), True)):
            raise Rejected("ok", "it can vouch for none of the held-out calls")
        checks = {"the held-out samples": fresh} if split.held_out else {}
        for label, found in (
            checks | {"all samples": judge(len(every), True), "other routes": judge(len(every), False)}
        ).items():
            if found and (found.outputs or label != "other routes") and not found.passes(state.tolerance):
                raise Rejected("inaccurate", f"on {label}, {found.explain(state.tolerance)}", found.safe_tolerance)
        # A classifier's error sits in its few borderline inputs, of which the trials may have met none.
        unfitted = judge(len(split.held_out + split.selection), True) if lossy else None
        if unfitted and (upper := unfitted.upper_error) > state.tolerance:
            reason = f"the error varies so much by sample that it may be {upper:.2g} on others"
            raise Rejected("inaccurate", reason, upper)
        return fresh, fast[: len(split.fresh)], self._drop(outputs[: len(split.fresh)])

    def _check_streams(self, worker: Worker, lossy: bool) -> Drift | None:
        """Every stream to its end, whatever the budget. Returns the drift on the recorded ones."""
        state, loop = self._state, self._state.loop
        if not loop:
            return None
        drifts = [state.drift(loop, worker)]
        # Streams in use are longer than recordings, as inputs in use are unlike the samples.
        if lossy and state.is_strict and loop.longer:
            drifts.append(state.drift(loop.longer, worker))
        worst = max(drifts, key=lambda drift: drift.least_tolerance)
        if worst.least_tolerance > state.tolerance:
            raise Rejected("inaccurate", worst.reason, worst.least_tolerance)
        return drifts[0]

    def _drop(self, outputs: list[list[Any]]) -> Drop | None:
        """A drop is shown to be within the limit when all of its interval is."""
        state = self._state
        if not state.split.objective:
            return None
        drop, limit = state.split.objective.drop(outputs), state.split.max_drop
        if limit and (upper := drop.interval[1]) > limit:
            reason = f"accuracy drops by {drop.points:.2g} points and may by {upper:.3g}, over {limit:g}"
            needed = state.tolerance * max(upper / limit, _LEAST_STEP_AFTER_A_DROP)
            raise Rejected("inaccurate", reason, needed, by_labels=True)
        return drop

    def _time(self, plan: Plan, trial: Trial, first: Worker, fast: list[bool]) -> list[Lane]:
        """The plan, the baseline as users call it and, where Model's lighter call flatters, the baseline in one.

        The held-out calls that the winner takes and those that it hands on are timed apart and weighed by their
        numbers, since a slow model's rounds hold too few calls to show both.
        """
        state, source = self._state, self._state.source
        if trial.recipe.batch > 1:  # one stray row sends its whole batch on, so the calls are stacked as they come
            fast = [True] * len(fast)
        strata: list[list[Feed]] = [
            state.split.fresh.where([each == way for each in fast]).feeds for way in (True, False)
        ]
        totals: list[Lane] = []
        # Memory layout biases a whole process, so the rounds are spread over several where they start quickly.
        for number in range(3 if state.check_seconds < 0.1 else 2):
            if number > 1 and _is_settled(totals[0].speedup_over(totals[1])):
                break
            if number and not state.has_time(4 * state.open_seconds + self._seconds_to_race() * (2 - all(fast))):
                break
            with contextlib.ExitStack() as stack, state.blaming():
                workers = [stack.enter_context(self._open(plan)) if number else first]
                workers.append(stack.enter_context(state.eager(source.open_as_today, state.cache.folder)))
                if state.check_seconds < _WRAPPER_MATTERS_BELOW:
                    workers.append(stack.enter_context(state.alone(Route(source.baseline, source.source_model))))
                weighed = []
                for feeds in filter(None, strata):
                    lanes = [state.lane(worker, trial.recipe, feeds[:_MOST_TIMED]) for worker in workers]
                    state.race(lanes, _ROUNDS, first_round=_ROUNDS * number)
                    weighed.append((len(feeds) / len(fast), lanes))
            totals = totals or [Lane(worker, trial.recipe) for worker in workers]
            for at, total in enumerate(totals):
                total.add_rounds([(share, lanes[at]) for share, lanes in weighed])
        return totals

    def _require_gain(self, lanes: list[Lane], fast_share: float) -> None:
        winner, goal = lanes[0], self._state.request.goal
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
                handed_on = f", as it takes {fast_share:.0%} of the held-out calls" if fast_share < 1 else ""
                raise Rejected("ok", f"no better than the baseline when timed again ({ratio.value:.2f}×){handed_on}")
