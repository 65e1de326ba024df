"""hotlap's own compiler, in hotlap/native."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from hotlap.backends.interface import (
    Code,
    InPlace,
    LayerGroup,
    ModeCosts,
    OperatorTimes,
    Runner,
    Scene,
    StoredRoute,
    Target,
)
from hotlap.backends.recipe import Recipe, Step
from hotlap.backends.threads import caller_counts, thread_count, thread_variations
from hotlap.errors import DeviceError
from hotlap.measure.timing import repeat
from hotlap.model.signature import CHECKS_OUTPUT, Feed, Shapes
from hotlap.system.runtimes import installed_version

if TYPE_CHECKING:
    from hotlap.native.runner import NativeModel

NAME = "native"
COMPILING = "hotlap.native.frontend.compiling"
_INT16_TIME, _INT8_TIME = 0.55, {True: 0.5, False: 0.32}  # of fp32's; by whether the CPU lacks an int8 dot product
_INT16_ERROR = 1e-4
"""Squared, against int8's."""

has_own_checks, packages, mixable_rewrites = True, ["llvmlite", "onnxruntime"], {COMPILING: COMPILING}
takes_threads, option_types = True, {"threads?": int}


def checks_own_ranges(recipe: Recipe) -> bool:
    """Fitted int8 takes each row about the samples' mean, which is too coarse for a far quieter one."""
    return not recipe.calibrated


def _load(target: Target, recipe: Recipe) -> "NativeModel":
    from hotlap.native.codegen.targets import available
    from hotlap.native.runner import NativeModel

    fields = target.request.session.fields if target.request.session else {}
    return NativeModel(target.path, available()[0], thread_count(recipe.options, target.request), fields)


def build(target: Target, recipe: Recipe) -> Runner:
    from hotlap.native.codegen.targets import available
    from hotlap.native.in_place import call_in_place

    model, workspaces = _load(target, recipe), list[Any]()
    names = [name for name in target.signature.output_names if name != CHECKS_OUTPUT]

    def run(wanted: list[str], feed: Feed, _: Any) -> list[Any]:
        values = model.run(feed)
        if wanted[-1] == CHECKS_OUTPUT:
            return (
                [False]
                if values is None
                else [*(values[name] for name in wanted[:-1]), values.get(CHECKS_OUTPUT, True)]
            )
        if values is None:
            raise RuntimeError("native leaves this call to the source")
        return [values[name] for name in wanted]

    def in_place(shapes: Shapes) -> InPlace | None:
        parts = call_in_place(model, shapes, names, workspaces)
        return InPlace(*parts) if parts else None

    details: dict[str, Any] = {"instructions": available()[0].name}
    details |= {"handed_on_because": model.refusal} if model.refusal else {}
    return Runner(run, details, shortcut=lambda shapes: model.shortcut(shapes, names), in_place=in_place)


def code_in(recipe: Recipe, stored: StoredRoute, given: Collection[str]) -> list[Code]:
    return []  # a program names operations, and the code for them is made here


def profile(target: Target, recipe: Recipe, feed: Feed) -> OperatorTimes:
    from hotlap.native.profiling import stopwatch

    timed = stopwatch(_load(target, recipe), feed)
    return repeat(lambda: [(each.label, each.seconds * 1e6) for each in timed()])


def mode_costs(group: LayerGroup, step: Step) -> ModeCosts:
    errors, in_int16 = group.squared_errors, _INT16_TIME * group.work
    if "int8" not in errors:
        return {"int16": (in_int16, errors["int16"])}
    in_int8 = _INT8_TIME[step["is_narrow"]] * group.work
    return {"int8": (in_int8, errors["int8"]), "int16": (in_int16, _INT16_ERROR * errors["int8"])}


def refusal(recipe: Recipe, scene: Scene) -> str | None:
    if installed_version("llvmlite") is None:
        raise DeviceError("llvmlite is not installed. Try: pip install llvmlite")
    return None


def propose(scene: Scene) -> list[Recipe]:
    survey = scene.survey
    if not (scene.request.allows_cpu and survey.rewritable and survey.has_matrix_work):
        return []
    # It skips padding by itself, row by row, and its schedules want shapes that do not depend on the values.
    tidy = [step for step in survey.exact_rewrites if step["name"] != "trim"]

    def recipe(precision: str, promise: float, calibrated: bool = False) -> Recipe:
        step: Step = {"name": COMPILING, "precision": precision}
        step |= {"is_narrow": not scene.cpu.has_int8_dot_product, "fits": calibrated} if precision == "int8" else {}
        name, lossy = f"native {precision}", precision != "fp32"
        return Recipe(name, NAME, rewrites=[*tidy, step], lossy=lossy, calibrated=calibrated, promise=promise)

    recipes = [recipe("fp32", 8)]
    if scene.may_round and survey.work:
        recipes.append(recipe("int16", 9 if scene.may_lose_precision else 7))
    if scene.may_calibrate and scene.may_lose_precision and survey.share("linear", "conv") > 0.3:
        recipes.append(recipe("int8", 1.9 if scene.is_strict else 7, calibrated=True))
    elif scene.may_lose_precision and survey.share("lstm", "gru") > 0.3:
        recipes.append(recipe("int8", 7))
    return recipes


def vary(recipe: Recipe, scene: Scene) -> list[Recipe]:
    """Each launch takes only the threads that it can keep busy, so fewer rarely pay in a long call."""
    variations = thread_variations(recipe, scene)
    # The shortest calls, and a row through trees, use one thread anyway. A limit would tie, and then slow batches down.
    if scene.goal == "latency" and (not scene.is_brief or scene.latency < 1e-4 or not scene.survey.work):
        variations = [each for each in variations if each.options["threads"] > 2]
    *before, step = recipe.rewrites
    if "fp32" in step.get("modes", {}).values() and "rounds_attention" not in step and {"name": "attention"} in before:
        variations.append(recipe.varied("attention in int16", rewrites=[*before, {**step, "rounds_attention": True}]))
    if scene.goal == "throughput" and recipe.callers == 1:  # callers divide the cores between them by themselves
        variations += [
            recipe.varied(f"{callers} callers", {"threads": scene.cpu.cores // callers}, callers=callers)
            for callers in caller_counts(scene)
        ]
    return variations
