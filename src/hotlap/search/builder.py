"""The worker that makes recipes' files, and the one that measures a plan's probes."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from hotlap.backends.recipe import Recipe
from hotlap.backends.request import DeviceRequest
from hotlap.measure.timing import wait_until_quiet
from hotlap.model.signature import Feed
from hotlap.plans.plan import Plan
from hotlap.rewrites.job import NotApplicable
from hotlap.sources.staged import StagedSource


class Builder:
    """Rewrites models. It lives through many trials, since it holds what calibration found."""

    def __init__(self, source: StagedSource, folder: Path, feeds: list[Feed], generated: bool, split: int) -> None:
        from hotlap.rewrites.rewriter import Rewriter

        self._source = source
        self._rewriter = Rewriter(folder, source.source_model, source.signature, feeds, generated, split)

    def survey(self) -> Any:
        return self._source.survey(self._rewriter)

    def prepare(self, recipe: Recipe) -> tuple[str | None, dict[str, Any]]:
        """The recipe's main file and what its rewrites have to say for the report, or None and a reason."""
        try:
            made = self._source.prepare(recipe, self._rewriter)
        except NotApplicable as reason:
            return None, {"reason": str(reason) or "its rewrites do not apply"}
        wait_until_quiet()
        return made

    def apply(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(self._rewriter, *arguments)


class Prober:
    def errors(self, source: StagedSource, plan: Plan, request: DeviceRequest) -> list[float | None]:
        """Each tuned route's error on the plan's probes; None where they cannot tell."""
        from hotlap.plans.probes import probe_error

        errors: list[float | None] = []
        for route in plan.routes[:-1]:
            try:
                error = probe_error(plan, route, partial(source.open_routes, request=request))
            except Exception:
                logging.getLogger("hotlap").debug("No probes for %s", route.recipe.name, exc_info=True)
                error = None
            errors.append(error if error is not None and error < 1 else None)
        return errors
