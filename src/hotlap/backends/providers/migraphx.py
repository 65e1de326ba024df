"""MIGraphX: its environment variables override its options, and some options cancel each other without a word.

Up to ROCm 7 it is built into AMD's ONNX Runtime. Later it is a plugin, whose options have no `migraphx_` before them.
"""

import importlib
import importlib.util
import os
from pathlib import Path

from hotlap.backends.providers.provider import Setup
from hotlap.errors import InputError

PLUGIN = "onnxruntime_ep_migraphx"
PREFIXES = ("migraphx_", "")
TABLE = "int8_calibration_table_name"
_CACHE_VARIABLE = "ORT_MIGRAPHX_MODEL_CACHE_PATH"
_SWITCHES = ("fp16_enable", "bf16_enable", "int8_enable", "fp8_enable", "exhaustive_tune")
_NOT_IN_THE_PLUGIN = ("mem_limit", "arena_extend_strategy")


def adjust(setup: Setup) -> None:
    options = for_the_plugin(setup.options)
    on = {switch for switch in _SWITCHES if options.get(switch) == "1"}
    for first, second in (("fp16_enable", "bf16_enable"), ("int8_enable", "fp8_enable")):
        if {first, second} <= on:
            raise InputError(f"migraphx_{first} and migraphx_{second} exclude each other. Set only one.")
    if on & {"int8_enable", "fp8_enable"}:
        if TABLE not in options:
            raise InputError(f"MIGraphX's int8 and fp8 need --option migraphx_{TABLE}=FILE.")
        setup.notes.append(
            "MIGraphX may ignore the table's scales and take them from the first call, so its answers can change "
            "whenever it compiles again. `tune` without this option tries an int8 model that holds its scales."
        )
    replacements = {f"ORT_MIGRAPHX_{switch.upper()}": f"--option migraphx_{switch}=1" for switch in _SWITCHES}
    replacements |= dict.fromkeys((_CACHE_VARIABLE, "ORT_MIGRAPHX_CACHE_DIR"), "--cache-path")
    for variable, replacement in replacements.items():
        setup.environment[variable] = None
        if os.environ.get(variable):
            setup.notes.append(f"{variable} was ignored, as it would override the options. Use {replacement}.")
    if setup.is_plugin:
        setup.options = options


def for_the_plugin(options: dict[str, str]) -> dict[str, str]:
    """It refuses a key that it does not know."""
    renamed = {key.removeprefix("migraphx_").replace("model_cache_dir", "cache_dir"): options[key] for key in options}
    return {key: value for key, value in renamed.items() if key not in _NOT_IN_THE_PLUGIN}


def use_cache(setup: Setup, folder: Path) -> None:
    if setup.is_plugin:
        setup.options["cache_dir"] = str(folder)
    else:  # older builds reject the option migraphx_model_cache_dir, but only ignore the variable
        setup.environment[_CACHE_VARIABLE] = str(folder)


def start_rocm() -> None:
    """The plugin needs MIGraphX's own package to have been imported."""
    if importlib.util.find_spec(PLUGIN) and importlib.util.find_spec("migraphx"):
        importlib.import_module("migraphx")
