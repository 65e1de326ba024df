"""The search from start to finish, for any source."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from hotlap.backends.providers.backend import fingerprint
from hotlap.backends.recipe import Recipe
from hotlap.backends.request import DeviceRequest
from hotlap.errors import DeviceError, InputError
from hotlap.model.raw.rows import is_about_reading
from hotlap.model.samples import Samples, feed_digest
from hotlap.model.stored import source_readers
from hotlap.plans.model import Model
from hotlap.plans.plan import Plan
from hotlap.search.closed_loop import ClosedLoop, applying_in, find_loop, require_steady
from hotlap.search.confirm import Confirmation
from hotlap.search.finalists import rank_finalists
from hotlap.search.sizes import Sizes
from hotlap.search.split import SampleSplit, calls_needed, split_samples
from hotlap.search.state import OutOfTime, SearchState, fatal, valid_part
from hotlap.search.strategy import explore
from hotlap.search.summary import summarize
from hotlap.search.trial_cache import TrialCache
from hotlap.sources.request import DEFAULT_TOLERANCE, DEFAULT_TOLERANCE_WITHOUT_SAMPLES, Progress, Request
from hotlap.sources.staged import StagedSource
from hotlap.system.files import json_digest
from hotlap.system.permissions import close_to_others
from hotlap.system.worker import Worker, WorkerError

_REFERENCE_SHARE, _SIZES_SHARE = 0.12, 0.025
"""Of the budget. The confirmation runs the same calls again."""
_PASSES_OVER_LABELS = 4
"""Added to the default budget: the source's, and those of the recipes that the labels may turn down."""
_PASSES_OVER_STREAMS = 5
"""Likewise: two of the source's, and the confirmations."""


@dataclass(frozen=True)
class Tuned:
    plan: Plan
    cached: bool
    opener: Callable[[Plan, DeviceRequest], Model]

    def open(self, request: DeviceRequest) -> Model:
        return self.opener(self.plan, request)

    def as_private_as(self, model: Any, weights: Any) -> Self:
        """The cache knows a model by its content, so who may read it is asked of the files that were named now."""
        readers = source_readers(model, weights)
        close_to_others(self.plan.folder, readers)
        return replace(self, plan=replace(self.plan, readers=readers))


def default_budget(latency: float) -> float:
    return min(max(165.0, 100 + 1300 * latency), 3600.0)


def search(source: StagedSource, samples: Samples, request: Request, progress: Progress, started: float) -> Tuned:
    generated = samples.layout == "generated"
    default = DEFAULT_TOLERANCE_WITHOUT_SAMPLES if generated and not source.low_precision else DEFAULT_TOLERANCE
    tolerance = float(default if request.tolerance is None else request.tolerance)
    if request.goal == "energy":
        _require_energy_counter(request)
    digests = [feed_digest(feed) for feed in samples.feeds]
    calls_needed(samples, digests, request.max_drop)
    cache = TrialCache(source, digests + _label_digests(samples, request), generated, request)
    # Before the lock, which a read-only cache cannot give.
    if (plan := cache.finished_plan(tolerance)) and (cache.setbacks(tolerance) == set() or not cache.is_writable):
        return Tuned(_with_notes_on(samples, plan), True, source.open_tuned)
    with cache.locked(lambda: progress.stage("Waiting for another tune of this model")):
        if (plan := cache.finished_plan(tolerance)) and cache.setbacks(tolerance) == set():
            return Tuned(_with_notes_on(samples, plan), True, source.open_tuned)
        cache.drop_scratch()
        try:
            notes = source.put_in(cache.folder)
            with _reference(source, cache, progress) as worker:
                left = started + (request.budget or math.inf) - source.executor.now()
                split, loop = _split(source, samples, digests, cache, request, worker, max(1, _REFERENCE_SHARE * left))
                if loop and request.is_strict(tolerance):
                    loop = loop.lengthened(applying_in(worker), split.latency + source.executor.overhead)
                if split.objective and request.max_drop:
                    split.objective.limit(request.max_drop, tolerance, instead=request.only_drop_counts)
                most_tokens = source.preprocessing.most_tokens if source.preprocessing else None
                sizes = Sizes(source.signature, split, most_tokens)
                sizes.gather(partial(valid_part, worker), _SIZES_SHARE * min(left, default_budget(split.latency)))
            state = SearchState(source, cache, split, sizes, request, tolerance, started, progress, loop)
            state.notes += notes
            try:
                return _run(state, plan)
            except WorkerError as error:
                raise fatal(error, "The confirmation") from error
            finally:
                state.close()
        finally:
            cache.drop_scratch()
            cache.drop_if_empty()


def _with_notes_on(samples: Samples, plan: Plan) -> Plan:
    """The earlier search had the same calls, but may have read them from another file or with other flags."""
    kept = [note for note in plan.report.get("notes", []) if not is_about_reading(note)]
    notes = [*filter(is_about_reading, samples.notes), *kept]
    return replace(plan, report={**plan.report, "notes": notes})


