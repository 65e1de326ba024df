"""`hotlap.accelerate`."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from hotlap.backends.request import device_request
from hotlap.errors import CheckError, InputError
from hotlap.programs.finding import find_sites
from hotlap.programs.parts import Part, followed, open_parts, save_parts, swap_in, swap_out
from hotlap.programs.proving import repeatable
from hotlap.programs.results import Difference, difference, finished, leaves_of
from hotlap.programs.site import Override, Site, Untunable, overriding, suspended
from hotlap.sources.request import Request
from hotlap.system.settings import StrPath

log = logging.getLogger("hotlap")


class Acceleration:
    """What `hotlap.accelerate` did to a program. The program stays accelerated without it."""

    def __init__(self, parts: list[Part], report: dict[str, Any]) -> None:
        self.report = report
        """The speed-up and error of `run` as a whole, and each part's own report. docs/reference.md lists the keys."""
        self._parts = parts
        self._overrides: list[Override] = swap_in(parts)

    def save(self, folder: StrPath) -> Path:
        """Write the parts' plans, for `accelerate(app, plans=folder)`. Only an earlier save is ever replaced."""
        return save_parts(self._parts, self.report, Path(folder))

    def undo(self) -> None:
        """Give the program its own models back."""
        swap_out(self._overrides)

    def __repr__(self) -> str:
        from hotlap.report.acceleration import summary

        return summary(self.report)


def accelerate(
    app: Any,
    run: Callable[[], Any] | None = None,
    *,
    tolerance: float | None = None,
    budget: float | None = None,
    device: str = "auto",
    without: str | Sequence[str] = (),
    plans: StrPath | None = None,
    cache_dir: StrPath | None = None,
    allow_code: bool = False,
) -> Acceleration:
    """Tune the modules and sessions that `app` holds, and put the results in their place.

    `run` uses `app` on real inputs and returns the results, as in `lambda: app.encode(texts)`. It is called many
    times. With `plans`, a folder from `Acceleration.save`, there is no search. docs/programs.md has the rest.
    """
    started, where = time.monotonic(), device_request(locals())
    request = Request(tolerance, budget=budget, device=where, without=without)
    if not callable(run) and (run is not None or plans is None):
        raise InputError(
            "accelerate needs a function that uses the program, as in accelerate(app, lambda: app.encode(texts)), "
            "or plans= with the folder that an earlier result was saved to."
        )
    if plans is not None and (
        searching := [name for name in ("tolerance", "budget", "without") if getattr(request, name)]
    ):
        raise InputError(f"With plans= there is no search, so leave out {searching[0]}=.")
    whole_run = run and (lambda: finished(run()))
    # An earlier acceleration is no baseline. It stays wherever this one has nothing to put in its place.
    with suspended(sites := find_sites(app)):
        if plans is None:
            assert whole_run
            parts, report = _search(app, whole_run, request, started)
        else:
            parts, report = _from_plans(app, sites, whole_run, Path(plans), request)
    return Acceleration(parts, report)


def _search(app: Any, run: Callable[[], Any], request: Request, started: float) -> tuple[list[Part], dict[str, Any]]:
    from hotlap.programs.search import search_program
    from hotlap.report.progress import TerminalProgress

    with TerminalProgress(only_live=True) as progress:
        parts, report = search_program(app, run, request, progress, started)
    if report["reason"]:
        log.warning("The program is unchanged. %s", report["reason"])
    for note in report["notes"]:
        log.warning("%s", note)
    return parts, report


def _from_plans(
    app: Any, sites: list[Site], run: Callable[[], Any] | None, folder: Path, request: Request
) -> tuple[list[Part], dict[str, Any]]:
    reference = leaves_of(run()) if run else []
    parts, report = open_parts(folder, find_sites(app) if run else sites, request.device)
    pairs = [(saved, x.model.report | {"name": x.site.name}) for saved, x in zip(report["parts"], parts, strict=True)]
    if any(now.get("tuned_elsewhere") or any(now[x] != saved[x] for x in ("speedup", "name")) for saved, now in pairs):
        report |= dict.fromkeys(("speedup", "speedup_interval", "error"))  # they were measured otherwise
    report["parts"] = [saved | now for saved, now in pairs]
    if run and reference and parts:
        if recorders := {part.site: answer for part in parts if (answer := part.site.recorder())}:
            run = repeatable(run, list(recorders))
            with overriding(recorders):
                reference = leaves_of(run())
        try:
            with followed(parts, checks=True):
                found = difference(reference, leaves_of(run()), report["tolerance"])
        except Untunable as fault:
            found = Difference(math.inf, math.inf, str(fault))
        for site in recorders:
            site.forget()
        if found.least_tolerance > report["tolerance"]:
            raise CheckError(f"With the plans in {folder}, the program's result {found.explain()}.")
    return parts, report
