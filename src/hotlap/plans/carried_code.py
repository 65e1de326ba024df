"""The parts of a plan that are code, which runs with the user's rights when it is loaded."""

import json
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from hotlap.backends.interface import Code
from hotlap.backends.registry import backend_of
from hotlap.backends.request import DeviceRequest
from hotlap.errors import InputError
from hotlap.model.pytorch.concealed import conceal
from hotlap.plans.confinement import not_its_own
from hotlap.plans.manifest import invalid
from hotlap.plans.plan import Plan
from hotlap.plans.route import Route
from hotlap.system import trust
from hotlap.system.files import file_digest, json_digest

HOW_TO_ALLOW = "If you trust the plan's maker, load it with --allow-code (allow_code=True)."

_NAMES_CODE = re.compile(r'"named": |"class": "(?!builtins:(tuple|list|dict)")')


@dataclass(frozen=True)
class _StoredRoute:
    plan: Plan
    route: Route

    @property
    def main_file(self) -> str:
        return PurePosixPath(self.route.model).name

    @property
    def digests(self) -> dict[str, str]:
        home = self.route.model.removesuffix(self.main_file)
        plan, beside = self.plan, self.plan.files_beside(self.route.model)
        stored = {name.removeprefix(home) if name.startswith(home) else f"/{name}": plan.files[name] for name in beside}
        # One that is made of pieces is checked only as a graph's weights, so it must never pass for a file by name.
        return stored | {f"//{name}": plan.shared[name]["digest"] for name in plan.shared_beside(self.route.model)}

    def read(self, function: Callable[[Path], Any]) -> Any:
        plan, name = self.plan, self.route.model
        if name not in plan.files:
            raise not_its_own(plan.folder, name)
        return plan.held.use(plan.folder, [name], lambda folder: function(folder / name))


def code_in(plan: Plan, route: Route, given: Collection[str] = ()) -> list[Code]:
    """What building the route would run. A provider's option that the caller has `given` replaces the plan's."""
    try:
        return backend_of(route.recipe).code_in(route.recipe, _StoredRoute(plan, route), given)
    except InputError:
        raise
    except KeyError as error:
        raise not_its_own(plan.folder, str(PurePosixPath(route.model).with_name(error.args[0]))) from None
    except (TypeError, ValueError) as error:
        raise invalid(plan.folder, str(error)) from None


def foreign_code(plan: Plan, route: Route, request: DeviceRequest) -> str | None:
    """Why the route may not be built, if it holds code that is neither this user's nor allowed."""
    for code in code_in(plan, route, request.choice.options):
        if not (request.allow_code or all(map(trust.is_recorded, code.digests))):
            return f"it holds {code.what}, which you did not make on this machine"
    return None


def refuse_foreign_code(plan: Plan, routes: Iterable[Route], request: DeviceRequest) -> None:
    """For routes that nothing can replace."""
    for route in routes:
        if reason := foreign_code(plan, route, request):
            raise InputError(f"The plan {plan.folder} was not opened: {reason}. {HOW_TO_ALLOW}")


def _route_digests(plan: Plan) -> set[str]:
    return {digest for route in plan.routes for code in code_in(plan, route) for digest in code.digests}


def program_digests(plan: Plan) -> set[str]:
    """Of the exported program that stands in for a module. PyTorch runs it as generated Python."""
    names = plan.extra["stand_ins"] if plan.kind == "module" else ()
    return {plan.files[name] for name in names if name.endswith(".pt2")}


def class_digests(extra: dict[str, Any]) -> set[str]:
    """Of a module's interface, if it names classes or functions beyond Python's own containers."""
    stored = conceal(extra["interface"], stands_alone=bool(extra["stand_ins"]))
    return {json_digest(stored)} if _NAMES_CODE.search(json.dumps(stored)) else set()


def record_classes(extra: dict[str, Any]) -> None:
    for digest in class_digests(extra):
        trust.record(digest)


def own_digests(plan: Plan) -> set[str]:
    classes = class_digests(plan.extra) if plan.kind == "module" else set()
    return set(filter(trust.is_recorded, _route_digests(plan) | program_digests(plan) | classes))


def is_own(plan: Plan) -> bool:
    """Whether this user made all the code in its files."""
    return all(map(trust.is_recorded, _route_digests(plan) | program_digests(plan)))


def record_as_own(plan: Plan, only: Iterable[Path] | None = None) -> Plan:
    """For a plan that was just made from what the user gave. With `only`, just the code that is one of those files."""
    digests = _route_digests(plan)
    for digest in digests & set(map(file_digest, only)) if digests and only is not None else digests:
        trust.record(digest)
    return plan
