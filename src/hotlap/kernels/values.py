"""The names and values that problems and configurations are made of."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from hotlap.errors import InputError
from hotlap.model.tables.cells import FLAG_WORDS, column_name, tidy

Columns = dict[str, Any]  # name: an array with one entry a row, or one value for all rows

SIZES = ("m", "n", "k")
TRITON_HINT = "It comes with torch's GPU builds for Linux, or with: pip install triton"
LARGEST_SIZE = 2**53  # doubles are exact up to here
ELEMENT_BYTES = {
    "fp64": 8,
    "fp32": 4,
    "tf32": 4,
    "int32": 4,
    "fp16": 2,
    "bf16": 2,
    "fp8": 1,
    "bf8": 1,
    "int8": 1,
    "int4": 0.5,
}
_DTYPE_ALIASES = {
    "float64": "fp64",
    "float32": "fp32",
    "float16": "fp16",
    "half": "fp16",
    "bfloat16": "bf16",
    "float8_e4m3fn": "fp8",
    "float8_e4m3fnuz": "fp8",
    "float8_e5m2": "bf8",
    "float8_e5m2fnuz": "bf8",
}


class ExtrapolationWarning(UserWarning):
    """A problem or configuration is unlike those that the model was trained on."""


def by_column_name(mapping: Mapping[str, Any]) -> dict[str, Any]:
    """`mapping` under column names. Of `m` and `M`, the exact spelling wins."""
    renamed: dict[str, Any] = {}
    for key, value in mapping.items():
        name = column_name(key)
        if name == key or name not in renamed:
            renamed[name] = value
    return renamed


def dtype_name(value: object) -> str:
    text = tidy(value).lower().removeprefix("torch.")
    return _DTYPE_ALIASES.get(text, text)


def known_dtype(value: object) -> str:
    if (name := dtype_name(value)) not in ELEMENT_BYTES:
        raise InputError(f"Unknown dtype {value!r}. Use one of: {', '.join(ELEMENT_BYTES)}.")
    return name


def number(value: Any, what: str) -> float:
    if isinstance(value, str) and value.strip().lower() in FLAG_WORDS:
        return float(FLAG_WORDS[value.strip().lower()])
    try:
        result = float(value)
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if not abs(result) <= LARGEST_SIZE:
        raise InputError(f"{what} must be a finite number, up to 2^53, and is {value!r}.")
    return result


def size(value: Any, what: str) -> float:
    """A whole size of at least 1, as a double so that products cannot overflow."""
    result = float(int(number(value, what)))
    if result < 1:
        raise InputError(f"{what} must be at least 1, and is {value!r}.")
    return result


def numbers(values: list[Any], what: str) -> np.ndarray:
    try:
        array = np.array(values, dtype=np.float64)
        if array.ndim == 1 and (np.abs(array) <= LARGEST_SIZE).all():
            return array
    except (TypeError, ValueError, OverflowError):
        pass
    return np.array([number(value, what) for value in values])  # reads flags, and names a bad value


def gemm_flops(problem: Columns) -> Any:
    return 2.0 * problem["m"] * problem["n"] * problem["k"] * problem.get("batch_count", 1)


def gemm_elements(problem: Columns) -> Any:
    m, n, k = (problem[name] for name in SIZES)
    return (m * k + k * n + m * n) * problem.get("batch_count", 1)


def element_bytes(dtype: Any, otherwise: float) -> Any:
    """Bytes per element of one dtype name, or of an array of them."""
    if isinstance(dtype, np.ndarray):
        return np.select([dtype == name for name in ELEMENT_BYTES], list(ELEMENT_BYTES.values()), otherwise)
    return ELEMENT_BYTES.get(dtype, otherwise)
