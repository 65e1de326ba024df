"""OpenVINO's three forms (built in, plugin, native) take the same settings only as properties in `load_config`."""

import json
import re
from pathlib import Path
from typing import Any

from hotlap.backends.providers.provider import Setup
from hotlap.errors import InputError
from hotlap.hardware.chips import Chip

DRIVER_FIX = (
    "install Intel's GPU driver (on Linux: sudo apt install intel-opencl-icd) or NPU driver (intel/linux-npu-driver)"
)
FOR_ANY_SHAPE = {"SNIPPETS_MODE": "DISABLE"}
"""On a CPU, fused attention that first met one token gives garbage for longer sequences."""
_PRECISION = "INFERENCE_PRECISION_HINT"
_PRECISIONS = {"FP32": "f32", "FP16": "f16", "BF16": "bf16"}
# Options that the plugin would ignore.
_AS_PROPERTY = {"cache_dir": "CACHE_DIR", "num_of_threads": "INFERENCE_NUM_THREADS", "num_streams": "NUM_STREAMS"}


def device_name(chip: Chip) -> str:
    if chip.kind in ("cpu", "npu"):
        return chip.kind.upper()
    number = chip.ordinals.get("openvino", 0)
    return f"GPU.{number}" if number else "GPU"


def adjust(setup: Setup) -> None:
    options, wanted = setup.options, properties(setup)
    for key in [key for key in options if key in _AS_PROPERTY or re.fullmatch("[A-Z_]+", key)]:
        wanted[_AS_PROPERTY.get(key, key)] = options.pop(key)
    precision = options.pop("precision", "").upper()
    if precision == "ACCURACY":
        wanted["EXECUTION_MODE_HINT"] = precision
    elif precision in _PRECISIONS:
        wanted[_PRECISION] = _PRECISIONS[precision]
    elif precision:
        raise InputError(f"OpenVINO's precision is {', '.join(_PRECISIONS)} or ACCURACY, not {precision!r}.")
    wanted = FOR_ANY_SHAPE | wanted if setup.chip.kind == "cpu" else wanted
    if setup.chip.kind == "npu":
        setup.precision = "fp16"
    elif wanted.get("EXECUTION_MODE_HINT") != "ACCURACY" or _PRECISION in wanted:
        # Left alone, it picks f16 on a GPU and bf16 on a CPU that has it.
        hint = wanted.setdefault(_PRECISION, "f32")
        setup.precision = {"f32": None, "f16": "fp16"}.get(hint, hint)
    _store(setup, wanted)


def adjust_provider(setup: Setup) -> None:
    adjust(setup)
    if setup.chip.kind == "npu":
        # Otherwise a model that the NPU cannot compile moves to OpenVINO's own CPU device, still counted as OpenVINO's.
        setup.session_config.setdefault("session.disable_cpu_ep_fallback", "1")


def use_cache(setup: Setup, folder: Path) -> None:
    _store(setup, {"CACHE_DIR": str(folder), **properties(setup)})


def properties(setup: Setup) -> dict[str, Any]:
    """The OpenVINO properties of the setup's own device."""
    return dict(_load_config(setup).get(_family(setup), {}))


def _store(setup: Setup, wanted: dict[str, Any]) -> None:
    setup.options["load_config"] = json.dumps({**_load_config(setup), _family(setup): wanted})


def _family(setup: Setup) -> str:
    return device_name(setup.chip).partition(".")[0]


def _load_config(setup: Setup) -> dict[str, dict[str, Any]]:
    try:
        config = json.loads(setup.options.get("load_config", "{}"))
    except ValueError:
        config = None
    if not isinstance(config, dict) or not all(isinstance(entry, dict) for entry in config.values()):
        raise InputError('OpenVINO\'s load_config is JSON keyed by device, as in {"GPU": {"NUM_STREAMS": "2"}}.')
    return config
