"""One route as files for its runtime, which raise for a call outside the route's limits."""

import base64
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from hotlap.backends import openvino
from hotlap.backends.interface import Target
from hotlap.backends.onnxruntime_session import session_settings
from hotlap.backends.providers import intel
from hotlap.backends.providers.standalone import standalone_setup
from hotlap.backends.providers.table import OPENVINO_NATIVE
from hotlap.backends.recipe import Recipe
from hotlap.plans.export.arithmetic_limits import TOLD_APART, require_full_int8, require_precision
from hotlap.plans.export.graph_limits import limit_shapes, limit_values
from hotlap.plans.export.refusals import Inexpressible, Refusals
from hotlap.plans.plan import Plan
from hotlap.plans.route import Route
from hotlap.rewrites import graphs
from hotlap.system.runtimes import import_runtime

Settings = dict[str, Any]


def _add_limits(graph: Refusals, plan: Plan, route: Route, runtime: str) -> None:
    limit_shapes(graph, route, plan.extra.get("interface"))
    largest = float(np.finfo(np.float32).max)
    finite = {name: [-largest, largest, 0.0] for name in plan.finite_inputs}
    limit_values(graph, replace(route, bounds=finite | route.bounds))
    if any(step.get("narrow") is False for step in route.recipe.rewrites):
        require_full_int8(graph, runtime)


def _write_program(plan: Plan, route: Route, folder: Path) -> Settings:
    """Its runtime refuses every other shape by itself."""
    if route.guarded_inputs or route.checks:
        raise Inexpressible("it was checked only for values like the samples', and a .pte cannot refuse others")
    shutil.copyfile(plan.checked_path(route.model), folder / "model.pte")
    return {"runtime": "executorch", "model": "model.pte", "device": route.recipe.device}


def _write_for_openvino_cpu(plan: Plan, route: Route, folder: Path) -> Settings:
    return _write_ir(plan, route, folder, "CPU", openvino.properties(route.recipe))


def _write_ir(plan: Plan, route: Route, folder: Path, device: str, properties: dict[str, str]) -> Settings:
    if device == "NPU" and (route.guarded_inputs or route.checks):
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
    ov.save_model(model, str(folder / "model.xml"), compress_to_fp16=False)
    return {"runtime": "openvino", "model": "model.xml", "device": device, "properties": properties}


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


def _write_onnx(plan: Plan, route: Route, folder: Path) -> Settings:
    main, home = plan.checked_path(route.model), PurePosixPath(route.model).parent
    model = graphs.skeleton(main)
    graph = Refusals.for_onnx(model, plan.signature)
    _add_limits(graph, plan, route, "onnxruntime")
    for name in map(PurePosixPath, plan.files):
        if name.is_relative_to(home) and name.suffix != ".pt2":
            copy = folder / name.relative_to(home)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(main.parent / name.relative_to(home), copy)
    if graph:
        graph.join_onnx(model)
        (folder / main.name).write_bytes(model.SerializeToString())
    shapes = {name: tuple(shape) for name, shape in route.buckets[0].items()} if route.buckets else None
    return {
        "runtime": "onnxruntime",
        "model": main.name,
        "device": route.recipe.device,
        "provider": "cpu",
        "provider_options": {},
        **session_settings(Target(main, plan.signature, shapes), route.recipe.options),
    }


def _write_for_provider(plan: Plan, route: Route, folder: Path) -> Settings:
    provider, setup = standalone_setup(route.recipe)
    if provider is OPENVINO_NATIVE:
        device = setup.options["device_type"]
        defaults = openvino.properties(Recipe("", openvino.NAME)) if device == "CPU" else {}
        return _write_ir(plan, route, folder, device, {**defaults, **intel.properties(setup)})
    settings = _write_onnx(plan, route, folder)
    for key, (name, content) in route.recipe.options.get("files", {}).items():
        setup.options[key] = Path(f"{provider.name}-{Path(name).name}").name
        (folder / setup.options[key]).write_bytes(base64.b64decode(content))
    entries = {**settings["config_entries"], **setup.session_config}
    return {**settings, "provider": provider.name, "provider_options": setup.options, "config_entries": entries}


WRITERS: dict[str, Callable[[Plan, Route, Path], Settings]] = {
    "onnxruntime": _write_onnx,
    "openvino": _write_for_openvino_cpu,
    "providers": _write_for_provider,
    "executorch": _write_program,
}
