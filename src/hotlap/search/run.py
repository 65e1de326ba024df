"""The search from start to finish, for any subject."""

import logging
import math
from dataclasses import dataclass, replace
from typing import Any, Self

from hotlap.backends.recipe import Recipe
from hotlap.errors import DeviceError, InputError
from hotlap.model.samples import Samples, feed_digest
from hotlap.model.stored import source_readers
from hotlap.permissions import close_to_others
from hotlap.plans.plan import Plan
from hotlap.search.confirm import Confirmation, reserve_seconds
from hotlap.search.evidence import Evidence, gather_evidence
from hotlap.search.finalists import rank_finalists
from hotlap.search.hosted import Contestant
from hotlap.search.request import DEFAULT_TOLERANCE, DEFAULT_TOLERANCE_WITHOUT_SAMPLES, Request
from hotlap.search.session import OutOfTime, Progress, Session, fatal, new_worker
from hotlap.search.strategy import explore
from hotlap.search.study import Study
from hotlap.search.subject import Subject
from hotlap.search.summary import describe_trial, summarize
from hotlap.search.trial import Trial
from hotlap.search.worker import WorkerError

log = logging.getLogger("hotlap")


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
    if plan := study.finished_plan(tolerance):  # before the lock, which a read-only cache cannot give
        return Tuned(plan, cached=True)
    with study.locked(lambda: progress.stage("Waiting for another tune of this model")):
        if plan := study.finished_plan(tolerance):
            return Tuned(plan, cached=True)
        study.drop_scratch()
        try:
            notes = subject.stage(study.folder, request.device)
            evidence = run_reference(subject, samples, digests, study, request, progress)

            def on_trial(trial: Trial) -> None:
                progress.trial(describe_trial(trial, tolerance))

            session = Session(subject, study, evidence, request, tolerance, started, on_trial, progress)
            session.notes += notes
            try:
                return Tuned(_run(session), cached=False)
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
    progress.stage("Running the source for reference outputs")
    try:
        with new_worker(subject).host(Contestant, subject.open_reference, study.folder) as worker:
            evidence = gather_evidence(subject, samples, digests, worker, request.metric, study.sample_count)
    except WorkerError as error:
        failure = fatal(error, f"Running {subject.name}")
        if isinstance(failure, InputError):  # the worker knows only the copy's name
            failure = InputError(str(failure).replace(subject.source_model.rpartition("/")[2], subject.name, 1))
        raise failure from error
    itself = evidence.judge(evidence.selection.first(4), evidence.selection.reference[:4])
    if not itself.outputs:
        raise InputError(
            f"Nothing that {subject.name} returns can be checked: every output is random, or holds no finite value"
            + (" on generated inputs. Give --samples." if evidence.generated else ". Export it in inference mode.")
        )
    study.record_sample_count(len(evidence.searchable) + len(evidence.held_out))
    return evidence


def _run(session: Session) -> Plan:
    subject = session.subject
    baseline = session.attempt(subject.baseline)
    session.latency = baseline.latency or session.latency
    if not baseline.passes(session.tolerance):
        session.fallback = subject.last_resort
        session.attempt(subject.last_resort)
    budget = session.request.budget or default_budget(session.latency)
    session.progress.budget(budget)
    session.budget_ends = session.started + budget
    search_until = session.budget_ends - min(reserve_seconds(session), budget / 2)
    session.deadline = search_until
    pending: list[Recipe] = []
    ranked = None
    try:
        explore(session, pending)
        session.complete = True
        ranked = rank_finalists(session)
    except OutOfTime:
        reason = "the budget ran out"
    except KeyboardInterrupt:
        reason, search_until, session.budget_ends = "interrupted", 0, math.inf
        session.progress.stage("Interrupted: confirming the best so far (Ctrl-C again to stop)")
    for recipe in pending:
        session.skip(recipe, reason)
    if ranked is None:
        session.deadline = 0  # no time for a final race
        ranked = rank_finalists(session)
    session.deadline = math.inf
    confirmation = Confirmation(session, session.study.folder / "plan.partial")
    verdict = confirmation.choose(ranked, search_until)
    session.budget_ends = session.started + budget
    report = summarize(session, verdict, confirmation.rejections)
    for note in report["notes"]:
        log.info(note)
    return session.study.keep(replace(verdict.plan, report=report), session.tolerance)
