"""OpenVINO on the CPU."""

import queue
from collections.abc import Collection
from typing import Any

import numpy as np

from hotlap.backends.interface import (
    Code,
    LayerGroup,
    ModeCosts,
    OperatorTimes,
    Run,
    Runner,
    Scene,
    Standalone,
    StoredRoute,
    Target,
)
from hotlap.backends.openvino_operators import unproven
from hotlap.backends.precision_modes import half_modes, int8_modes
from hotlap.backends.providers.intel import FOR_ANY_SHAPE
from hotlap.backends.recipe import Recipe, Step
from hotlap.backends.request import DeviceRequest
from hotlap.backends.threads import caller_counts, thread_count, thread_variations
from hotlap.errors import DeviceError
from hotlap.hardware.cpu import physical_cores
from hotlap.measure.timing import repeat
from hotlap.model.signature import Feed, Signature
from hotlap.system import forks
from hotlap.system.runtimes import import_runtime, installed_version

NAME = "openvino"
_HALF_NAMES = {"bf16": "bf16", "f16": "fp16"}

takes_threads, packages, mixable_rewrites = True, ["openvino"], {"int8": "int8", "half": "half"}
option_types = {"precision?": str, **dict.fromkeys(("threads?", "streams?", "group?"), int)}


def properties(recipe: Recipe, request: DeviceRequest | None = None) -> dict[str, str]:
    """Options: precision, group (of activations quantised together), threads and streams."""
    options = recipe.options
    threads = thread_count(options, request)
    return {
        # The defaults would be bf16 or fp16 where the CPU has it, and int8 activations beside any int8 weights.
        "INFERENCE_PRECISION_HINT": options.get("precision", "f32"),
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": str(options.get("group", 0)),
        "INFERENCE_NUM_THREADS": str(threads),
        "NUM_STREAMS": str(min(options.get("streams", 1), threads)),
        "ENABLE_HYPER_THREADING": "YES" if threads > physical_cores() else "NO",
        "ENABLE_CPU_PINNING": "NO",  # pinning would move the caller's thread
    }


def build(target: Target, recipe: Recipe) -> Runner:
    def compiled() -> Runner:
        return Runner(compiled_run(_compile(target, properties(recipe, target.request)), target.signature))

    return forks.watched_for_lost_threads(compiled)


def _compile(target: Target, settings: dict[str, str]) -> Any:
    core = import_runtime("openvino").Core()
    model = core.read_model(str(target.path))
    if target.shapes:
        names = _input_names(model, target.signature)
        model.reshape({index: list(target.shapes[name]) for index, name in enumerate(names)})
    return core.compile_model(model, "CPU", settings | (FOR_ANY_SHAPE if model.is_dynamic() else {}))


