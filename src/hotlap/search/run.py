"""The search from start to finish, for any subject."""

import contextlib
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from hotlap.backends.recipe import Recipe
from hotlap.errors import DeviceError, InputError
from hotlap.model.samples import Samples, feed_digest
from hotlap.model.stored import source_readers
from hotlap.permissions import close_to_others
from hotlap.plans.plan import Plan
from hotlap.search.confirm import Confirmation
from hotlap.search.evidence import Evidence, gather_evidence
from hotlap.search.finalists import rank_finalists
from hotlap.search.hosted import Contestant
from hotlap.search.request import DEFAULT_TOLERANCE, DEFAULT_TOLERANCE_WITHOUT_SAMPLES, Request
from hotlap.search.session import OutOfTime, Progress, Session, fatal, new_worker, valid_part
from hotlap.search.sizes import Sizes
from hotlap.search.strategy import explore
from hotlap.search.study import Study
from hotlap.search.subject import Subject
from hotlap.search.summary import summarize
from hotlap.search.worker import Worker, WorkerError

_REFERENCE_SHARE, _SIZES_SHARE = 0.12, 0.025
"""Of the budget. The confirmation runs the same calls again."""


@dataclass(frozen=True)
class Tuned:
    plan: Plan
    cached: bool

    def as_private_as(self, model: Any, weights: Any) -> Self:
        """The cache knows a model by its content, so who may read it is asked of the files that were named now."""
        readers = source_readers(model, weights)
        close_to_others(self.plan.folder, readers)
        return replace(self, plan=replace(self.plan, readers=readers))


def default_budget(latency: float) -> float:
    return min(max(165.0, 100 + 1300 * latency), 3600.0)


def search(subject: Subject, samples: Samples, request: Request, progress: Progress, started: float) -> Tuned:
    generated = samples.layout == "generated"
    default = DEFAULT_TOLERANCE_WITHOUT_SAMPLES if generated and not subject.low_precision else DEFAULT_TOLERANCE
    tolerance = float(default if request.tolerance is None else request.tolerance)
    if request.goal == "energy":
        _require_energy_counter(request)
    digests = [feed_digest(feed) for feed in samples.feeds]
    study = Study(subject, digests, generated, request)
    # Before the lock, which a read-only cache cannot give.
    if (plan := study.finished_plan(tolerance)) and (study.setbacks(tolerance) == set() or not study.is_writable):
        return Tuned(plan, cached=True)
    with study.locked(lambda: progress.stage("Waiting for another tune of this model")):
        if (plan := study.finished_plan(tolerance)) and study.setbacks(tolerance) == set():
            return Tuned(plan, cached=True)
        study.drop_scratch()
        try:
            notes = subject.stage(study.folder, request.device)
            with _reference(subject, study, progress) as worker:
                left = started + (request.budget or math.inf) - time.monotonic()
                evidence = _evidence(subject, samples, digests, study, request, worker, max(1, _REFERENCE_SHARE * left))
                sizes = Sizes(subject.signature, evidence)
                sizes.gather(partial(valid_part, worker), _SIZES_SHARE * min(left, default_budget(evidence.latency)))
            session = Session(subject, study, evidence, sizes, request, tolerance, started, progress)
            session.notes += notes
            try:
                return _run(session, plan)
            except WorkerError as error:
                raise fatal(error, "The confirmation") from error
            finally:
                session.close()
        finally:
            study.drop_scratch()
            study.drop_if_empty()


def _require_energy_counter(request: Request) -> None:
    from hotlap.backends.providers.selection import pairings_for
    from hotlap.hardware.energy import energy_meter

    choice = request.device.choice
    if choice.is_auto and request.device.key()["tried"]:
        raise InputError("Each device's energy counter covers that device alone, so name one with --device.")
    named = [] if choice.is_auto else pairings_for(choice)
    device = named[0].chip.id if named else choice.kind or "cpu"
    if energy_meter(device) is None:
        raise DeviceError(f"The goal 'energy' needs an energy counter for the {device}, and none can be read here.")


def run_reference(
    subject: Subject, samples: Samples, digests: list[str], study: Study, request: Request, progress: Progress
) -> Evidence:
    with _reference(subject, study, progress) as worker:
        seconds = max(1, _REFERENCE_SHARE * (request.budget or math.inf))
        return _evidence(subject, samples, digests, study, request, worker, seconds)


@contextlib.contextmanager
def _reference(subject: Subject, study: Study, progress: Progress) -> Iterator[Worker]:
    progress.stage("Running the source for reference outputs")
    try:
        with new_worker(subject, for_the_source=True).host(Contestant, subject.open_reference, study.folder) as worker:
            yield worker
    except WorkerError as error:
        failure = fatal(error, f"Running {subject.name}")
        if isinstance(failure, InputError):  # the worker knows only the copy's name
            failure = InputError(str(failure).replace(subject.source_model.rpartition("/")[2], subject.name, 1))
        raise failure from error


def _evidence(
    subject: Subject,
    samples: Samples,
    digests: list[str],
    study: Study,
    request: Request,
    worker: Worker,
    seconds: float,
) -> Evidence:
    evidence = gather_evidence(subject, samples, digests, worker, request.metric, study.sample_count, seconds)
    itself = evidence.judge(evidence.selection.first(4), evidence.selection.reference[:4])
    if not itself.outputs:
        raise InputError(
            f"Nothing that {subject.name} returns can be checked: every output is random, or holds no finite value"
            + (" on generated inputs. Give --samples." if evidence.generated else ". Export it in inference mode.")
        )
    study.record_sample_count(len(evidence.searchable) + len(evidence.held_out), evidence.is_cut_short)
    return evidence


def _run(session: Session, earlier: Plan | None) -> Tuned:
    """`earlier` is the plan of a finished search in which something failed. It stands if the same fails again."""
    subject, study, tolerance = session.subject, session.study, session.tolerance
    session.budget = session.request.budget or math.inf
    baseline = session.attempt(subject.baseline)
    session.latency = baseline.latency or session.latency
    if not baseline.passes(tolerance):
        session.fallback = subject.last_resort
        session.attempt(subject.last_resort)
    session.budget = budget = session.request.budget or default_budget(session.latency)
    session.progress.budget(budget)
    confirmation = Confirmation(session)
    pending: list[Recipe] = []
    ranked = None
    try:
        with session.until(0 if subject.is_late else lambda: session.budget_ends - confirmation.reserve_seconds()):
            explore(session, pending)
            if earlier and not session.has_news and session.setbacks == study.setbacks(tolerance):
                return Tuned(earlier, cached=True)
            session.complete = not session.evidence.is_cut_short
            ranked = rank_finalists(session)
    except OutOfTime:
        reason = "the budget ran out"
    except KeyboardInterrupt:
        reason, session.budget, session.is_interrupted = "interrupted", math.inf, True
        session.progress.stage("Interrupted: confirming the best so far (Ctrl-C again to stop)")
    for recipe in pending:
        session.skip(recipe, reason)
    if ranked is None:
        with session.until(0):  # no time for a final race
            ranked = rank_finalists(session)
    verdict = confirmation.vouched_for(confirmation.choose(ranked))
    session.budget = budget
    report = summarize(session, verdict, confirmation.rejections)
    return Tuned(study.keep(replace(verdict.plan, report=report), tolerance, session.setbacks), cached=False)
