"""Routing for a user's own file, which has no manifest to vouch for it."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from hotlap.backends.request import DeviceRequest
from hotlap.errors import InputError
from hotlap.plans.plan import Plan
from hotlap.plans.router import Router

T = TypeVar("T")


class LooseRouter(Router):
    """Saving, or building again after a fork, uses the file as it was loaded, and never what has replaced it."""

    def __init__(self, plan: Plan, request: DeviceRequest, weight_files: Sequence[str] = ()) -> None:
        super().__init__(plan, request)
        self._names = [plan.routes[0].model, *weight_files]
        plan.held.hold(plan.folder, self._names)

    def use(self, function: Callable[[Path], T]) -> T:
        folder, held = self.plan.folder, self.plan.held

        def checked(place: Path) -> T:
            for name in self._names:
                if not held.is_untouched(folder, name):
                    raise InputError(f"{folder / name} has changed since it was loaded. Load it again.")
            return function(place / self._names[0])

        return held.use(folder, self._names, checked)

    def _with_file(self, name: str, build: Callable[[Path], T]) -> T:
        return self.use(build)