def _label_digests(samples: Samples, request: Request) -> list[str]:
    """Labels decide the split and the report. With a limit on the drop, trials are scored against the tolerance too."""
    if not samples.labels:
        return []
    limits = request.max_drop and [request.max_drop, repr(request.tolerance)]
    return [json_digest([repr(samples.labels.by_call), list(samples.labels.classes), limits])]


def _require_energy_counter(request: Request) -> None:
    from hotlap.backends.providers.selection import pairings_for
    from hotlap.hardware.energy import energy_meter

    choice = request.device.choice
    if choice.is_auto and fingerprint(choice):
        raise InputError("Each device's energy counter covers that device alone, so name one with --device.")
    named = [] if choice.is_auto else pairings_for(choice)
    device = named[0].chip.id if named else choice.kind or "cpu"
    if energy_meter(device) is None:
        raise DeviceError(f"The goal 'energy' needs an energy counter for the {device}, and none can be read here.")


def run_reference(
    source: StagedSource, samples: Samples, digests: list[str], cache: TrialCache, request: Request, progress: Progress
) -> tuple[SampleSplit, ClosedLoop | None]:
    with _reference(source, cache, progress) as worker:
        seconds = max(1, _REFERENCE_SHARE * (request.budget or math.inf))
        return _split(source, samples, digests, cache, request, worker, seconds)


@contextlib.contextmanager
def _reference(source: StagedSource, cache: TrialCache, progress: Progress) -> Iterator[Worker]:
    progress.stage("Running the source for reference outputs")
    try:
        with source.executor.start(source.open_reference, cache.folder, for_the_source=True) as worker:
            yield worker
    except WorkerError as error:
        failure = fatal(error, f"Running {source.name}")
        if isinstance(failure, InputError):  # the worker knows only the copy's name
            failure = InputError(str(failure).replace(source.source_model.rpartition("/")[2], source.name, 1))
        raise failure from error


def _split(
    source: StagedSource,
    samples: Samples,
    digests: list[str],
    cache: TrialCache,
    request: Request,
    worker: Worker,
    seconds: float,
) -> tuple[SampleSplit, ClosedLoop | None]:
    loop, calls = find_loop(source, samples, request.state, applying_in(worker))
    digests = digests if calls is samples else [feed_digest(feed) for feed in calls.feeds]
    split = split_samples(source, calls, digests, worker, request, cache.sample_count, seconds)
    if loop and request.state:
        require_steady(loop.state.links, split.kinds)
    itself = split.judge(split.selection.first(4), split.selection.reference[:4])
    if not itself.outputs:
        raise InputError(
            f"Nothing that {source.name} returns can be checked: every output is random, or holds no finite value"
            + (
                " on generated inputs. Give --samples."
                if split.generated
                else ". Check the samples for NaN, and export it in inference mode."
            )
        )
    cache.record_sample_count(len(split.searchable) + len(split.held_out), split.is_cut_short)
    return split, loop


def _run(state: SearchState, earlier: Plan | None) -> Tuned:
    """`earlier` is the plan of a finished search in which something failed. It stands if the same fails again."""
    source, cache, tolerance = state.source, state.cache, state.tolerance
    state.budget = state.request.budget or math.inf
    baseline = state.attempt(source.baseline)
    state.latency = baseline.latency or state.latency
    if not baseline.passes(tolerance) and source.last_resort:
        state.fallback = source.last_resort
        state.attempt(source.last_resort)
    for_labels = _PASSES_OVER_LABELS * len(state.split.held_out) * state.check_seconds if state.split.max_drop else 0
    added = for_labels + _PASSES_OVER_STREAMS * state.loop_seconds
    state.budget = budget = state.request.budget or default_budget(state.check_seconds) + added
    state.progress.budget(budget)
    confirmation = Confirmation(state)
    pending: list[Recipe] = []
    ranked = None
    try:
        with state.until(0 if source.is_late else lambda: state.budget_ends - confirmation.reserve_seconds()):
            explore(state, pending)
            if earlier and not state.has_news and state.setbacks == cache.setbacks(tolerance):
                return Tuned(earlier, True, source.open_tuned)
            state.complete = not state.split.is_cut_short
            ranked = rank_finalists(state)
    except OutOfTime:
        reason = "the budget ran out"
    except KeyboardInterrupt:
        reason, state.budget, state.is_interrupted = "interrupted", math.inf, True
        state.progress.stage("Interrupted: confirming the best so far (Ctrl-C again to stop)")
    for recipe in pending:
        state.skip(recipe, reason)
    if ranked is None:
        with state.until(0):  # no time for a final race
            ranked = rank_finalists(state)
    verdict = confirmation.finished(confirmation.choose(ranked))
    state.budget = budget
    report = summarize(state, verdict, confirmation.rejections)
    return Tuned(cache.keep(replace(verdict.plan, report=report), tolerance, state.setbacks), False, source.open_tuned)
