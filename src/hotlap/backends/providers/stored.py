"""A provider's recipe as a plan stores it: what it may not set, the code in it, and its settings for other programs."""

import hashlib
import re
from base64 import b64decode
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import cast

from hotlap.backends import onnxruntime, openvino
from hotlap.backends.interface import Code, Standalone, StoredRoute, Target, compiled_nodes
from hotlap.backends.providers import coreml, installed, intel, migraphx
from hotlap.backends.providers.choice import DeviceChoice
from hotlap.backends.providers.configure import with_options
from hotlap.backends.providers.provider import Setup
from hotlap.backends.providers.table import COREML, MIGRAPHX, OPENVINO, OPENVINO_NATIVE, provider_named
from hotlap.backends.recipe import Recipe
from hotlap.errors import InputError
from hotlap.hardware.chips import Chip, Kind

# Words that mark a provider's option as a path, a library or a memory address.
_OUTWARD_WORDS = re.compile(
    r"(?<![a-z])(paths?|dir|directory|folder|file(name|path)?s?|prefix|xclbin|config|table_name|lib(rary)?s?|plugins?"
    r"|packages?|dump|context|user_\w+|external|handle|instance|queue|webgpu_device|proc_table)(?![a-z])"
)
CARRIED_FILES = ("config_file", "calibration_table_name")


def check_options(folder: Path, recipe: Recipe, given: Collection[str]) -> None:
    """Raise if a provider's option would reach outside the plan, unless the caller has `given` it too."""
    carried = [key for key in recipe.options.get("files", {}) if not key.endswith(CARRIED_FILES)]
    outward = [key for key, value in recipe.options.get("options", {}).items() if _reaches_out(key, value)]
    if refused := [key for key in (*carried, *outward) if key not in given]:
        raise InputError(
            f"The plan {folder} sets {refused[0]}, which can name a file, a library or an address, and only you may do "
            f"that. If you trust it, load it with --provider {recipe.options['provider']} --option {refused[0]}=VALUE."
        )


def as_tuned(recipe: Recipe, choice: DeviceChoice) -> DeviceChoice:
    """The environment's options were put into the recipe, and change no plan. They only stand in for its paths."""
    tuned, standing = recipe.options["options"], choice.for_provider(provider_named(recipe.options["provider"])).options
    left_out = {key for key in standing if "encryption" in key}  # a plan never holds one
    outward = {key for key, value in tuned.items() if _reaches_out(key, value)}
    kept = {key: value for key, value in standing.items() if key in left_out | outward}
    return replace(choice, options={**kept, **choice.options}, standing_options=())


def _reaches_out(key: str, value: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key).lower()
    is_path = re.search(r"[/\\]|\.(so|dll|dylib)\b", value, re.IGNORECASE) and not words.endswith("_shapes")
    return bool(_OUTWARD_WORDS.search(words) or is_path)


def code_in(recipe: Recipe, stored: StoredRoute, given: Collection[str]) -> list[Code]:
    code = compiled_nodes(recipe, stored, given)
    for key, carried in recipe.options.get("files", {}).items():
        if key.endswith("config_file") and key not in given:
            try:
                _, content = carried
                digest = hashlib.sha256(b64decode(content)).hexdigest()
            except ValueError:
                raise ValueError("a provider's file must be a name and its content in base64") from None
            code.append(Code("a configuration that can name libraries", [digest]))
    return code


def standalone(target: Target, recipe: Recipe) -> Standalone:
    """The recipe's options over hotlap's defaults, which keep float32 where the provider's own would not."""
    provider = provider_named(recipe.options["provider"])
    chip = Chip(cast(Kind, recipe.device.partition(":")[0]), "", "")
    setup = with_options(provider, Setup(chip, is_plugin=False, model=target.path), recipe.options["options"])
    if provider.graph_key in setup.options:
        # A replay reads the buffers that it recorded, whatever a plain call is given.
        setup.options[provider.graph_key] = provider.booleans[1]
    if provider in (OPENVINO, OPENVINO_NATIVE):
        intel.adjust(setup)
    elif provider is COREML:
        coreml.adjust(setup)
    if provider is OPENVINO_NATIVE:
        device = setup.options["device_type"]
        defaults = openvino.properties(Recipe("", openvino.NAME)) if device == "CPU" else {}
        return Standalone("openvino", {"device": device, "properties": {**defaults, **intel.properties(setup)}})
    files = {}
    for key, (name, content) in recipe.options.get("files", {}).items():
        setup.options[key] = Path(f"{provider.name}-{Path(name).name}").name
        files[setup.options[key]] = b64decode(content)
    if provider is MIGRAPHX and installed.form_of(provider) == "plugin":
        setup.options = migraphx.for_the_plugin(setup.options)
    settings = onnxruntime.standalone(target, recipe).settings
    settings |= {"provider": provider.name, "provider_options": setup.options}
    settings["config_entries"] |= setup.session_config
    return Standalone("onnxruntime", settings, files)
