"""Candidates for a loaded model, and for one ONNX file with one recipe."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from hotlap.backends.interface import Target
from hotlap.backends.onnxruntime import UNOPTIMIZED
from hotlap.backends.recipe import Recipe
from hotlap.backends.registry import backend_of
from hotlap.backends.request import DeviceRequest
from hotlap.executors.candidate import Candidate
from hotlap.model.signature import Feed, Signature, shapes_of
from hotlap.plans.model import Model
from hotlap.plans.route import Route


def device_facts(report: Mapping[str, Any]) -> dict[str, Any]:
    """The part of a model's report that says where it runs, for a command's JSON."""
    keys = ("provider", "options", "lower_precision", "memory_limit_bytes", "compile_cache", "placement")
    return {
        "device": report["device"],
        **{key: report.get(key) for key in keys},
        **{key: report.get(key, []) for key in ("fallbacks", "device_notes")},
    }


@dataclass(frozen=True)
class Build:
    """An ONNX file and how it is run."""

    path: Path
    recipe: Recipe


def candidate_of(model: Model) -> Candidate:
    plan = model._router.plan
    details = {
        "device": model.report["device"],
        "device_facts": device_facts(model.report),
        "recipe": plan.routes[0].recipe.name,
        "notes": model.report.get("device_notes", []),
        "output_names": plan.signature.output_names,
        "routes": [(route, plan.folder / route.model) for route in plan.routes],
    }
    return Candidate(partial(model.run, None), model._timed_call, details)


def open_build(build: Build, signature: Signature, request: DeviceRequest, feed: Feed | None = None) -> Candidate:
    recipe, names = build.recipe, signature.output_names
    target = Target(build.path, signature, shapes_of(feed) if feed and recipe.fixed_shapes else None, request)
    run = backend_of(recipe).build(target, recipe).run
    routes = [(Route(recipe, build.path.name), build.path)]
    details = {"device": recipe.device, "recipe": recipe.name, "output_names": names, "routes": routes}
    return Candidate(lambda feed: run(names, feed, None), lambda feed: (run, (names, feed, None)), details)


def open_unoptimized(path: Path, signature: Signature) -> Candidate:
    """The reference for an ONNX file."""
    return open_build(Build(path, UNOPTIMIZED), signature, DeviceRequest("cpu"))
