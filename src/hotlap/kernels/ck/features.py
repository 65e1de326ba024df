"""The features of Composable Kernel's GEMM models, value for value as its own engines compute them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from hotlap.kernels.values import Columns, element_bytes

CODES = {
    "layout": ("rcr", "rrr", "crr", "ccr"),
    "pipeline": ("compv3", "compv4", "compv5", "mem", "preshufflev2", "basic_v1", "compv6"),
    "scheduler": ("intrawave", "interwave"),
    "epilogue": ("default", "cshuffle"),
}
HARDWARE = {
    "num_cus": 256,
    "simds_per_cu": 4,
    "shader_engines": 32,
    "max_clock_mhz": 2400,
    "max_waves_per_cu": 32,
    "wavefront_size": 64,
    "lds_capacity": 65536,
    "l1_cache_kb": 32,
    "l2_cache_kb": 4096,
    "l3_cache_kb": 262144,
    "num_xcd": 8,
}
KERNEL_DEFAULTS: dict[str, Any] = {
    **{"warp_m": 2, "warp_n": 2, "warp_k": 1, "warp_tile_m": 32, "warp_tile_n": 32, "warp_tile_k": 16},
    # An omitted pipeline has the code of compv4, but not its halved LDS capacity.
    **{"pipeline": "", "scheduler": "intrawave", "epilogue": "cshuffle"},
    **{"pad_m": 0, "pad_n": 0, "pad_k": 0, "persistent": 0, "vec_a": 0, "vec_b": 0, "vec_c": 0},
}
_COMPV4_LDS = 32768


@dataclass(frozen=True)
class Engine:
    name: str
    op_type: str
    encoding_version: int

    def features(self, rows: Columns, hardware: dict[str, float]) -> Columns:
        """Every feature by name, in upstream's order. `rows` has all problem and kernel keys."""
        features = _universal(rows, hardware)
        if self is VECTORISED:
            features |= _vectorised(rows)
        elif self is BATCHED:
            features |= _batched(rows, features)
        return features

    def feature_names(self) -> list[str]:
        sizes = dict.fromkeys(("m", "n", "k", "split_k", "batch_count", "tile_m", "tile_n", "tile_k"), 64.0)
        example = {**KERNEL_DEFAULTS, **sizes, "dtype": "fp16", "layout": "rcr", "arch": "gfx950"}
        return list(self.features(example, dict(HARDWARE)))


UNIVERSAL = Engine("GemmUniversalFeatureEngine", "gemm_universal", 0)
VECTORISED = Engine("GemmUniversalVecFeatureEngine", "gemm_universal_vec", 1)
BATCHED = Engine("BatchedGemmFeatureEngine", "batched_gemm", 1)
ENGINES = (UNIVERSAL, VECTORISED, BATCHED)


def matrix(features: Columns, names: list[str], rows: int) -> np.ndarray:
    result = np.empty((rows, len(names)))
    for at, name in enumerate(names):
        result[:, at] = features[name]
    return result


def starts_with(words: Any, prefix: str) -> Any:
    return np.char.startswith(np.asarray(words, dtype=str), prefix)


def _code(key: str, words: Any) -> Any:
    code = sum(at * (words == word) for at, word in enumerate(CODES[key]))
    return code + (words == "") if key == "pipeline" else code


def _universal(rows: Columns, hardware: dict[str, float]) -> Columns:
    m, n, k = rows["m"], rows["n"], rows["k"]
    tile_m, tile_n, tile_k = rows["tile_m"], rows["tile_n"], rows["tile_k"]
    element = element_bytes(rows["dtype"], 1)
    lds = (tile_m * tile_k + tile_n * tile_k) * element
    lds_capacity = np.where(starts_with(rows["pipeline"], "compv4"), _COMPV4_LDS, max(hardware["lds_capacity"], 1))
    ratio = {axis: rows[axis] / rows[f"tile_{axis}"] for axis in "mnk"}
    rest = {axis: rows[axis] % rows[f"tile_{axis}"] for axis in "mnk"}
    tiles = {axis: np.ceil(ratio[axis]) for axis in "mnk"}
    fill = {axis: np.where(rest[axis] > 0, rest[axis] / rows[f"tile_{axis}"], 1.0) for axis in "mnk"}
    small = {axis: rows[axis] < rows[f"tile_{axis}"] for axis in "mnk"}
    unpadded = {axis: (rest[axis] != 0) & (rows[f"pad_{axis}"] == 0) for axis in "mnk"}
    constants = {f"hw_{name}": hardware[name] for name in HARDWARE}
    return {
        **{axis.upper(): rows[axis] for axis in "mnk"},
        "split_k": rows["split_k"],
        **{f"log2_{axis.upper()}": np.log2(rows[axis]) for axis in "mnk"},
        "log2_MNK": np.log2(m * n * k),
        "arithmetic_intensity": 2.0 * m * n * k / np.maximum((m * k + k * n + m * n) * element, 1),
        "aspect_ratio_mn": m / n,
        "aspect_ratio_mk": m / k,
        "aspect_ratio_nk": n / k,
        "layout": _code("layout", rows["layout"]),
        **{f"{part}_{axis}": rows[f"{part}_{axis}"] for part in ("tile", "warp", "warp_tile") for axis in "mnk"},
        **{key: _code(key, rows[key]) for key in ("pipeline", "scheduler", "epilogue")},
        **{key: rows[key] != 0 for key in ("pad_m", "pad_n", "pad_k", "persistent")},
        "num_warps": rows["warp_m"] * rows["warp_n"] * rows["warp_k"],
        "tile_volume": tile_m * tile_n * tile_k,
        "tile_mn": tile_m * tile_n,
        "lds_usage_estimate": lds,
        "lds_usage_ratio": lds / lds_capacity,
        **{f"num_tiles_{axis}": tiles[axis] for axis in "mnk"},
        "total_output_tiles": tiles["m"] * tiles["n"],
        **{f"tile_eff_{axis}": fill[axis] for axis in "mnk"},
        "overall_tile_efficiency": fill["m"] * fill["n"] * fill["k"],
        "cu_utilization": tiles["m"] * tiles["n"] / max(hardware["num_cus"], 1),
        **{f"ratio_{axis.upper()}_to_tile_{axis}": ratio[axis] for axis in "mnk"},
        **{f"problem_smaller_than_tile_{axis}": small[axis] for axis in "mnk"},
        "any_dim_too_small": small["m"] | small["n"] | small["k"],
        **{f"needs_padding_{axis}": rest[axis] != 0 for axis in "mnk"},
        **{f"has_padding_when_needed_{axis}": (rest[axis] != 0) & (rows[f"pad_{axis}"] != 0) for axis in "mnk"},
        **{f"missing_required_padding_{axis}": unpadded[axis] for axis in "mnk"},
        "missing_any_required_padding": unpadded["m"] | unpadded["n"] | unpadded["k"],
        "hw_num_cus": constants.pop("hw_num_cus"),
        "hw_simds_per_cu": constants.pop("hw_simds_per_cu"),
        "hw_total_simds": hardware["num_cus"] * hardware["simds_per_cu"],
        **constants,
    }


