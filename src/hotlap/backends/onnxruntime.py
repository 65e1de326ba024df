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
    profiled_runs,
    recipe_session,
    session_run,
    session_settings,
)
from hotlap.backends.precision_modes import int8_modes
from hotlap.backends.providers.provider import CPU_PROVIDER
from hotlap.backends.providers.runners import blaming_the_device, one_at_a_time
from hotlap.backends.providers.selection import Fallback, log_once
from hotlap.backends.providers.table import CPU, provider_named
from hotlap.backends.recipe import Recipe, Step
from hotlap.backends.session_request import SessionRequest
from hotlap.backends.threads import caller_counts, thread_variations
from hotlap.errors import DeviceError, InputError
from hotlap.measure.timing import repeat
from hotlap.model.samples import batch_axis
from hotlap.model.signature import Feed
from hotlap.system import forks
from hotlap.system.runtimes import import_runtime

NAME = "onnxruntime"
BASELINE = Recipe("ort default", NAME)
UNOPTIMIZED = Recipe("ort, optimisation off", NAME, options={"optimize": False}, promise=0)
NOT_INSTALLED = "it is not installed"

is_faithful, takes_threads, packages = True, True, ["onnxruntime"]
mixable_rewrites = {"int8": "int8", "ort_static": "int8"}  # its layers suffer much as ours do
option_types = {"threads?": int, **dict.fromkeys(("optimize?", "arena?", "spin?", "prepack?"), bool)}


def build(target: Target, recipe: Recipe) -> Runner:
    asked = target.request.session
    if asked and (asked.providers or asked.has_providers):
        return _on_listed_providers(target, recipe, asked)
    session = recipe_session(target, recipe.options)
    return Runner(session_run(session, target.signature), session=session)


def _on_listed_providers(target: Target, recipe: Recipe, asked: SessionRequest) -> Runner:
    """As in ONNX Runtime, each takes the nodes that it can. Unlike there, the CPU stands in only where allowed."""
    available, listed = import_runtime("onnxruntime").get_available_providers(), asked.providers or {}
    reasons = {name: NOT_INSTALLED for name in listed if name not in available}
    usable = {name: options for name, options in listed.items() if name in available}
    allows_cpu = CPU_PROVIDER in listed or asked.falls_back
    is_device = bool(usable.keys() - {CPU_PROVIDER}) or asked.has_providers
    if is_device and target.forked:
        raise forks.unusable_after_fork(next(iter(usable), "sess_options' provider"))
    try:
        session = recipe_session(target, recipe.options, usable if is_device else usable or None)
    except InputError as error:
        if not is_device:
            raise
        session = recipe_session(target, recipe.options)  # this raises if the model is at fault
        reasons |= {name: str(error).rstrip(".") for name in usable if name != CPU_PROVIDER}
        if not listed:
            raise DeviceError(f"The providers in sess_options failed. {error}") from error
    used = session.get_providers()
    reasons = {name: reasons.get(name, "ONNX Runtime could not start it") for name in listed if name not in used}
    if listed and len(reasons) == len(listed) and not allows_cpu:
        raise none_usable(reasons)
    first, run = provider_named(used[0]), session_run(session, target.signature)
    details: dict[str, Any] = {"device": _device_of(used[0]), "provider": first.name}
    details |= {"fallbacks": passed_over(reasons)} if reasons else {}
    if first is not CPU:
        run = blaming_the_device(one_at_a_time(run) if first.one_at_a_time else run, first.ort_name)
    return Runner(run, details, session=session)


def passed_over(reasons: dict[str, str]) -> list[dict[str, str]]:
    """Log why each of these providers is not used. Returns them as the report's fall-backs."""
    for name, reason in reasons.items():
        log_once(f"{name} is not used: {reason}.")
    return [vars(Fallback(_device_of(name), provider_named(name).name, reason)) for name, reason in reasons.items()]


def none_usable(reasons: dict[str, str]) -> DeviceError:
    causes = "; ".join(f"{name}: {reason}" for name, reason in reasons.items())
    advice = "" if CPU_PROVIDER in reasons else f" To allow the CPU, add {CPU_PROVIDER} to providers."
    return DeviceError(f"Cannot use {causes}.{advice}")


def _device_of(provider: str) -> str:
    """The kind of chip that a provider is mainly for."""
    return provider_named(provider).drives[0].partition("/")[2]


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
