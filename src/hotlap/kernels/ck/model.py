"""A model folder in Composable Kernel's format."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hotlap.errors import InputError
from hotlap.kernels.ck import features as ck
from hotlap.kernels.ck.names import CODED_KEYS, FLAGS, TILE_KEYS, VECTOR_KEYS, parse_kernel_name
from hotlap.kernels.ck.runnable import can_run
from hotlap.kernels.ck.trees import load_trees, usable_threads
from hotlap.kernels.model import (
    Configs,
    FeatureEngine,
    Problem,
    damaged,
    engine_features,
    read_object,
    require_features,
)
from hotlap.kernels.values import ELEMENT_BYTES, SIZES, by_column_name, dtype_name, known_dtype, numbers, size

SPEC_FILE = "feature_spec.json"
TARGETS = ("tflops", "latency", "bandwidth")
_SPEC_TYPES = {"feature_names": list, "log_targets": list, "hardware": dict, "op_type": str, "feature_engine": str}
_OFF_UNLESS_GIVEN = (*FLAGS, *VECTOR_KEYS)


class CkModel:
    layers: set[tuple[Any, ...]] | None = None
    has_unit = True

    def __init__(self, folder: Path, feature_engine: FeatureEngine | None = None) -> None:
        self._folder, self._own_engine = folder, feature_engine
        self._spec = spec = _read_spec(folder / SPEC_FILE)
        self._hardware = {**ck.HARDWARE, **spec.get("hardware", {})}
        self._engine = ck.UNIVERSAL if feature_engine else _engine_of(spec, folder / SPEC_FILE)
        offered = list(feature_engine.get_feature_names()) if feature_engine else self._engine.feature_names()
        self._names: list[str] = spec.get("feature_names", offered)
        self._positions = require_features(self._names, offered)
        self._files = {target: path for target in TARGETS if (path := _model_file(folder, target))}
        if "tflops" not in self._files:
            raise InputError(f"{folder} has no model_tflops.lgbm or model_tflops.lgbm.gz, so it cannot predict.")
        self._boosters: dict[str, Any] = {}
        self._ranges: dict[str, str] = {}
        self._booster("tflops")
        if isinstance(layers := spec.get("hotlap_layers"), list):
            self.layers = {tuple(layer) for layer in layers if isinstance(layer, list)}

    def read_problem(self, problem: Mapping[str, Any]) -> Problem:
        given = by_column_name(problem)
        trained_dtype = dtype_name(self._spec.get("dtype"))
        values: dict[str, Any] = {
            "dtype": known_dtype(given.get("dtype", trained_dtype if trained_dtype in ELEMENT_BYTES else "fp8")),
            "layout": str(given.get("layout", "rcr")),
            "arch": str(given.get("arch", self._spec.get("arch", ""))),
            "split_k": size(given.get("split_k", 1), "split_k"),
        }
        needed = (*SIZES, "batch_count") if self._engine is ck.BATCHED else SIZES
        for name in needed:
            if name in given:
                values[name] = size(given[name], name)
            elif not self._own_engine:  # whose problem may be no GEMM at all
                raise InputError(f"The problem has no {name!r}. This model needs: {', '.join(needed)}.")
        if self._engine is not ck.UNIVERSAL:
            _check_newer_problem(values)
        completed = {name: int(value) if isinstance(value, float) else value for name, value in values.items()}
        return Problem({**problem, **completed}, values, self._doubts(values, trained_dtype))

    def read_configs(self, configs: Sequence[Mapping[str, Any]]) -> Configs:
        if self._own_engine:
            return Configs(configs, {}, [])
        return read_ck_configs(configs, newer=self._engine is not ck.UNIVERSAL)

    def targets(self, problem: Problem) -> list[str]:
        return list(self._files)

    def predict(self, target: str, problem: Problem, configs: Configs) -> np.ndarray:
        if self._own_engine:
            rows = engine_features(self._own_engine, problem.given, configs.given)[:, self._positions]
        else:
            features = self._engine.features({**configs.values, **problem.values}, self._hardware)
            rows = ck.matrix(features, self._names, len(configs.given))
        booster = self._booster(target)
        # Threads cost more than they save on a few rows.
        scores = booster.predict(rows, num_threads=1 if len(rows) * booster.num_trees() < 100_000 else usable_threads())
        return np.expm1(scores) if target in self._spec.get("log_targets", ()) else scores

    def runnable(self, problem: Problem, configs: Configs) -> np.ndarray:
        if any(name not in problem.values for name in SIZES):
            raise InputError("hotlap can tell which kernels run only for a GEMM: the problem needs m, n and k.")
        return can_run({**(configs.values or read_ck_configs(configs.given).values), **problem.values})

    def _booster(self, target: str) -> Any:
        if target not in self._boosters:
            booster, ranges = load_trees(self._files[target])
            if len(ranges) != len(self._names):
                cause = f"it has {len(ranges)} columns, and {SPEC_FILE} calls for {len(self._names)}"
                raise damaged(self._files[target], cause)
            self._ranges = self._ranges or dict(zip(self._names, ranges, strict=True))
            self._boosters[target] = booster
        return self._boosters[target]

    def _doubts(self, values: dict[str, Any], trained_dtype: str) -> list[str]:
        doubts = []
        if trained_dtype in ELEMENT_BYTES and values["dtype"] != trained_dtype:
            doubts.append(f"dtype is {values['dtype']}, and the model was trained on {trained_dtype}")
        if values["arch"] != self._spec.get("arch", values["arch"]):
            doubts.append(f"arch is {values['arch']}, and the model was trained on {self._spec['arch']}")
        layouts, seen = ck.CODES["layout"], self._ranges.get("layout", "none")
        if values["layout"] not in layouts:
            doubts.append(f"layout {values['layout']!r} is unknown, and is scored as rcr")
        elif re.fullmatch(r"[-\d:]+", seen) and str(layouts.index(values["layout"])) not in seen.split(":"):
            doubts.append(f"the model was not trained on layout {values['layout']}")
        for feature in ("M", "N", "K", "split_k", "batch_count"):
            name, span = feature.lower(), re.fullmatch(r"\[(\d+):(\d+)\]", self._ranges.get(feature, ""))
            if span and name in values and not int(span[1]) <= values[name] <= int(span[2]):
                doubts.append(f"{name} = {values[name]:.0f} is outside the training range {span[1]} to {span[2]}")
        return doubts


def read_ck_configs(configs: Sequence[Mapping[str, Any]], newer: bool = False) -> Configs:
    """Kernel keys as columns, with CK's defaults. `newer` engines refuse what the first one guesses at."""
    rows = [by_column_name(config) for config in configs]
    for at, row in enumerate(rows):
        if not any(key in row for key in TILE_KEYS) and "kernel_name" in row:
            rows[at] = {**parse_kernel_name(row["kernel_name"]), **row}
    values, doubts = {}, []
    for key in (*TILE_KEYS, *CODED_KEYS, *FLAGS, *VECTOR_KEYS):
        lacking = next((at for at, row in enumerate(rows) if key not in row), None)
        if lacking is not None and (key not in ck.KERNEL_DEFAULTS or (newer and key not in _OFF_UNLESS_GIVEN)):
            raise InputError(f"Configuration {rows[lacking].get('kernel_name', lacking)} has no {key!r}.")
        if lacking is not None and key not in _OFF_UNLESS_GIVEN:
            doubts.append(f"a configuration has no {key}, and is scored with {ck.KERNEL_DEFAULTS[key] or 'compv4'}")
        column = [row.get(key, ck.KERNEL_DEFAULTS.get(key)) for row in rows]
        if key in CODED_KEYS:
            values[key] = np.array([str(word) for word in column])
            unknown = sorted(set(map(str, column)) - {"", *ck.CODES[key]})
            if newer and key == "epilogue" and set(unknown) - {"tdm"}:
                raise InputError(f"Unknown epilogue among {', '.join(unknown)}. Use default, cshuffle or tdm.")
            doubts += [f"{key} {word!r} is unknown, and is scored as {ck.CODES[key][0]}" for word in unknown]
        else:
            values[key] = np.trunc(numbers(column, key))
            if (values[key] < (least := 1 if key in TILE_KEYS else 0)).any():
                raise InputError(f"{key} must be at least {least}, and is {values[key].min():.0f} in a configuration.")
    values["is_fixed_width"] = numbers([row.get("is_fixed_width", -1) for row in rows], "is_fixed_width")
    return Configs(configs, values, doubts)


