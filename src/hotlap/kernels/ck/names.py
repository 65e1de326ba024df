"""Composable Kernel's kernel names."""

import functools
import re
from typing import Any

from hotlap.errors import InputError

FLAGS = ("pad_m", "pad_n", "pad_k", "persistent")
TILE_KEYS = tuple(f"{part}_{axis}" for part in ("tile", "warp", "warp_tile") for axis in "mnk")
CODED_KEYS = ("pipeline", "scheduler", "epilogue")
VECTOR_KEYS = ("vec_a", "vec_b", "vec_c")

_NAME = re.compile(
    r"(?:gemm_universal|batched_gemm|gemm)_(?P<dtype>[a-z0-9]+)_(?P<layout>[rc]{3})"
    r"_(?P<pipeline>\w+?)_(?P<epilogue>[a-z0-9]+)_(?P<scheduler>[a-z0-9]+)"
    + "".join(f"_(?P<{flag}>(?i:true|false))" for flag in FLAGS)
    + "".join(rf"{'_' if key.endswith('m') else 'x'}(?P<{key}>\d{{1,9}})" for key in TILE_KEYS)
    + r"(?:_vec(?P<vec_a>\d{1,9})_(?P<vec_b>\d{1,9})_(?P<vec_c>\d{1,9}))?(?:_(?!vec\d)\w+)?"
)
_EXAMPLE = "gemm_universal_fp16_rcr_compv3_cshuffle_intrawave_False_False_False_True_64x64x64_4x1x1_16x16x16"


def parse_kernel_name(name: str) -> dict[str, Any]:
    """The configuration that a Composable Kernel GEMM's name spells out, with its dtype and layout."""
    if not is_kernel_name(name):
        raise InputError(f"{name!r} is not a Composable Kernel name. They look like {_EXAMPLE}.")
    parts = _parts(name)
    return {
        "kernel_name": name,
        **{key: parts[key] for key in ("dtype", "layout", *CODED_KEYS)},
        **{key: parts[key].lower() == "true" for key in FLAGS},
        **{key: int(parts[key] or 0) for key in (*TILE_KEYS, *VECTOR_KEYS)},
    }


def is_kernel_name(name: object) -> bool:
    return isinstance(name, str) and bool(_parts(name))


def is_built_for(name: object, dtype: str | None, layout: str | None) -> bool:
    """False only if `name` says that the kernel is compiled for another dtype or layout."""
    parts = _parts(name) if isinstance(name, str) else {}
    return not parts or (dtype in (None, parts["dtype"]) and layout in (None, parts["layout"]))


@functools.lru_cache(maxsize=1 << 15)
def _parts(name: str) -> dict[str, str]:
    match = _NAME.fullmatch(name) if len(name) < 400 else None
    return match.groupdict() if match else {}
