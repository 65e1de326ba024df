"""A plan's winner as plain files, for a program that has no hotlap in it."""

import json
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from hotlap.backends import native
from hotlap.backends.onnxruntime import UNOPTIMIZED
from hotlap.backends.registry import backend_of
from hotlap.errors import InputError
from hotlap.model.signature import quoted
from hotlap.plans.export.refusals import Inexpressible
from hotlap.plans.export.writers import write_route
from hotlap.plans.metadata import source_facts
from hotlap.plans.plan import Plan, read_plan
from hotlap.plans.route import Route
from hotlap.system.files import file_digest, replacing_folder, write_json
from hotlap.system.settings import StrPath

SETTINGS = "settings.json"
FORMAT, FORMAT_VERSION = "hotlap-export", 1


@dataclass(frozen=True)
class ExportedPlan:
    files: list[Path]
    recipe: str
    passed_over: list[dict[str, str]]
    """The `recipe` of each faster route, and the `reason` why its files could have given wrong answers."""
    library: dict[str, Any] | None = None
    """What a C library is called, runs on and takes."""


def export_plan(plan_path: StrPath, folder: StrPath) -> ExportedPlan:
    """Write the first route whose limits its files can hold, and the settings to run it with."""
    plan, folder = read_plan(Path(plan_path).expanduser().absolute()), Path(folder).expanduser()
    winner, passed_over = plan.routes[0].recipe, list[dict[str, str]]()
    if winner.backend == native.NAME:
        reason = "it is compiled as it loads. Export it with --format c, or tune with --without native"
        passed_over.append({"recipe": winner.name, "reason": reason})
    elif not backend_of(winner).standalone:
        raise InputError(f"This plan's winner, '{winner.name}', runs only in Python. Open it with hotlap.load.")
    check_destination(folder)
    for route in _candidates(plan):
        try:
            return write_folder(plan, route, folder, passed_over, partial(write_route, plan, route))
        except Inexpressible as reason:
            passed_over.append({"recipe": route.recipe.name, "reason": str(reason)})
    raise InputError(
        f"This plan's winner, '{winner.name}', needs hotlap, because {passed_over[0]['reason']}. "
        "Open it with hotlap.load."
    )


def write_folder(
    plan: Plan, route: Route, folder: Path, passed_over: list[dict[str, str]], write: Callable[[Path], dict[str, Any]]
) -> ExportedPlan:
    """`write` fills a scratch folder, and returns the settings that are its own."""
    with replacing_folder(folder.resolve(), plan.readers) as scratch:
        settings = write(scratch)
        settings["preprocessing"] = sorted(plan.preprocessing.write(scratch)) if plan.preprocessing else []
        files = sorted(path.relative_to(scratch).as_posix() for path in scratch.rglob("*") if path.is_file())
        settings |= {"files": files}
        if sources := {name: file_digest(scratch / name) for name in files if name.endswith((".c", ".h"))}:
            settings["sources"] = sources  # which a user may edit
        write_json(scratch / SETTINGS, {**_describe(plan, route, passed_over), **settings})
        check_destination(folder)  # again, since writing can take a minute
    paths = [folder / name for name in (*files, SETTINGS)]
    return ExportedPlan(paths, route.recipe.name, passed_over, settings.get("library"))


def _candidates(plan: Plan) -> list[Route]:
    """A module's last route is eager mode, for which its ONNX export stands in as it was checked."""
    exports = [Route(UNOPTIMIZED, file) for file in plan.extra.get("stand_ins", ()) if file.endswith(".onnx")]
    return [route for route in plan.routes if backend_of(route.recipe).standalone] + exports


def _describe(plan: Plan, route: Route, passed_over: list[dict[str, str]]) -> dict[str, Any]:
    evidence = {key: plan.report.get(key) for key in ("speedup", "speedup_interval", "error", "tolerance")}
    if passed_over:  # those figures are the winner's
        evidence |= dict.fromkeys(("speedup", "speedup_interval", "error"))
    bounds = {name: [max(low, -sys.float_info.max), *rest] for name, (low, *rest) in route.bounds.items()}  # as JSON
    return {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "recipe": route.recipe.name,
        "passed_over": passed_over,
        **{part: specs for part, specs in plan.signature.to_json().items() if part != "defaults"},
        "checked_for": {
            "fixed_shapes": route.buckets,
            "sizes": route.sizes,
            "shortest": route.shortest,
            "longest": route.longest,
            "same_size": route.same_size,
            "value_bounds": bounds,
            "column_bounds": route.columns,
        },
        "metadata": asdict(source_facts(plan).metadata),
        "evidence": evidence,
        "machine": plan.machine,
    }


def check_destination(folder: Path) -> None:
    """It may hold only an earlier export, with nothing changed since."""
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    try:
        earlier = json.loads((folder / SETTINGS).read_bytes())
        own = {SETTINGS, *earlier["files"]} if earlier["format"] == FORMAT else set()
        digests = dict(earlier.get("sources", {}))
    except (OSError, ValueError, KeyError, TypeError):
        own, digests = set(), {}
    found = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    others = [
        name
        for name, path in found.items()
        if name not in own or (name in digests and digests[name] != file_digest(path))
    ]
    if others or not own:
        named = f"holds {quoted(sorted(others)[:3])}, which no export wrote as it is" if others else "is not an export"
        raise InputError(f"{folder} {named}, so it was left alone. Choose a new folder.")
