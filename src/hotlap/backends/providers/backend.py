"""The providers as a backend of the search.

A recipe's options are the provider's name, the options to send it, and the content of any files that those name.
"""

import atexit
import base64
import functools
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from hotlap.backends.interface import Runner, Scene, Target
from hotlap.backends.openvino_operators import unproven
from hotlap.backends.providers import coreml, installed, stored
from hotlap.backends.providers.choice import DeviceChoice
from hotlap.backends.providers.configure import configure
from hotlap.backends.providers.provider import Variant
from hotlap.backends.providers.selection import ProviderDevice, pairings_for, summarise, unavailable
from hotlap.backends.providers.table import COREML, CPU, OPENVINO, OPENVINO_NATIVE, VITISAI
from hotlap.backends.recipe import Recipe, Step
from hotlap.backends.request import DeviceRequest
from hotlap.errors import DeviceError, HotlapError
from hotlap.model.signature import Feed
from hotlap.system import forks

NAME = "providers"
_FIRST_PROMISE = 8.0  # ahead of every recipe for the CPU

finds_device, takes_threads, packages = True, True, ["onnxruntime"]
option_types = {"provider": str, "options": {"*": str}, "files?": {"*": [str]}, "made_on": dict}
code_in, standalone = stored.code_in, stored.standalone


def build(target: Target, recipe: Recipe) -> Runner:
    if target.forked and recipe.options["provider"] != CPU.name:
        raise forks.unusable_after_fork(recipe.name)
    here = stored.as_tuned(recipe, target.request.choice)
    if target.plan:
        stored.check_options(target.plan, recipe, here.options)
    pairing = pairing_of(recipe, target.request.choice)
    if obstacle := pairing.obstacle():
        raise DeviceError(str(obstacle))
    files = {key: _unpacked(name, content) for key, (name, content) in recipe.options.get("files", {}).items()}
    choice = replace(
        here,
        options={**recipe.options["options"], **files, **here.options},
        memory=recipe.options.get("memory") if here.memory is None else here.memory,
        vai_config=None,
        exact_cache_path=False,
    )
    return open_on(pairing, target, choice, _generated_probe(target, pairing))


def open_on(pairing: ProviderDevice, target: Target, choice: DeviceChoice, probe: Feed | None) -> Runner:
    """The model on one provider and chip, or DeviceError."""
    if pairing.provider.backend == "openvino":
        from hotlap.backends.providers.native_openvino import open_native

        return open_native(target, pairing, choice)
    from hotlap.backends.providers.session import open_session

    return open_session(target, pairing, choice, probe)


def propose(scene: Scene) -> list[Recipe]:
    choice = scene.request.choice
    pairings = _searched(choice)
    blocked = [(pairing, str(obstacle)) for pairing in pairings if (obstacle := pairing.obstacle())]
    ready = one_of_each_model([pairing for pairing in pairings if not pairing.obstacle()])
    recipes = [recipe for place, pairing in enumerate(ready) for recipe in _recipes(pairing, choice, scene, place)]
    # A chip that nothing can drive gets one trial, to put the reason in the report.
    idle = summarise([entry for entry in blocked if all(entry[0].chip.name != other.chip.name for other in ready)])
    for pairing, _ in blocked:
        if any((fallback.device, fallback.provider) == (pairing.chip.id, pairing.provider.name) for fallback in idle):
            recipes.append(recipe_for(pairing, choice))
    return recipes


def refusal(recipe: Recipe, scene: Scene) -> str | None:
    pairing = pairing_of(recipe, scene.request.choice)
    if obstacle := pairing.obstacle():
        raise DeviceError(str(obstacle))
    return unproven(scene.survey) if pairing.provider in (OPENVINO, OPENVINO_NATIVE) else None


def vary(recipe: Recipe, scene: Scene) -> list[Recipe]:
    if scene.has_common_shapes and not recipe.fixed_shapes:
        return [recipe.varied("fixed shapes", fixed_shapes=True)]
    return []


def require(choice: DeviceChoice) -> None:
    """Fail before any work is done if a named device is missing, or its options are wrong."""
    if choice.is_auto:
        return
    pairings = pairings_for(choice)
    blocked = [(pairing, str(obstacle)) for pairing in pairings if (obstacle := pairing.obstacle())]
    if len(blocked) == len(pairings):
        raise unavailable(choice, summarise(blocked))
    configure(next(pairing for pairing in pairings if not pairing.obstacle()), choice)


def named_pairing(choice: DeviceChoice) -> ProviderDevice | None:
    """What a device that was asked for will be driven with first."""
    if choice.is_auto or choice.is_plain_cpu:
        return None
    return next((pairing for pairing in pairings_for(choice) if not pairing.obstacle()), None)


def fingerprint(choice: DeviceChoice) -> list[Any]:
    """The accelerators, providers and settings that a search would try, for its cache key."""
    return [
        [str(pairing), recipe_for(pairing, choice).options] for pairing in _searched(choice) if not pairing.obstacle()
    ]


def _searched(choice: DeviceChoice) -> list[ProviderDevice]:
    """The plain CPU provider has a backend of its own."""
    plain = choice.is_auto or choice.is_plain_cpu
    return [pairing for pairing in pairings_for(choice, searching=True) if not (plain and pairing.provider is CPU)]


def identity(recipe: Recipe, request: DeviceRequest) -> dict[str, Any]:
    return device_identity(pairing_of(recipe, request.choice))