def contiguous(rows: Columns, prefix: str = "") -> Columns:
    """Each operand's size along its contiguous axis: of the problem, or with "tile_" of the tile."""
    a_by_rows = starts_with(rows["layout"], "r")
    b_by_rows = starts_with(rows["layout"], "rr") | starts_with(rows["layout"], "cr")
    m, n, k = (rows[prefix + axis] for axis in "mnk")
    return {"a": np.where(a_by_rows, k, m), "b": np.where(b_by_rows, n, k), "c": n}


def _operand_bytes(rows: Columns) -> Columns:
    dtype = rows["dtype"]
    element = element_bytes(dtype, 1)
    output = np.where((dtype == "fp8") | (dtype == "bf8"), 2, np.where(dtype == "int8", 4, element))
    return {"a": element, "b": element, "c": output}


def _legal_widths(rows: Columns) -> Columns:
    extent, element = contiguous(rows), _operand_bytes(rows)
    return {x: np.gcd(np.asarray(extent[x], np.int64), np.asarray(16 // element[x], np.int64)) for x in "abc"}


def effective_widths(rows: Columns) -> Columns:
    """The vector width of each operand's loads or stores: the fixed one, or else the native one."""
    element, along = _operand_bytes(rows), contiguous(rows, "tile_")
    threads = rows["warp_m"] * rows["warp_n"] * rows["warp_k"] * np.where(starts_with(rows["arch"], "gfx9"), 64, 32)
    native = {}
    for operand, tile in (("a", rows["tile_m"]), ("b", rows["tile_n"])):
        per_thread = tile * rows["tile_k"] // threads
        width: Any = 1
        for load_bytes, allowed in ((2, element[operand] >= 2), (4, element[operand] >= 4), (8, True), (16, True)):
            tried = np.maximum(load_bytes // element[operand], 1)
            width = np.where(allowed & (along[operand] % tried == 0) & (per_thread % tried == 0), tried, width)
        native[operand] = width
    shuffled = np.minimum(rows["warp_tile_n"] * rows["warp_n"], 16 // element["c"])
    native["c"] = np.where(rows["epilogue"] == "cshuffle", shuffled, 1)
    tdm = rows["epilogue"] == "tdm"
    return {x: np.where(rows[f"vec_{x}"] != 0, rows[f"vec_{x}"], np.where(tdm, 1, native[x])) for x in "abc"}


def _vectorised(rows: Columns) -> Columns:
    width, legal = effective_widths(rows), _legal_widths(rows)
    return {**{f"vec_{x}": rows[f"vec_{x}"] for x in "abc"}, **{f"vec_frac_{x}": width[x] / legal[x] for x in "abc"}}


def _batched(rows: Columns, universal: Columns) -> Columns:
    batch, width = rows["batch_count"], effective_widths(rows)
    workgroups = batch * universal["num_tiles_m"] * universal["num_tiles_n"]
    per_cu = workgroups / np.maximum(universal["hw_num_cus"], 1)
    any_fixed = (rows["vec_a"] != 0) | (rows["vec_b"] != 0) | (rows["vec_c"] != 0)
    stated = rows.get("is_fixed_width", -1)  # negative where a configuration does not say
    return {
        "batch_count": batch,
        "log2_batch": np.log2(batch),
        "log2_total_flops": np.log2(2.0 * batch * rows["m"] * rows["n"] * rows["k"]),
        "total_workgroups": workgroups,
        "workgroups_per_cu": per_cu,
        "last_wave_fill": per_cu / np.maximum(np.ceil(per_cu), 1),
        **{f"vec_{x}": width[x] for x in "abc"},
        "vec_min_ab": np.minimum(width["a"], width["b"]),
        "is_fixed_width": np.where(stated < 0, any_fixed, stated),
        **{f"prob_vec_{x}": legal for x, legal in _legal_widths(rows).items()},
        **{f"contig_extent_{x}": extent for x, extent in contiguous(rows).items()},
    }