def _check_newer_problem(values: dict[str, Any]) -> None:
    if values["layout"] not in ck.CODES["layout"]:
        raise InputError(f"Unknown layout {values['layout']!r}. Use one of: {', '.join(ck.CODES['layout'])}.")
    if not values["arch"]:
        raise InputError("This model needs the problem's 'arch', such as gfx950.")
    if values["dtype"] == "int4":
        raise InputError("This model's features are not defined for the dtype int4.")


def _model_file(folder: Path, target: str) -> Path | None:
    paths = (folder / f"model_{target}.lgbm", folder / f"model_{target}.lgbm.gz")
    return next((path for path in paths if path.is_file()), None)


def _read_spec(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"{path} is missing. Without it, the model's columns and scale are unknown.")
    spec = {key: value for key, value in read_object(path).items() if value is not None}
    for key, kind in _SPEC_TYPES.items():
        if not isinstance(spec.get(key, kind()), kind):
            raise damaged(path, f"{key} is not a {kind.__name__}")
    if not all(isinstance(name, str) for name in spec.get("feature_names", ())):
        raise damaged(path, "feature_names holds something other than names")
    if unknown := [target for target in spec.get("log_targets", ()) if target not in TARGETS]:
        raise damaged(path, f"log_targets names the unknown target {unknown[0]!r}")
    for key, value in spec.get("hardware", {}).items():
        if key not in ck.HARDWARE or not isinstance(value, int | float) or not 0 <= value < np.inf:
            raise damaged(path, f"hardware has {key} = {value!r}, which is no known constant with a number")
    return spec


def _engine_of(spec: dict[str, Any], path: Path) -> ck.Engine:
    name = spec.get("feature_engine") or spec.get("op_type", ck.UNIVERSAL.op_type)
    engine = next((engine for engine in ck.ENGINES if name in (engine.name, engine.op_type)), None)
    if engine is None:
        known = ", ".join(engine.op_type for engine in ck.ENGINES)
        raise InputError(
            f"{path} asks for the features of {name}. hotlap has {known}; pass a feature_engine for others."
        )
    if (version := spec.get("feature_encoding_version", 0)) != engine.encoding_version:
        raise InputError(
            f"{path} has feature_encoding_version {version}, and {engine.name} computes version "
            f"{engine.encoding_version}. Train the model again, or pass a feature_engine that matches it."
        )
    return engine
