"""Choosing which of a program's models to tune, and tuning them within one budget."""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from hotlap.errors import HotlapError
from hotlap.model.samples import byte_size
from hotlap.plans.privacy import without_secrets
from hotlap.programs.parts import Part
from hotlap.programs.recording import Recorded, Recording, Survey
from hotlap.programs.samples import widened
from hotlap.programs.site import Site, Untunable
from hotlap.search.run import search
from hotlap.sources.request import Progress, Request
from hotlap.sources.source import InputRequest
from hotlap.system.files import DiskFull

LEAST_SHARE = 0.05
"""Of the run. Even at twice the speed, less could not be told from noise."""
_LEAST_SECONDS, _USEFUL_SECONDS = 3.0, 45.0
_SEARCH_SECONDS, _SEARCH_CALLS, _LONGEST = 90.0, 600, 3600.0
_PASSES_OVER_A_STREAM = 6


@dataclass(eq=False)
class Job:
    """One kind of call that is worth tuning, and what came of it."""

    site: Site
    share: float
    calls: int
    recorded: Recorded | None = None
    part: Part | None = None
    reason: str | None = None
    """Why it is left as it was. It follows the site's name."""

    def describe(self) -> dict[str, Any]:
        row = {**(self.part.model.report if self.part else {}), "name": self.site.name}
        reason = self.reason and f"{self.site.name} {self.reason}."
        return row | {"share": self.share, "calls": self.calls} | ({"reason": reason} if reason else {})


