"""ONNX Runtime on the CPU. It computes in the types that the graph names, so precision is set by rewrites alone."""

from hotlap.backends.interface import Runner, Scene, Target
from hotlap.backends.onnxruntime_session import load_error, session_options, session_run
from hotlap.backends.recipe import Recipe, Step
from hotlap.backends.threads import caller_counts, thread_variations
from hotlap.runtimes import import_runtime

NAME = "onnxruntime"
BASELINE = Recipe("ort default", NAME)
UNOPTIMIZED = Recipe("ort, optimisation off", NAME, options={"optimize": False}, promise=0)


def build(target: Target, recipe: Recipe) -> Runner:
    ort = import_runtime("onnxruntime")
    settings = session_options(target, recipe.options)
    try:
        session = ort.InferenceSession(str(target.path), settings, ["CPUExecutionProvider"], enable_fallback=0)
    except Exception as error:
        raise load_error(target, error) from error
    return Runner(session_run(session, target.signature))


def propose(scene: Scene) -> list[Recipe]:
    if not scene.request.allows_cpu or not scene.survey.rewritable:
        return []
    survey, cpu = scene.survey, scene.cpu
    tidy = survey.exact_rewrites
    fused: list[Step] = [*tidy, {"name": "fuse"}] if survey.has_attention else tidy
    recipes = [Recipe(f"ort, {survey.exact_label}", NAME, rewrites=tidy, promise=5 if len(tidy) > 1 else 1.05)]
    if survey.has_attention:
        recipes.append(Recipe("ort, transformer fusions", NAME, rewrites=fused, promise=1.1))
    if not scene.may_lose_precision:
        return recipes

    def int8(name: str, steps: list[Step], promise: float, calibrated: bool = True) -> None:
        recipes.append(Recipe(f"ort {name}", NAME, rewrites=steps, lossy=True, calibrated=calibrated, promise=promise))

    narrow = not cpu.has_int8_dot_product
    convolutions = survey.share("conv") > 0.5 and not scene.may_calibrate  # static int8 serves them far better
    if survey.share("linear", "lstm") > 0.1 or convolutions:
        step: Step = {"name": "ort_dynamic", "narrow": narrow, "convolutions": convolutions}
        int8("dynamic int8", [*fused, step], 1.5, calibrated=False)
    if survey.share("lstm") > 0.1:
        lstm: Step = {"name": "int8_lstm", "narrow": narrow, "calibrate": scene.may_calibrate}
        int8("int8 LSTM", [*tidy, lstm], 2.6, calibrated=scene.may_calibrate)
        if cpu.cores > 1:  # an int8 step is often too short to share out, and then only this one wins
            recipes.append(recipes[-1].varied("1 thread", {"threads": 1}))
    if scene.may_calibrate and survey.share("conv") > 0.3:
        int8("static int8", [*tidy, {"name": "ort_static", "narrow": narrow}], 1.4)
    if scene.may_calibrate and survey.share("linear") > 0.1:
        int8("fitted int8", [*tidy, survey.fitted_int8(NAME, narrow)], 2.5)
    return recipes


def vary(recipe: Recipe, scene: Scene) -> list[Recipe]:
    variations = thread_variations(recipe, scene)
    if scene.goal == "throughput" and recipe.callers == 1:
        variations += [
            recipe.varied(f"{callers} callers", {"threads": scene.cpu.cores // callers}, callers=callers)
            for callers in caller_counts(scene)
        ]
    if scene.has_common_shapes and not recipe.fixed_shapes and not scene.survey.trims_padding:
        variations.insert(0, recipe.varied("fixed shapes", fixed_shapes=True))
    if "spin" not in recipe.options and recipe.options.get("threads", scene.cpu.cores) > 1:
        variations.append(recipe.varied("no spinning", {"spin": False}))
    if scene.goal == "memory":
        savings = {"arena": "no arena", "prepack": "no prepacking"}
        variations += [
            recipe.varied(label, {key: False}) for key, label in savings.items() if key not in recipe.options
        ]
    return variations
