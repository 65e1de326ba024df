"""MIGraphX: its environment variables override its options, and some options cancel each other without a word."""

import os
from pathlib import Path

from hotlap.backends.providers.provider import Setup
from hotlap.errors import InputError

_CACHE_VARIABLE = "ORT_MIGRAPHX_MODEL_CACHE_PATH"
_SWITCHES = ("fp16_enable", "bf16_enable", "int8_enable", "fp8_enable", "exhaustive_tune")


def adjust(setup: Setup) -> None:
    on = {switch for switch in _SWITCHES if setup.options.get(f"migraphx_{switch}") == "1"}
    for first, second in (("fp16_enable", "bf16_enable"), ("int8_enable", "fp8_enable")):
        if {first, second} <= on:
            raise InputError(f"migraphx_{first} and migraphx_{second} exclude each other. Set only one.")
    if on & {"int8_enable", "fp8_enable"} and "migraphx_int8_calibration_table_name" not in setup.options:
        raise InputError("MIGraphX's int8 and fp8 need --option migraphx_int8_calibration_table_name=FILE.")
    replacements = {f"ORT_MIGRAPHX_{switch.upper()}": f"--option migraphx_{switch}=1" for switch in _SWITCHES}
    for variable, replacement in {**replacements, _CACHE_VARIABLE: "--cache-path"}.items():
        setup.environment[variable] = None
        if os.environ.get(variable):
            setup.notes.append(f"{variable} was ignored, as it would override the options. Use {replacement}.")


def use_cache(setup: Setup, folder: Path) -> None:
    # Older builds reject the option migraphx_model_cache_dir, but only ignore the variable.
    if "migraphx_model_cache_dir" not in setup.options:
        setup.environment[_CACHE_VARIABLE] = str(folder)
