"""The parts of a plan that are code, which runs with the user's rights when it is loaded."""

import hashlib
import json
import mmap
import re
from base64 import b64decode
from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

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

_RUN_ONLY_OPERATORS = ("onnxruntime", "openvino")  # they refuse a graph that has compiled nodes
_DATA_DELEGATES = {"XnnpackBackend"}
_NAMES_CODE = re.compile(r'"named": |"class": "(?!builtins:(tuple|list|dict)")')


class Code(NamedTuple):
    what: str
    digests: list[str]
    """A file's is checked against the file before it is opened."""


def code_in(plan: Plan, route: Route, given: Collection[str] = ()) -> list[Code]:
    """What building the route would run. A provider's option that the caller has `given` replaces the plan's."""
    recipe = route.recipe
    if recipe.backend in _RUN_ONLY_OPERATORS:
        return []
    if recipe.backend == "pytorch":
        packages = _packages(plan, route) if recipe.options["compiler"] == "aot" else []
        return [Code("machine code", packages)] if packages else []
    if route.model not in plan.files:
        raise not_its_own(plan.folder, route.model)
    if plan.kind == "executorch":
        from hotlap.model.executorch.program import read_program

        compiled = set(plan.use(route.model, read_program).delegates) - _DATA_DELEGATES
        return [Code(f"code compiled for {min(compiled)}", [plan.files[route.model]])] if compiled else []
    code = []
    if plan.held.use(plan.folder, [route.model], lambda folder: _has_compiled_nodes(folder / route.model)):
        code.append(Code("compiled EPContext nodes", [plan.files[name] for name in plan.files_beside(route.model)]))
    for key, carried in recipe.options.get("files", {}).items() if recipe.backend == "providers" else ():
        if key.endswith("config_file") and key not in given:
            code.append(Code("a configuration that can name libraries", [_content_digest(plan, carried)]))
    return code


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


def _packages(plan: Plan, route: Route) -> list[str]:
    """The digests of what `backends.pytorch.build` loads, which are checked only if they are listed beside it."""
    buckets, home = route.recipe.options["buckets"], PurePosixPath(route.model).parent
    names = [str(home / name) for name in ("recipe.json", *(f"bucket-{number}.pt2" for number in range(len(buckets))))]
    if strays := set(names) - set(plan.files_beside(route.model)):
        raise not_its_own(plan.folder, min(strays))
    return [plan.files[name] for name in names[1:]]


def _has_compiled_nodes(path: Path) -> bool:
    """By the operator's name anywhere in the file, so that no subgraph, function or other format can hide one."""
    if not path.stat().st_size:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(b"EPContext") >= 0


def _content_digest(plan: Plan, carried: list[str]) -> str:
    try:
        _, content = carried
        return hashlib.sha256(b64decode(content)).hexdigest()
    except ValueError:
        raise invalid(plan.folder, "a provider's file must be a name and its content in base64") from None
