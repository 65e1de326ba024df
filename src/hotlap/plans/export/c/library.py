"""`hotlap export PLAN --format c`."""

import re
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from hotlap.errors import CheckError, InputError, brief
from hotlap.model.signature import CHECKS_OUTPUT, Feed
from hotlap.native.codegen import jit
from hotlap.native.threads import WORKSPACE_HEADER
from hotlap.plans import probes
from hotlap.plans.export.c.calling import BAD_VALUES, Library
from hotlap.plans.export.c.layout import Layout
from hotlap.plans.export.c.limits import Limits
from hotlap.plans.export.c.program import Program, source_route, whole_route
from hotlap.plans.export.c.sources import C_TYPES, MOST_AXES, Sources, packaged
from hotlap.plans.export.c.toolchain import find_compiler, instruction_set
from hotlap.plans.export.folder import ExportedPlan, check_destination, write_folder
from hotlap.plans.model import Model
from hotlap.plans.plan import Plan, read_plan
from hotlap.plans.route import Route
from hotlap.system.settings import StrPath

_SPLIT_ROWS = 67
"""No schedule is laid out for so many."""


def export_library(
    plan_path: StrPath, folder: StrPath, cpu: str | None = None, name: str | None = None, shapes: Sequence[str] = ()
) -> ExportedPlan:
    """Write a plan's winner as a shared library, with its header, its weights and an example."""
    plan, folder = read_plan(Path(plan_path).expanduser().absolute()), Path(folder).expanduser()
    if name is None:  # with no prefix, m.lap would make libm
        name = "hotlap_" + (re.sub(r"[^A-Za-z0-9]+", "_", plan.folder.resolve().stem).strip("_")[:50] or "model")
    elif not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", name):
        raise InputError(f"--name takes a C identifier of up to 64 characters that starts with a letter, not {name!r}.")
    target, route = instruction_set(cpu), whole_route(plan)
    _require_plain_tensors(plan)
    check_destination(folder)
    compiler, program = find_compiler(target), Program(plan, route, target)
    notes = _recheck(plan, route, program)
    layout = Layout(plan, route, program, shapes)
    limits = [Limits.of(plan, route, spec, layout.space.form(spec.name)) for spec in plan.signature.inputs]
    _require_c_types(layout)
    sources = Sources(name, route, layout, limits, compiler)

    def write(scratch: Path) -> dict[str, Any]:
        library, example = scratch / compiler.library_name(name), _example_values(sources)
        _build(sources, library)
        (scratch / "example.c").write_text(sources.example(example), encoding="utf-8")
        unchecked = _check(sources, library, plan)
        notes.extend([*layout.notes, *[f"The library was not run here, as {unchecked}."] * bool(unchecked)])
        about: dict[str, Any] = {"name": name, "cpu": target.name, "system": compiler.triple, "shapes": layout.shapes}
        about |= {"labels": program.labels, "build": sources.build_command(), "checked": not unchecked, "notes": notes}
        return {"runtime": "c", "model": library.name, "library": about}

    return write_folder(plan, route, folder, [], write)


def _require_plain_tensors(plan: Plan) -> None:
    if not plan.signature.inputs:
        raise InputError("A C library needs a model that has inputs.")
    for spec in plan.signature.inputs:
        if not spec.type.startswith("tensor(") or spec.dtype.name not in C_TYPES:
            raise InputError(f"A C library takes plain tensors of numbers, and '{spec.name}' is {spec.type}.")


def _require_c_types(layout: Layout) -> None:
    shapes = [*layout.space.shapes(layout.example).values()]
    shapes += [shape for laid in layout.image.schedules.values() for shape in laid.outputs]
    if max(map(len, shapes)) > MOST_AXES:
        raise InputError(f"A C library's inputs and outputs have {MOST_AXES} axes at most.")
    # runtime.c has room for one float.
    if layout.program.outputs[-1] == CHECKS_OUTPUT and (
        layout.output_types[-1] != "float32" or any(laid.outputs[-1] for laid in layout.image.schedules.values())
    ):
        raise InputError("The plan's own checks do not give one number.")


