"""One route as files for its runtime, which raise for a call outside the route's limits."""

import shutil
from pathlib import Path, PurePosixPath
from typing import Any

from hotlap.backends.interface import Target
from hotlap.backends.registry import backend_of
from hotlap.plans.confinement import files_named_by
from hotlap.plans.export.arithmetic_limits import TOLD_APART, require_full_int8, require_precision
from hotlap.plans.export.graph_limits import limit_shapes, limit_values
from hotlap.plans.export.refusals import Inexpressible, Refusals
from hotlap.plans.metadata import source_facts, source_file, write_into
from hotlap.plans.plan import Plan
from hotlap.plans.route import Route
from hotlap.rewrites import graphs
from hotlap.system.runtimes import import_runtime

Settings = dict[str, Any]


def _add_limits(graph: Refusals, plan: Plan, route: Route, runtime: str) -> None:
    limit_shapes(graph, route, plan.extra.get("interface"))
    limit_values(graph, route, plan.finite_inputs)
    if any(step.get("narrow") is False for step in route.recipe.rewrites):
        require_full_int8(graph, runtime)


def write_route(plan: Plan, route: Route, folder: Path) -> Settings:
    """Write the files of a route whose backend can run with no hotlap. Returns the settings to run them with."""
    shapes = {name: tuple(shape) for name, shape in route.buckets[0].items()} if route.buckets else None
    standalone = backend_of(route.recipe).standalone
    assert standalone
    form = standalone(Target(plan.folder / route.model, plan.signature, shapes), route.recipe)
    model = _WRITERS[form.runtime](plan, route, folder, form.settings)
    for name, content in form.files.items():
        (folder / name).write_bytes(content)
    return {"runtime": form.runtime, "model": model, **form.settings}


def _write_program(plan: Plan, route: Route, folder: Path, settings: Settings) -> str:
    """Its runtime refuses every other shape by itself."""
    if route.guarded_inputs or route.checks:
        raise Inexpressible("it was checked only for values like the samples', and a .pte cannot refuse others")
    return shutil.copyfile(plan.checked_path(route.model), folder / "model.pte").name


def _write_ir(plan: Plan, route: Route, folder: Path, settings: Settings) -> str:
    properties = settings["properties"]
    if settings["device"] == "NPU" and (route.guarded_inputs or route.checks):
        raise Inexpressible("it was checked only for values like the samples', and an NPU cannot refuse others")
    ov, graph = import_runtime("openvino"), Refusals(plan.signature)
    _add_limits(graph, plan, route, "openvino")
    if (precision := properties.get("INFERENCE_PRECISION_HINT")) in TOLD_APART:
        require_precision(graph, precision)
    model = ov.Core().read_model(str(plan.checked_path(route.model)))
    if graph:
        model = graph.join_openvino(ov, model, in_half=precision != "f32")
    if route.buckets:
        model.reshape(_fixed_axes(model, route))
    if group := properties.get("DYNAMIC_QUANTIZATION_GROUP_SIZE"):
        model.set_rt_info(group, ["runtime_options", "DYNAMIC_QUANTIZATION_GROUP_SIZE"])
    for key, value in source_facts(plan).metadata.custom_metadata_map.items():
        model.set_rt_info(value, ["framework", key])  # where OpenVINO puts an ONNX file's
    ov.save_model(model, str(folder / "model.xml"), compress_to_fp16=False)
    return "model.xml"


def _fixed_axes(model: Any, route: Route) -> dict[int, Any]:
    """An axis that may have only one size was checked in a build for that size, and never as a dynamic one."""
    shapes = {}
    for index, port in enumerate(model.inputs):
        if axes := next((route.sizes[name] for name in port.get_names() if name in route.sizes), None):
            declared = port.get_partial_shape()
            shapes[index] = [
                only[0] if only and len(only) == 1 else declared[at] if declared.rank.is_static else -1
                for at, only in enumerate(axes)
            ]
    return shapes


def _write_onnx(plan: Plan, route: Route, folder: Path, settings: Settings) -> str:
    main, home = plan.checked_path(route.model), PurePosixPath(route.model).parent
    model = graphs.skeleton(main)
    graph = Refusals.for_onnx(model, plan.signature)
    _add_limits(graph, plan, route, "onnxruntime")
    for name in map(PurePosixPath, [route.model, *files_named_by(main, route.model)]):
        copy = folder / name.relative_to(home)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(main.parent / name.relative_to(home), copy)
    if graph:
        graph.join_onnx(model)
    if graph or route.model != source_file(plan):
        write_into(model, source_facts(plan).metadata)
        (folder / main.name).write_bytes(model.SerializeToString())
    return main.name


_WRITERS = {"onnxruntime": _write_onnx, "openvino": _write_ir, "executorch": _write_program}
