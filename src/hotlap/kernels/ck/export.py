"""Training a model in Composable Kernel's own format, which its predictor and dispatcher can load."""

import gzip
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

from hotlap.errors import InputError
from hotlap.kernels.ck import features as ck
from hotlap.kernels.ck.model import SPEC_FILE
from hotlap.kernels.ck.names import VECTOR_KEYS
from hotlap.kernels.ck.trees import import_lightgbm, usable_threads
from hotlap.kernels.tables.timings import Timings
from hotlap.kernels.values import Columns
from hotlap.system.files import write_json

MANIFEST_FILE = "train_manifest.json"
_PARAMS = {
    "objective": "regression",
    "num_leaves": 63,
    "learning_rate": 0.06,
    "min_child_samples": 10,
    "colsample_bytree": 0.7,
    "reg_lambda": 0.5,
    "deterministic": True,
    "force_col_wise": True,
    "verbose": -1,
    "seed": 42,
}
_LEVEL_TREES = 120


def held_out_scores(training: Timings, held_out: Timings) -> np.ndarray:
    return _fit_rate(training, "tflops").predict(_features(held_out), num_threads=usable_threads())


def write_ck_model(timings: Timings, folder: Path) -> None:
    boosters: dict[str, Any] = {
        target: _fit_rate(timings, target) for target in ("tflops", "bandwidth") if target in timings.measured
    }
    logs = sorted(boosters)
    if "latency" in timings.measured:
        ran = timings.efficiency > 0
        latency = timings.measured["latency"][ran]
        boosters["latency"] = _boost(timings, _features(timings)[ran], latency, latency**-2.0, _trees(timings))
    for target, booster in boosters.items():
        (folder / f"model_{target}.lgbm.gz").write_bytes(gzip.compress(booster.model_to_string().encode(), mtime=0))
    engine = _engine(timings)
    stated: dict[str, str] = {key: str(timings.columns[key][0]) for key in ("dtype", "arch") if key in timings.columns}
    spec: dict[str, Any] = {
        "op_type": engine.op_type,
        **stated,
        "feature_engine": engine.name,
        "feature_encoding_version": engine.encoding_version,
        "hardware": _hardware(timings),
        "feature_names": engine.feature_names(),
        "categorical_features": list(ck.CODES),
        "targets": list(boosters),
        "log_targets": logs,
        "params": {**_PARAMS, "n_estimators": boosters["tflops"].num_trees()},
        "hotlap_layers": sorted(set(timings.layers())),
    }
    write_json(folder / SPEC_FILE, spec)
    manifest = {
        "warm_start_from": None,
        "prev_n_estimators": 0,
        "new_n_estimators": boosters["tflops"].num_trees(),
        "total_n_estimators": boosters["tflops"].num_trees(),
        "data_rows": len(timings),
        "valid_rows": int((timings.efficiency > 0).sum()),
        "unique_shapes": len(timings.starts),
        "timestamp": datetime.now().isoformat(timespec="seconds"),
    }
    write_json(folder / MANIFEST_FILE, manifest)


def check_is_ck(timings: Timings) -> None:
    if not timings.has_unit:
        raise InputError(
            "--format ck holds TFLOPS, which need the time's unit. Say --time COLUMN:ms, or :s, :us or :ns."
        )
    if not timings.is_ck or "tflops" not in timings.measured:
        raise InputError(
            "--format ck needs a table of Composable Kernel GEMMs, with their tile, warp and pipeline columns or names."
        )
    if "dtype" not in timings.columns:
        raise InputError("--format ck needs a dtype column.")
    for name in ("dtype", "arch", "op_type"):
        if len(values := np.unique(timings.columns.get(name, []))) > 1:
            raise InputError(f"A CK model folder is for one {name}, and the tables hold {', '.join(map(str, values))}.")
    if _engine(timings) is not ck.UNIVERSAL and "arch" not in timings.columns:
        raise InputError("CK's features for batched kernels and fixed vector widths need an arch column.")
    known = {*ck.KERNEL_DEFAULTS, "tile_m", "tile_n", "tile_k", "is_fixed_width"}
    for name in timings.config:
        if name not in known and len(np.unique(timings.columns[name])) > 1:
            raise InputError(
                f"CK's format has no feature for the column {name}. Use --ignore {name}, or hotlap's format."
            )


def _engine(timings: Timings) -> ck.Engine:
    if np.any(timings.columns.get("batch_count", 1) != 1) or np.any(timings.columns.get("op_type") == "batched_gemm"):
        return ck.BATCHED
    return ck.VECTORISED if any(np.any(timings.columns.get(key, 0)) for key in VECTOR_KEYS) else ck.UNIVERSAL


def _rows(timings: Timings) -> Columns:
    return {**ck.KERNEL_DEFAULTS, "split_k": 1, "batch_count": 1, "layout": "rcr", **timings.columns}


def _hardware(timings: Timings) -> dict[str, Any]:
    return {name: int(timings.columns[f"hw_{name}"][0]) for name in ck.HARDWARE if f"hw_{name}" in timings.columns}


def _features(timings: Timings) -> np.ndarray:
    features = _engine(timings).features(_rows(timings), ck.HARDWARE | _hardware(timings))
    return ck.matrix(features, list(features), len(timings))


def _trees(timings: Timings) -> int:
    return int(np.clip(3 * np.sqrt(len(timings)), 100, 1500))


def _fit_rate(timings: Timings, target: str) -> Any:
    """One sum of trees for ln(1 + rate), in two stages, so that most trees go to the order within a shape.

    The first stage sees only what is constant within a shape, and learns its best rate. The second learns each
    row's distance from that best.
    """
    features, shape, starts = _features(timings), timings.shape, timings.starts
    rate = timings.measured[target]
    best, worst = np.fmax.reduceat(rate, starts), np.fmin.reduceat(rate, starts)
    of_problem = (features == features[starts][shape]).all(axis=0)
    level = _boost(timings, features[starts] * of_problem, np.log1p(best), None, _LEVEL_TREES, min_child_samples=2)
    distance = np.log1p(np.where(np.isnan(rate), worst[shape] / 2, rate)) - np.log1p(best)[shape]
    # ln(1 + y) flattens differences below 1 TFLOPS; the weight gives those shapes their share back.
    weight = np.minimum((1 + best) / best, 10)[shape] * np.where(np.isnan(rate), 0.5, timings.efficiency**2 + 0.1)
    levels = level.predict(features, num_threads=usable_threads())
    return _boost(timings, features, levels + distance, weight, _trees(timings), after=level)


def _boost(
    timings: Timings, features: np.ndarray, label: np.ndarray, weight: Any, trees: int, after: Any = None, **params: Any
) -> Any:
    lightgbm = import_lightgbm()
    coded = [at for at, name in enumerate(_engine(timings).feature_names()) if name in ck.CODES]
    weight = None if weight is None else weight / np.median(weight)
    params = _PARAMS | params | {"num_threads": usable_threads()}
    data = lightgbm.Dataset(features, label, weight=weight, categorical_feature=coded, free_raw_data=False)
    return lightgbm.train(params, data, trees, init_model=after)