def _recheck(plan: Plan, route: Route, program: Program) -> list[str]:
    """Another instruction set may round weights otherwise, so it takes the probes, as it would to load the plan."""
    target, source = program.target.name, source_route(plan)
    if target == plan.report.get("instructions") or not program.runs_here:
        return []
    if not source or program.probe_error is None:
        return [f"The plan has no probes, so its error with {target} was not measured."]

    def build(alone: Plan) -> Any:
        if alone.routes[0].model != route.model:
            return Model._from_plan(alone)
        return SimpleNamespace(run=lambda _, feed: program.answers(feed, plan.signature.output_names))

    both = replace(plan, kind="onnx", routes=[route, source])
    if failure := probes.failure_here(both, route, program.probe_error, build):
        raise CheckError(f"'{route.recipe.name}' fails with {target}, because {failure}. Tune on such a CPU.")
    return []


def _build(sources: Sources, library: Path) -> None:
    name, image, target = sources.name, sources.layout.image, sources.layout.program.target
    header = library.with_name(f"{name}.h")
    header.write_text(sources.header(), encoding="utf-8")
    numbers = image.write(library.with_name(f"{name}.weights"), len(sources.layout.program.signature.outputs))
    with tempfile.TemporaryDirectory(prefix="hotlap-") as scratch:
        runtime, kernels = Path(scratch, "runtime.c"), Path(scratch, "kernels.o")
        runtime.write_text(packaged("runtime.c"), encoding="utf-8")
        shutil.copyfile(header, runtime.with_name("public.h"))
        runtime.with_name("model.h").write_text(sources.model(numbers), encoding="utf-8")
        kernels.write_bytes(jit.object_file(target, sources.compiler.triple, [*image.kernels], f"{name}_code"))
        sources.compiler.link(runtime, kernels, library)


def _repeated(values: list[np.ndarray], sources: Sources) -> Feed:
    shapes = sources.layout.space.shapes(sources.layout.example)
    return {name: np.resize(each, shape) for each, (name, shape) in zip(values, shapes.items(), strict=True)}


def _example_values(sources: Sources) -> list[np.ndarray]:
    """Ones make a mask that hides nothing, but may lie outside a table."""
    ones, zeros = ([limits.example(usual) for limits in sources.limits] for usual in (1, 0))
    return ones if sources.layout.program.answers(_repeated(ones, sources)) else zeros


def _check(sources: Sources, path: Path, plan: Plan) -> str | None:
    """It must answer and refuse as Python does. Returns why that could not be shown."""
    layout, program = sources.layout, sources.layout.program
    if not program.runs_here:
        return f"this CPU lacks {program.target.name}"
    try:
        library = Library(path.resolve(), sources.name, len(plan.signature.outputs))
    except OSError as error:
        return f"this system cannot load it ({brief(error)})"
    smallest = min(layout.image.schedules)
    tried = {smallest, layout.example}
    if layout.output_axes and layout.space.axes[-1].takes(_SPLIT_ROWS):
        is_small = layout.image.schedules[smallest].workspace_bytes < WORKSPACE_HEADER + (1 << 20)
        tried.add((*smallest[:-1], _SPLIT_ROWS if is_small else 3))
    feeds = [program.feed(layout.space.shapes(sizes)) for sizes in tried]
    answered = False
    with closing(library):
        for feed in [*feeds, _repeated(_example_values(sources), sources)]:
            expected = None if sources.route.out_of_bounds(feed) else program.answers(feed)
            actual = library.answers([*feed.values()])
            if program.differ(expected, actual) if expected and actual else expected or library.status != BAD_VALUES:
                raise CheckError(
                    f"The library's answers differ from Python's (status {library.status}), so it was not written."
                )
            answered |= bool(actual)
    return None if answered else "it refuses every generated input"
