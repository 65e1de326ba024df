"""ONNX Runtime on the CPU. It computes in the types that the graph names, so precision is set by rewrites alone."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from hotlap.backends.interface import (
    Code,
    LayerGroup,
    ModeCosts,
    OperatorTimes,
    Runner,
    Scene,
    Standalone,
    StoredRoute,
    Target,
)
from hotlap.backends.onnxruntime_session import (
    cpu_session,
    profiled_runs,
    session_options,
    session_run,
    session_settings,
)
from hotlap.backends.precision_modes import int8_modes
from hotlap.backends.recipe import Recipe, Step
from hotlap.backends.threads import caller_counts, thread_variations
from hotlap.measure.timing import repeat
from hotlap.model.samples import batch_axis
from hotlap.model.signature import Feed

NAME = "onnxruntime"
BASELINE = Recipe("ort default", NAME)
UNOPTIMIZED = Recipe("ort, optimisation off", NAME, options={"optimize": False}, promise=0)

is_faithful, packages = True, ["onnxruntime"]
mixable_rewrites = {"int8": "int8", "ort_static": "int8"}  # its layers suffer much as ours do
option_types = {"threads?": int, **dict.fromkeys(("optimize?", "arena?", "spin?", "prepack?"), bool)}


def build(target: Target, recipe: Recipe) -> Runner:
    return Runner(session_run(cpu_session(target, session_options(target, recipe.options)), target.signature))


def code_in(recipe: Recipe, stored: StoredRoute, given: Collection[str]) -> list[Code]:
    return []  # the CPU provider refuses a graph that has compiled nodes


def standalone(target: Target, recipe: Recipe) -> Standalone:
    settings = {"device": recipe.device, "provider": "cpu", "provider_options": {}}
    return Standalone("onnxruntime", settings | session_settings(target, recipe.options))


def profile(target: Target, recipe: Recipe, feed: Feed) -> OperatorTimes:
    runs = profiled_runs(target, recipe.options, feed, repeat)
    return [[(event["args"]["op_name"], event["dur"]) for event in events] for events in runs]


def mode_costs(group: LayerGroup, step: Step) -> ModeCosts:
    if step["name"] == "ort_static":
        return int8_modes(group, step["narrow"], rows=False)
    return int8_modes(group, step["narrow"]) if group.kind == "linear" else {}


def propose(scene: Scene) -> list[Recipe]:
    if not scene.request.allows_cpu:
        return []
    survey, cpu = scene.survey, scene.cpu
    # Waking other threads takes longer than a tiny model does, so this is what most often wins for one.
    recipes = [replace(each, promise=6) for each in thread_variations(BASELINE, scene)[-1:] if scene.is_brief]
    if not survey.rewritable:
        return recipes
    tidy = survey.exact_rewrites
    fusing: list[Step] = [{"name": "attention_op"}] if survey.has_plain_attention else []
    fixed = scene.fixes_shapes and not scene.is_brief and scene.goal != "memory"

    def add(name: str, steps: list[Step], promise: float, **fields: Any) -> None:
        recipes.append(Recipe(name, NAME, rewrites=[*tidy, *steps], fixed_shapes=fixed, promise=promise, **fields))

    def int8(name: str, step: Step, promise: float, calibrated: bool = True) -> None:
        after = [] if step["name"] == "ort_static" else fusing  # that one quantises the attention too
        add(f"ort {name}", [step, *after], promise, lossy=True, calibrated=calibrated)

    if fusing:
        add("ort, transformer fusions", fusing, 5)
    add(f"ort, {survey.exact_label}", [], 5 if len(tidy) > 1 and not fusing else 1.05)
    if not scene.may_lose_precision:
        return recipes
    narrow = not cpu.has_int8_dot_product
    if survey.share("linear", "nested", "gru") > 0.1:
        few_rows, fitted = survey.memory_bound, scene.may_calibrate and survey.share("linear") > 0.5
        if few_rows or survey.share("nested", "gru"):
            blocks: Step = {"name": "int8_dynamic", "narrow": narrow, "blocks": True}
            int8("dynamic int8 in blocks", blocks, 3.2, calibrated=False)
        rows: Step = {"name": "int8_dynamic", "narrow": narrow, "blocks": False}
        int8("dynamic int8", rows, 1.5 if fitted else 2.4, calibrated=False)
        # Scaling each row takes six more operators a layer, which shows in a short call.
        if (few_rows or scene.is_brief) and _takes_one_row(scene) and not scene.is_strict:
            int8("dynamic int8, one scale", {**rows, "whole": True}, 2.45, calibrated=False)
    if survey.share("lstm") > 0.1:
        lstm: Step = {"name": "int8_lstm", "narrow": narrow, "calibrate": scene.may_calibrate}
        linear = [{"name": "int8_dynamic", "narrow": narrow, "blocks": survey.memory_bound}]
        steps = [lstm, *linear] if survey.share("linear") > 0.3 else [lstm]
        add("ort int8 LSTM", [*steps, *fusing], 2.6, lossy=True, calibrated=scene.may_calibrate)
        if cpu.cores > 1:  # an int8 step is often too short to share out, and then only this one wins
            recipes.append(recipes[-1].varied("1 thread", {"threads": 1}))
    if scene.may_calibrate and survey.share("conv") > 0.3:
        int8("static int8", {"name": "ort_static", "narrow": narrow}, 1.4)
    if scene.may_calibrate and survey.share("linear") > 0.1:
        int8("fitted int8", survey.fitted_int8(NAME, narrow), 2.5)
    return recipes


def _takes_one_row(scene: Scene) -> bool:
    """Whether the batch is fixed at one, so that no row can spoil another's scale."""
    batched = [spec for spec in scene.signature.inputs if spec.shape is None or spec.shape]
    return bool(batched) and all(spec.shape and spec.shape[batch_axis(spec)] == 1 for spec in batched)


def vary(recipe: Recipe, scene: Scene) -> list[Recipe]:
    variations = thread_variations(recipe, scene)
    if scene.goal == "throughput" and recipe.callers == 1:
        variations += [
            recipe.varied(f"{callers} callers", {"threads": scene.cpu.cores // callers}, callers=callers)
            for callers in caller_counts(scene)
        ]
    if scene.fixes_shapes and not recipe.fixed_shapes:
        variations.insert(0, recipe.varied("fixed shapes", fixed_shapes=True))
    if "spin" not in recipe.options and recipe.options.get("threads", scene.cpu.cores) > 1:
        variations.append(recipe.varied("no spinning", {"spin": False}))
    if scene.goal == "memory":
        savings = {"arena": "no arena", "prepack": "no prepacking"}
        variations += [
            recipe.varied(label, {key: False}) for key, label in savings.items() if key not in recipe.options
        ]
    return variations