def device_identity(pairing: ProviderDevice) -> dict[str, Any]:
    """What a recipe's speed and answers depend on, beyond the CPU."""
    found = {"device": pairing.chip.name, "driver": pairing.chip.driver, **installed.versions(pairing.provider)}
    if pairing.provider is COREML and pairing.chip.kind == "npu":
        found["format for float32"] = coreml.NETWORK  # a plan without this was checked in float32, on the CPU
    return found


def recipe_for(pairing: ProviderDevice, choice: DeviceChoice, variant: Variant | None = None) -> Recipe:
    """A plan must start as it was tuned anywhere, so the recipe holds the user's settings and files."""
    provider = pairing.provider
    options = {**(variant.options if variant else {}), **choice.for_provider(provider).options}
    if provider is VITISAI and choice.vai_config:
        options.setdefault("config_file", choice.vai_config)
    carried = [
        key for key in provider.file_keys if key.endswith(stored.CARRIED_FILES) and Path(options.get(key, "")).is_file()
    ]
    paths = {key: Path(options.pop(key)) for key in carried}
    settings = {
        "provider": provider.name,
        "options": {key: value for key, value in options.items() if "encryption" not in key},
        "files": {key: [path.name, base64.b64encode(path.read_bytes()).decode()] for key, path in paths.items()},
        "memory": choice.memory,
        "made_on": device_identity(pairing),
    }
    name = f"{provider.name} on {pairing.chip.id}" + (f", {variant.label}" if variant else "")
    return Recipe(name, NAME, pairing.chip.id, options=settings)


def pairing_of(recipe: Recipe, choice: DeviceChoice) -> ProviderDevice:
    """The chip that a recipe runs on here: its own if that is here, unless the caller names another."""
    provider, kind = recipe.options["provider"], recipe.device.partition(":")[0]
    own = DeviceChoice(kind, provider, options=recipe.options["options"])
    if choice.provider not in (None, provider):
        raise DeviceError(f"Cannot use {choice}: the plan was tuned for {recipe.name}. Tune it for that provider.")
    asked = own if choice.is_auto else replace(stored.as_tuned(recipe, choice), provider=provider)
    if not (candidates := pairings_for(asked)):
        raise unavailable(asked, [])
    return min(candidates, key=lambda pairing: (bool(pairing.obstacle()), pairing.chip.id != recipe.device))


def _recipes(pairing: ProviderDevice, choice: DeviceChoice, scene: Scene, place: int) -> list[Recipe]:
    provider, survey, choice = pairing.provider, scene.survey, choice.for_provider(pairing.provider)
    # Compilers specialise on shapes, and NPUs take no others.
    fixed = scene.has_common_shapes and (provider.has_cache or provider.one_at_a_time)
    recipes: list[Recipe] = []
    for variant in (None, *provider.variants):
        if variant and not _applies(variant, pairing, choice, scene):
            continue
        try:
            options = {**(variant.options if variant else {}), **choice.options}
            lowered = configure(pairing, replace(choice, options=options)).precision
        except HotlapError:  # a variant at odds with the user's options; for the plain recipe, its trial says why
            if variant:
                continue
            lowered = None
        lossy = bool(lowered or pairing.chip.kind == "npu" or (variant and variant.lossy))
        if lossy and choice.is_auto and not scene.may_lose_precision:
            continue
        steps: list[Step] = [*survey.portable_rewrites, dict(variant.graph)] if variant and variant.graph else []
        recipe = recipe_for(pairing, choice, variant)
        # Every provider's plain recipe comes before any provider's third variant.
        promise = _FIRST_PROMISE - 0.1 * place - 0.5 * len(recipes)
        calibrated = bool(variant and (variant.graph or variant.needs_option))
        recipes.append(
            replace(recipe, rewrites=steps, fixed_shapes=fixed, lossy=lossy, calibrated=calibrated, promise=promise)
        )
    return recipes


def _applies(variant: Variant, pairing: ProviderDevice, choice: DeviceChoice, scene: Scene) -> bool:
    if pairing.chip.kind not in variant.kinds or variant.options.keys() & choice.options.keys():
        return False
    if variant.not_on and variant.not_on == pairing.chip.family:
        return False
    if variant.needs_option and variant.needs_option not in choice.options:
        return False
    if variant.lossy and not scene.may_lose_precision:
        return False
    if variant.lossy and not variant.graph:  # an option lowers the whole graph, with no way to spare a part
        return not scene.survey.has_protected_floats
    return not variant.graph or (scene.survey.rewritable and (variant.graph["name"] == "fp16" or scene.may_calibrate))


def one_of_each_model(pairings: list[ProviderDevice]) -> list[ProviderDevice]:
    """Eight GPUs of one model are worth one trial."""
    distinct: dict[tuple[str, str], ProviderDevice] = {}
    for pairing in pairings:
        distinct.setdefault((pairing.provider.name, pairing.chip.name), pairing)
    return list(distinct.values())


def _generated_probe(target: Target, pairing: ProviderDevice) -> Feed | None:
    """An input to time the placement with, unless its shape would cost a compile that no caller needs."""
    from hotlap.model.generate import generate_samples
    from hotlap.model.onnx_file import read_onnx

    if pairing.provider.has_cache and target.signature.is_dynamic and not target.shapes:
        return None
    try:
        tables = read_onnx(target.path).facts.table_sizes
        return generate_samples(target.signature, tables, shapes=target.shapes, count=1).feeds[0]
    except HotlapError:
        return None


@functools.cache
def _unpacked(name: str, content: str) -> str:
    folder = tempfile.mkdtemp(prefix="hotlap-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    path = Path(folder, Path(name).name or "file")
    path.write_bytes(base64.b64decode(content))
    return str(path)