def compiled_run(compiled: Any, signature: Signature) -> Run:
    inputs = _input_names(compiled, signature)
    if len(compiled.outputs) != len(signature.outputs):
        raise RuntimeError(f"OpenVINO gives {len(compiled.outputs)} outputs for {len(signature.outputs)}")
    outputs = {spec.name: (index, spec.dtype) for index, spec in enumerate(signature.outputs)}
    # One request serves one caller at a time: sharing it gives wrong answers with no error.
    # All are made now, because making one reads the graph's memory unlocked while a running one may reshape it.
    idle = [
        compiled.create_infer_request() for _ in range(2 * compiled.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS"))
    ]
    turns: queue.SimpleQueue[None] = queue.SimpleQueue()  # a semaphore, and cheaper than threading's
    for _ in idle:
        turns.put(None)

    def run(names: list[str], feed: Feed, _: Any) -> list[Any]:
        turns.get()
        request = idle.pop()
        try:
            results = request.infer([feed[name] for name in inputs], share_outputs=True).to_tuple()
            # Copies, because the request's next call overwrites its buffers.
            return [np.array(results[outputs[name][0]], outputs[name][1]) for name in names]
        finally:
            idle.append(request)
            turns.put(None)

    return run


def _input_names(model: Any, signature: Signature) -> list[str]:
    """OpenVINO drops unused inputs, and a port may carry several names."""
    return [next(name for name in signature.input_names if name in port.get_names()) for port in model.inputs]


def code_in(recipe: Recipe, stored: StoredRoute, given: Collection[str]) -> list[Code]:
    return []  # it refuses a graph that has compiled nodes


def standalone(target: Target, recipe: Recipe) -> Standalone:
    settings = properties(recipe) | (FOR_ANY_SHAPE if target.signature.is_dynamic else {})
    return Standalone("openvino", {"device": "CPU", "properties": settings})


def profile(target: Target, recipe: Recipe, feed: Feed) -> OperatorTimes:
    compiled = _compile(target, {**properties(recipe), "PERF_COUNT": "YES"})
    request, inputs = compiled.create_infer_request(), _input_names(compiled, target.signature)

    def run() -> list[tuple[str, float]]:
        request.infer([feed[name] for name in inputs])
        ran = [node for node in request.profiling_info if node.status.name == "EXECUTED"]
        return [(node.node_type, node.real_time.total_seconds() * 1e6) for node in ran]

    return repeat(run)


def mode_costs(group: LayerGroup, step: Step) -> ModeCosts:
    return half_modes(group) if step["name"] == "half" else int8_modes(group, step["narrow"], groups=not step["narrow"])


def refusal(recipe: Recipe, scene: Scene) -> str | None:
    if installed_version("openvino") is None:
        raise DeviceError("openvino is not installed. Try: pip install openvino")
    return unproven(scene.survey)


def propose(scene: Scene) -> list[Recipe]:
    specs = scene.signature.inputs + scene.signature.outputs
    plain_tensors = all(spec.type.startswith("tensor") and spec.dtype.kind in "fiub" for spec in specs)
    if not scene.request.allows_cpu or not plain_tensors:
        return []
    survey, cpu, recipes = scene.survey, scene.cpu, []
    fixed = scene.fixes_shapes

    def add(name: str, promise: float, step: Step | None = None, **fields: Any) -> None:
        steps = [*survey.exact_rewrites, *([step] if step else [])]
        recipes.append(Recipe(f"openvino {name}", NAME, rewrites=steps, fixed_shapes=fixed, promise=promise, **fields))

    add("fp32", 4)  # early: it is the speed that lower precisions must beat
    shapes_known = fixed or not scene.signature.is_dynamic
    if survey.share("linear") > 0.3 and cpu.is_x86 and shapes_known and not scene.is_brief:
        add("fp32 as convolutions", 3.3 if scene.is_strict else 1.15, {"name": "pointwise"})
    if not scene.may_lose_precision or not survey.rewritable:
        return recipes
    narrow, whole_graph = not cpu.has_int8_dot_product, not survey.has_protected_floats
    for precision in cpu.half_precisions if whole_graph else ():
        half: Step = {"name": "half", "precision": precision}
        # fp16 is safe only within the ranges that were seen; bf16 has fp32's.
        add(
            _HALF_NAMES[precision],
            3.5 if scene.is_strict else 2.2,
            half,
            options={"precision": precision},
            lossy=True,
            calibrated=precision == "f16",
        )
    if survey.share("linear") > 0.3 and whole_graph:
        # Activations become int8 only where the CPU has a dot product for them; elsewhere only memory is saved.
        promise = 3.1 if survey.memory_bound and not scene.is_brief else 1.0 if narrow else 1.9
        for group in (32,) if narrow else (128, 32):
            add(f"int8 groups of {group}", promise, {"name": "int8_weights"}, options={"group": group}, lossy=True)
    if scene.may_calibrate and survey.share("linear", "conv") > 0.3:
        # Groups reach only layers with int8 weights and float inputs, which the source may have too.
        fitted = {"options": {"group": 32 if whole_graph else 0}, "lossy": True, "calibrated": True}
        add("fitted int8", 3, survey.fitted_int8(NAME, narrow), **fitted)
        if survey.has_residual_convolutions and whole_graph:
            add("fitted int8 with residuals", 2.9, survey.fitted_int8(NAME, narrow, residuals=True), **fitted)
        if not narrow and survey.share("linear") > 0.3 and whole_graph:
            add("fitted int8 groups", 2.1, survey.fitted_int8(NAME, narrow, default="groups"), **fitted)
    return recipes


def vary(recipe: Recipe, scene: Scene) -> list[Recipe]:
    """Pinning threads, joining attention's three products and switching its fusion off gain nothing with AVX2."""
    variations = thread_variations(recipe, scene)
    may_lower = recipe.lossy and not scene.survey.has_protected_floats and "precision" not in recipe.options
    if may_lower and "bf16" in scene.cpu.half_precisions:
        variations.insert(0, recipe.varied("bf16 elsewhere", {"precision": "bf16"}))
    if scene.goal == "throughput" and recipe.callers == 1:
        variations += [
            recipe.varied(f"{streams} streams", {"streams": streams, "threads": scene.cpu.cores}, callers=streams)
            for streams in caller_counts(scene)
        ]
    return variations
