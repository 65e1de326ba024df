"""Features for any kernel family: its columns, and the tile and wave arithmetic that their names allow."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from hotlap.kernels.ck.runnable import can_run
from hotlap.kernels.values import SIZES, Columns, element_bytes, gemm_elements

# H100 SXM and H200. On other GPUs only the number of compute units matters much, and tables can state it.
DEFAULT_COMPUTE_UNITS = 132
_SHARED_BYTES_PER_UNIT = 228 * 1024
_REGISTERS_PER_UNIT = 65536
_WARPS_PER_UNIT = 64
_MOST_INDICATORS = 8


@dataclass(frozen=True)
class Column:
    """What a column held in training. `values` is every word of a text column, or the numbers if they are few."""

    name: str
    numeric: bool
    values: list[Any]
    low: float = 0.0
    high: float = 0.0

    @classmethod
    def of(cls, name: str, cells: np.ndarray) -> "Column":
        if cells.dtype.kind != "f":
            return cls(name, False, sorted(set(cells.tolist())))
        values = np.unique(cells).tolist()
        return cls(name, True, values if len(values) <= _MOST_INDICATORS else [], values[0], values[-1])

    @property
    def is_constant(self) -> bool:
        return len(self.values) == 1

    @property
    def is_size(self) -> bool:
        return self.numeric and self.low >= 1


def tile_pairs(sizes: list[str], options: list[str]) -> list[tuple[str, str]]:
    """Which option tiles which problem size: `block_size_m` tiles `m`. A block of no known size may tile any."""
    pairs = []
    for name in sizes:
        spelling = re.compile(
            rf"((tile|block)_?(size)?_?|[bt]){re.escape(name)}|{re.escape(name)}_?(tile|block)(_size)?"
        )
        pairs += [(name, option) for option in options if spelling.fullmatch(option)][:1]
    spare_sizes = [name for name in sizes if name not in dict(pairs)]
    spare_blocks = [o for o in options if re.search("^tile|block", o) and o not in dict(pairs).values()]
    return pairs + [(name, option) for name in spare_sizes[:4] for option in spare_blocks[:4]]


class Encoder:
    """Computes features by name, for one problem or for a whole table at once."""

    def __init__(self, problem: list[Column], config: list[Column], compute_units: float, is_ck: bool) -> None:
        self.problem, self.config, self.compute_units, self.is_ck = problem, config, compute_units, is_ck
        self._sizes = [c.name for c in problem if c.is_size and not c.name.startswith("hw_") and c.name != "split_k"]
        self._counts = {column.name for column in problem + config if column.is_size}
        self.pairs = tile_pairs(self._sizes, [column.name for column in config if column.is_size])
        self.is_gemm = all(name in self._sizes for name in SIZES)
        self._is_tiled_gemm = self.is_gemm and all(name in dict(self.pairs) for name in SIZES)

    def problem_features(self, rows: Columns) -> Columns:
        features = _column_features(self.problem, rows, indicators=False)
        for name in self._sizes:
            if name != "m" or not self.is_gemm:  # rows need no alignment, and the feature would only fit noise
                features[f"alignment({name})"] = np.log2(np.gcd(np.int64(rows[name]), 256))
        if self.is_gemm:
            features["log(elements)"] = np.log2(gemm_elements(rows))
        return features

    def config_features(self, rows: Columns) -> Columns:
        return _column_features(self.config, rows, indicators=True)

    def joint_features(self, rows: Columns) -> Columns:
        features: Columns = {}
        units = rows["hw_num_cus"] if "hw_num_cus" in self._counts else self.compute_units
        for name, option in self.pairs:
            ratio = rows[name] / rows[option]
            tiles = np.ceil(ratio)
            features[f"log(tiles({name}, {option}))"] = np.log2(tiles)
            features[f"fill({name}, {option})"] = ratio / tiles
            if not self._is_tiled_gemm:
                features[f"whole({name}, {option})"] = ratio == tiles
                features[f"wave_fill({name}, {option})"] = tiles / units / np.ceil(tiles / units)
            if (flag := f"pad_{name}") in rows:
                features[f"unpadded({name}, {option})"] = (ratio != tiles) & (rows[flag] == 0)
        if self._is_tiled_gemm:
            features |= self._gemm_features(rows, units)
        if self.is_ck:
            features["can_run"] = can_run(rows)
        return features

    def _gemm_features(self, rows: Columns, units: Any) -> Columns:
        def count(name: str, otherwise: Any) -> Any:
            return rows[name] if name in self._counts else otherwise

        m, n, k = (rows[name] for name in SIZES)
        tile_m, tile_n, tile_k = (rows[dict(self.pairs)[name]] for name in SIZES)
        split, stages = count("split_k", 1), count("num_stages", 2)
        warps = count("num_warps", count("warp_m", 2) * count("warp_n", 2) * count("warp_k", 1))
        depth = k / (tile_k * split)
        steps = np.ceil(depth)
        blocks = np.ceil(m / tile_m) * np.ceil(n / tile_n) * split * count("batch_count", 1)
        shared = (tile_m + tile_n) * tile_k * stages * element_bytes(rows.get("dtype"), 2)
        # Accumulators, and about 48 registers a thread for addresses and operands.
        registers = np.minimum(tile_m * tile_n + 48 * 32 * warps, 255 * 32 * warps)
        room = np.minimum(_SHARED_BYTES_PER_UNIT / (shared + 1024), _REGISTERS_PER_UNIT / registers)
        resident = np.maximum(np.floor(np.minimum(room, _WARPS_PER_UNIT / warps)), 1)
        per_unit = blocks / units
        waves, full_waves = np.ceil(per_unit), np.ceil(per_unit / resident)
        used_rows = np.minimum(m, tile_m)
        amounts = {
            "steps": steps,
            "blocks": blocks,
            "shared_bytes": shared,
            "resident_blocks": resident,
            "waves": waves,
            "full_waves": full_waves,
            "tile_edge": tile_m + tile_n,
            "used_rows": used_rows,
            "used_edge": used_rows + tile_n,
            "concurrent_blocks": np.minimum(waves, resident),
            "pipeline_steps": steps + stages,
            "band_rows": np.minimum(m, 8 * tile_m),
        }
        return {
            **{f"log({name})": np.log2(amount) for name, amount in amounts.items()},
            "wave_fill": per_unit / waves,
            "full_wave_fill": per_unit / resident / full_waves,
            "step_fill": depth / steps,
            "pipeline_fill": np.minimum(steps / stages, 1),
            "1/waves": 1 / waves,
            "1/full_waves": 1 / full_waves,
            "1/steps": 1 / steps,
        }


def stack(features: Columns, rows: int) -> np.ndarray:
    matrix = np.empty((len(features), rows), np.float32)
    for at, values in enumerate(features.values()):
        matrix[at] = values
    return matrix.T


def _column_features(columns: list[Column], rows: Columns, indicators: bool) -> Columns:
    features: Columns = {}
    for column in columns:
        if column.is_constant:
            continue
        cells = rows[column.name]
        if column.numeric:
            features[column.name] = np.log2(cells) if column.is_size else np.arcsinh(cells)
        if not column.numeric or (indicators and len(column.values) > 2):
            features |= {f"{column.name}={value}": cells == value for value in column.values}
    return features