class Tuner:
    def __init__(
        self, run: Callable[[], Any], survey: Survey, request: Request, progress: Progress, deadline: float
    ) -> None:
        """With no `deadline`, each search has a budget that suits its model."""
        self._run, self._survey, self._request, self._progress = run, survey, request, progress
        self.deadline = deadline
        self.jobs: list[Job] = []
        self._searched: set[Site] = set()
        self._passed_over = {site: reason for site in survey.calls if (reason := survey.obstacles.get(site))}

    def tune_all(self) -> None:
        """The outermost models first. Where one cannot be tuned, those that it calls are tried."""
        tried: set[Site] = set()
        while sites := [site for site in self._outermost() if site not in tried]:
            tried.update(sites)
            jobs = self._recorded(sites)
            jobs.sort(key=lambda job: -job.share)
            for at, job in enumerate(jobs):
                if job.reason is None and job.share < LEAST_SHARE:
                    job.reason = "takes too little of the time in these calls"
                if job.reason is None:
                    rest = sum(each.share for each in jobs[at:] if each.share >= LEAST_SHARE and not each.reason)
                    self.tune(job, self._request, job.share / rest)
            for site in sites:
                own = [job for job in jobs if job.site is site]
                if own and not any(job.part for job in own) and self._has_worthwhile_layers(site):
                    self._passed_over[site] = str(own[0].reason)
                else:
                    self.jobs += [job for job in own if job is own[0] or job.share >= LEAST_SHARE]
        self.jobs = self._passed_over_in_vain() + self.jobs

    def _recorded(self, sites: list[Site]) -> list[Job]:
        """A site that tunes itself was recorded during the survey."""
        survey, recording = self._survey, Recording(site for site in sites if not site.tunes_itself)
        if recording.sites:
            self._progress.stage("Recording the program's calls")
            recording.run(self._run)
        jobs = [
            Job(each.site, recording.share(each.seconds), each.calls, each, reason=each.obstacle)
            for each in recording.kinds.values()
        ]
        return jobs + [Job(x, survey.share(survey.seconds_in(x)), survey.calls[x]) for x in sites if x.tunes_itself]

    def _passed_over_in_vain(self) -> list[Job]:
        """The outermost models that cannot be tuned, unless most of their time is in layers that were searched.

        A generator is always among them, since its layers gain far less one by one.
        """
        survey, jobs = self._survey, []
        for site, reason in self._passed_over.items():
            inside = {stack[-1] for stack in survey.seconds if stack[0] is site}
            share = survey.share(survey.seconds.get((site,), 0.0))
            searched = 0 if site.tunes_itself else sum(job.share for job in self.jobs if job.site in inside)
            if share >= LEAST_SHARE and 2 * searched < share:
                jobs.append(Job(site, share, survey.calls[site], reason=reason))
        return jobs

    def _outermost(self) -> list[Site]:
        """Those with a worthwhile share outside of all others that may be tuned."""
        while True:
            seconds: dict[Site, float] = {}
            for stack, each in self._survey.seconds.items():
                if stack[-1] not in self._passed_over and all(outer in self._passed_over for outer in stack[:-1]):
                    seconds[stack[-1]] = seconds.get(stack[-1], 0.0) + each
            sites = [site for site, each in seconds.items() if self._survey.share(each) >= LEAST_SHARE]
            if not (obstacles := {site: reason for site in sites if (reason := site.obstacle())}):
                return sites
            self._passed_over |= obstacles

    def _has_worthwhile_layers(self, site: Site) -> bool:
        survey = self._survey
        inner = {stack[-1] for stack in survey.seconds if site in stack[:-1]}
        is_possible = time.monotonic() + _LEAST_SECONDS < self.deadline and site not in self._searched
        return is_possible and any(survey.share(survey.seconds_in(each)) >= LEAST_SHARE for each in inner)

    def tune(self, job: Job, request: Request, share_of_time: float = 1.0) -> None:
        started = time.monotonic()
        left = self.deadline - started
        if left < _LEAST_SECONDS:
            job.part, job.reason = None, "was not tuned, because the budget ran out"
            return
        budget = min(left, max(share_of_time * left, _USEFUL_SECONDS))
        try:
            job.part, job.reason = self._search(job, request, budget, started), None
        except Untunable as reason:
            job.part, job.reason = None, str(reason)
        except DiskFull:
            raise
        except HotlapError as error:
            if not request.device.allows_cpu:
                raise
            constants = job.site.constants(job.recorded.kind) if job.recorded else []
            cause = without_secrets({"reason": str(error)}, constants)["reason"]
            job.part, job.reason = None, f"cannot be tuned. {cause}".rstrip(".")

    def _search(self, job: Job, request: Request, budget: float, started: float) -> Part:
        site, recorded = job.site, job.recorded
        if site.tunes_itself:
            model = site.tune(request, self._progress, started + budget)
            self._searched.add(site)
            return Part(site, model)
        assert recorded
        feeds = recorded.feeds
        site.check_call(recorded.kind, feeds[0])
        samples, runs = feeds, _SEARCH_CALLS + _PASSES_OVER_A_STREAM * len(feeds)
        if not recorded.opening.is_fed_back:  # pieces of a stream's calls would not follow each other
            samples = widened(feeds, lambda feed: site.accepts(recorded.kind, feed), site.is_on_the_cpu)
            runs = _SEARCH_CALLS
        if math.isinf(budget):
            seconds = recorded.seconds / recorded.calls * _mean_size(samples) / _mean_size(feeds)
            budget = min(_SEARCH_SECONDS + runs * seconds, _LONGEST)
        request = replace(request, budget=budget)
        self._progress.stage(f"Tuning {site.name}")
        self._progress.budget(budget)
        source, given = site.source(recorded.kind, samples)
        with source.stage(InputRequest(given), request, self._progress, started) as (staged, calls):
            if not staged.forms:
                raise Untunable("keeps state between calls, or writes into its input")
            if staged.plan_extra.get("stand_ins") == [] and self._has_worthwhile_layers(site):
                raise Untunable("cannot be exported")
            self._searched.add(site)
            tuned = search(staged, calls, request, self._progress, started)
        if tuned.plan.report["baseline_won"] and site.is_as_its_baseline:
            raise Untunable("runs fastest as it is" if tuned.plan.report["complete"] else _OUT_OF_TIME)
        model = site.open(tuned.plan, request.device)
        model.report.update(cached=tuned.cached)
        return Part(site, model)


_OUT_OF_TIME = "got no faster within the budget. Accelerate it again to resume, or give a larger budget"


def _mean_size(feeds: Iterable[dict[str, Any]]) -> float:
    sizes = [byte_size(feed) for feed in feeds]
    return max(sum(sizes) / len(sizes), 1)
