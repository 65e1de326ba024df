"""Choosing and building the route for a call."""

import logging
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from hotlap.backends.interface import InPlace, Run, Runner, Target
from hotlap.backends.registry import backend_of
from hotlap.backends.request import DeviceRequest
from hotlap.errors import HotlapError, InputError, brief
from hotlap.model.signature import CHECKS_OUTPUT, Feed, Shapes
from hotlap.plans.axes import require_module_shapes
from hotlap.plans.plan import Plan
from hotlap.plans.route import Route, require_finite
from hotlap.system import forks

log = logging.getLogger("hotlap")

T = TypeVar("T")

_MISSES_OF_A_WARM_UP = 8


class Router:
    """Builds each route when a call first needs it, so that paths never taken cost no memory."""

    def __init__(self, plan: Plan, request: DeviceRequest, module: Any = None) -> None:
        """`module` is for the backends that start from one."""
        self.plan, self.request, self.module = plan.hold(), request, module
        self._runners: dict[tuple[int, int | None], Runner] = {}
        self._lock = threading.Lock()
        self._warned: set[str] = set()
        self._inherited = self._told_of_misses = False
        self.calls = [0] * len(plan.routes)
        """How many each route has answered."""
        self._cause = "it cannot take them"
        forks.notify_after_fork(self)

    def _after_fork(self) -> None:
        self._runners, self._lock, self._inherited = {}, threading.Lock(), True

    def start(self) -> Runner:
        """Build the fast path now, so that a fault shows at load and the first call is quick."""
        route = self.plan.routes[0]
        return self._runner(0, 0 if route.buckets else None)

    def looks_at_values(self, index: int) -> bool:
        return bool(self.plan.routes[index].guarded_inputs) or self._has_checks(index)

    def _has_checks(self, index: int) -> bool:
        return self.plan.routes[index].checks or (index == 0 and self.start().checks)

    def adopt(self, runner: Runner) -> None:
        """Use a runner that is already built as the first route's."""
        self._runners[0, None] = runner

    def source(self) -> Run:
        return self._runner(len(self.plan.routes) - 1, None).run

    def source_session(self) -> Any:
        return self._runner(len(self.plan.routes) - 1, None).session

    def sessions(self) -> list[Any]:
        """Those of ONNX Runtime that have been built."""
        return [runner.session for runner in list(self._runners.values()) if runner.session]

    def route_for(self, shapes: Shapes, first: int = 0) -> int:
        """The first route from `first` on that takes these shapes."""
        if self.plan.kind == "onnx" and "interface" in self.plan.extra:
            require_module_shapes(self.plan.extra["interface"], shapes)
        routes = self.plan.routes
        index = next((at for at in range(first, len(routes) - 1) if routes[at].takes(shapes)), len(routes) - 1)
        if (device := routes[index].recipe.device) != routes[0].recipe.device:
            self.warn_once(f"Some calls run on {device}: {routes[0].recipe.device} was not shown to be right for them.")
        if index and not first:
            self._cause = "their shapes were not checked on it"
        return index

    def bare_run(self, index: int, shapes: Shapes) -> Run:
        """A route's own call, which neither looks at values nor counts."""
        return self._runner(index, self.plan.routes[index].bucket(shapes)).run

    def choose(self, shapes: Shapes, first: int = 0) -> Run:
        """The call for these shapes. It counts itself, and hands on the values that its route cannot vouch for."""
        index = self.route_for(shapes, first)
        route, run, count = self.plan.routes[index], self.bare_run(index, shapes), self.count
        guarded, checks = bool(route.guarded_inputs), self._has_checks(index)
        is_last = index == len(self.plan.routes) - 1

        def counted(names: list[str], feed: Feed, options: Any) -> list[Any]:
            outputs = run(names, feed, options)
            count(index)
            return outputs

        def within_limits(names: list[str], feed: Feed, options: Any) -> list[Any]:
            if not (guarded and self.refuses(index, feed)):
                outputs = run([*names, CHECKS_OUTPUT] if checks else names, feed, options)
                if not checks or outputs.pop():
                    count(index)
                    return outputs
                self._cause = "they reach an index, a value or a branch that it was not shown to handle"
            return self.choose(shapes, index + 1)(names, feed, options)

        def if_finite(names: list[str], feed: Feed, options: Any) -> list[Any]:
            require_finite(finite, feed)
            return chosen(names, feed, options)

        def by_shortcut(names: list[str], feed: Feed, options: Any) -> list[Any]:
            if names == every_name and (outputs := shortcut(feed)) is not None:  # type: ignore[misc]
                calls[0] += 1
                return outputs
            return within_limits(names, feed, options)

        chosen = within_limits if self.looks_at_values(index) and not is_last else counted
        if checks and not (index or guarded or is_last) and (shortcut := self.start().shortcut(shapes)):
            chosen, every_name, calls = by_shortcut, self.plan.signature.output_names, self.calls
        finite = [] if first or self.plan.kind == "module" else self.plan.finite_inputs  # a drop-in has eager mode
        return if_finite if finite else chosen

    def in_place(self, shapes: Shapes) -> InPlace | None:
        """The fast route's call on arrays that the caller keeps, if it has one and needs no look at the values."""
        if self.plan.routes[0].guarded_inputs or self.plan.finite_inputs or self.route_for(shapes):
            return None
        return self._runner(0, self.plan.routes[0].bucket(shapes)).in_place(shapes)

    def refuses(self, index: int, feed: Feed) -> bool:
        if (stray := self.plan.routes[index].out_of_bounds(feed)) is not None:
            self._cause = f"input '{stray}' has values unlike the samples'"
        return stray is not None

    def count(self, index: int, cause: str | None = None) -> None:
        """Record that a route answered a call."""
        calls = self.calls
        calls[index] += 1
        if (
            index
            and not self._told_of_misses
            and (missed := self.calls_handed_on()) > max(calls[0], _MISSES_OF_A_WARM_UP)
        ):
            self._told_of_misses = True
            log.warning(
                f"Most calls ({missed} of {missed + calls[0]}) miss the fast route, '{self.plan.routes[0].recipe.name}'"
                f": {cause or self._cause}. They are right, and slower than reported. Tune with samples like them."
            )

    def calls_handed_on(self) -> int:
        return sum(self.calls[1:])

    def warn_once(self, message: str) -> None:
        if message not in self._warned and len(self._warned) < 20:
            self._warned.add(message)
            log.warning(message)

    def _runner(self, index: int, bucket: int | None) -> Runner:
        if runner := self._runners.get((index, bucket)):
            return runner
        with self._lock:
            if (index, bucket) not in self._runners:
                with forks.holding_off_forks():
                    self._runners[index, bucket] = self._build(self.plan.routes[index], bucket)
            return self._runners[index, bucket]

    def _build(self, route: Route, bucket: int | None) -> Runner:
        recipe, backend, folder = route.recipe, backend_of(route.recipe), self.plan.folder
        shapes = None if bucket is None else {name: tuple(size) for name, size in route.buckets[bucket].items()}
        signature = self.plan.signature.with_checks() if route.checks else self.plan.signature

        def build(path: Path) -> Runner:
            target = Target(path, signature, shapes, self.request, self.module, folder, self._inherited)
            # A search puts the checks into its graphs, and an untuned plan holds the source's alone.
            is_placed = self.plan.report.get("tuned") is False and route is not self.plan.routes[-1]
            if is_placed and (provider := recipe.options.get("provider", "cpu")) != "cpu":
                from hotlap.plans.precheck import built_with_checks

                return built_with_checks(target, provider, lambda each: backend.build(each, recipe))
            return backend.build(target, recipe)

        try:
            if backend.takes == "module" and not backend.compiled_file(recipe):
                return build(folder / route.model)  # it reads no file, so none is checked
            return self.use_file(route.model, build)
        except (HotlapError, OSError, MemoryError):
            raise
        except Exception as error:
            if not self.plan.files:  # a trial, which reports the runtime's own words
                raise
            raise InputError(f"'{recipe.name}' in {folder} cannot be built: {brief(error)}") from error

    def use_file(self, name: str, function: Callable[[Path], T]) -> T:
        return self.plan.use(name, function)
