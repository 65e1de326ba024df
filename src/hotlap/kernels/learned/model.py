"""hotlap's own model and its folder.

The logarithm of a speed is the sum of two networks' outputs: the configuration's standing within its shape, and the
shape's level. Only the first affects a ranking, so none of its capacity goes to telling large shapes from small.
"""

import dataclasses
import hashlib
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hotlap.errors import InputError, brief
from hotlap.kernels.ck.names import is_kernel_name, parse_kernel_name
from hotlap.kernels.ck.runnable import can_run
from hotlap.kernels.learned.features import Column, Encoder, stack
from hotlap.kernels.learned.network import Ensemble
from hotlap.kernels.model import (
    Configs,
    FeatureEngine,
    Problem,
    damaged,
    engine_features,
    read_object,
    require_features,
)
from hotlap.kernels.values import (
    ELEMENT_BYTES,
    SIZES,
    Columns,
    by_column_name,
    dtype_name,
    gemm_elements,
    gemm_flops,
    known_dtype,
    number,
    numbers,
)
from hotlap.model.tables.cells import category, plain
from hotlap.system.files import write_json

MODEL_FILE = "model.json"
WEIGHTS_FILE = "weights.npz"
FORMAT, VERSION = "hotlap-kernel-model", 1
_TILE_PERIOD = 768  # a multiple of every usual tile size
CK_DEFAULTS = {"split_k": 1, "layout": "rcr", "batch_count": 1}


@dataclass
class LearnedModel:
    encoder: Encoder
    feature_names: list[str]
    networks: dict[str, Ensemble]  # "standing", "level", and "lead" if the table timed a vendor's library too
    level_targets: list[str]  # without "latency", that follows from 2·m·n·k and the TFLOPS
    never_ran: list[list[Any]]  # configurations that failed on every shape
    layers: set[tuple[Any, ...]] | None
    engine: FeatureEngine | None = None
    has_unit: bool = True  # without one, latencies are in the table's own

    def read_problem(self, problem: Mapping[str, Any]) -> Problem:
        given = {**CK_DEFAULTS, **by_column_name(problem)} if self.encoder.is_ck else by_column_name(problem)
        values: Columns = {}
        doubts: list[str] = []
        for column in self.encoder.problem:
            name = column.name
            if column.is_constant and name not in by_column_name(problem):
                values[name] = column.values[0]
            elif name not in given:
                raise InputError(f"The problem has no {name!r}. This model needs: {_needed(self.encoder.problem)}.")
            elif column.numeric:
                values[name] = number(given[name], name)
                doubts += _range_doubts(column, values[name], values[name])
            else:
                values[name] = dtype_name(given[name]) if name == "dtype" else _word(column, given[name])
                if values[name] not in column.values:
                    if name == "dtype":
                        known_dtype(given[name])
                    doubts.append(f"{name} is {values[name]}, and the model was trained on {', '.join(column.values)}")
        if "dtype" in given and "dtype" not in values:
            known_dtype(given["dtype"])
        completed = {name: plain(value) for name, value in values.items()}
        return Problem({**given, **completed}, values, doubts)

    def read_configs(self, configs: Sequence[Mapping[str, Any]]) -> Configs:
        rows: Sequence[Mapping[str, Any]] = configs
        if any(column.name not in config for config in configs for column in self.encoder.config):
            rows = [self._completed(config, at) for at, config in enumerate(configs)]
        values: Columns = {}
        doubts: list[str] = []
        for column in self.encoder.config:
            cells = [row[column.name] for row in rows]
            if column.numeric:
                values[column.name] = array = numbers(cells, column.name)
                doubts += _range_doubts(column, array.min(), array.max())
            else:
                words = [_word(column, cell) for cell in cells]
                values[column.name] = np.array(words)
                doubts += [f"{column.name} {w!r} was not in training" for w in sorted(set(words) - set(column.values))]
        return Configs(rows, values, doubts, stack(self.encoder.config_features(values), len(rows)))

    def targets(self, problem: Problem) -> list[str]:
        known = {"latency", *self.level_targets}
        if "latency" not in self.level_targets and dtype_name(problem.given.get("dtype")) in ELEMENT_BYTES:
            known.add("bandwidth")
        return [target for target in ("tflops", "latency", "bandwidth") if target in known]

    def predict(self, target: str, problem: Problem, configs: Configs) -> np.ndarray:
        if target in self.level_targets:
            shape, features = self._features(problem, configs)
            level = self.networks["level"](shape)[0, self.level_targets.index(target)]
            standing = self.networks["standing"](features)[:, 0]
            return np.exp(level - standing if target == "latency" else level + standing)
        latency = (
            self.predict("latency", problem, configs)
            if "latency" in self.level_targets
            else gemm_flops(problem.values) / self.predict("tflops", problem, configs) / 1e9
        )
        if target == "latency":
            return latency
        return gemm_elements(problem.values) * ELEMENT_BYTES[dtype_name(problem.given["dtype"])] / latency / 1e6

    def runnable(self, problem: Problem, configs: Configs) -> np.ndarray:
        failed = set(map(tuple, self.never_ran))
        rows = zip(*(configs.values[column.name].tolist() for column in self.encoder.config), strict=True)
        possible = np.array([row not in failed for row in rows])
        return possible & can_run({**configs.values, **problem.values}) if self.encoder.is_ck else possible

    def best_and_lead(self, problem: Problem, configs: Configs) -> tuple[int, float]:
        """The best configuration's position, and its predicted speed as a multiple of the vendor library's."""
        features = self._features(problem, configs)[1]
        best = int(
            np.where(self.runnable(problem, configs), self.networks["standing"](features)[:, 0], -np.inf).argmax()
        )
        return best, float(np.exp(self.networks["lead"](features[best : best + 1])[0, 0]))

    def _features(self, problem: Problem, configs: Configs) -> tuple[np.ndarray, np.ndarray]:
        """The shape's features, and each configuration's."""
        values, rows = self._within_reach(problem.values) if problem.doubts else problem.values, len(configs.given)
        shape = stack(self.encoder.problem_features(values), 1)
        if self.engine:
            positions = require_features(self.feature_names, self.engine.get_feature_names())
            return shape, np.nan_to_num(engine_features(self.engine, problem.given, configs.given)[:, positions])
        joint = stack(self.encoder.joint_features({**configs.values, **values}), rows)
        return shape, np.concatenate([shape.repeat(rows, axis=0), configs.features, joint], axis=1)

    def _within_reach(self, values: Columns) -> Columns:
        """A far larger GEMM runs at the rate of the largest known one, so score that, with the same ragged edge."""
        near = dict(values)
        for column in self.encoder.problem if self.encoder.is_gemm else ():
            if column.name in SIZES and values[column.name] > 2 * column.high + _TILE_PERIOD:
                near[column.name] -= (values[column.name] - column.high) // _TILE_PERIOD * _TILE_PERIOD
        return near

    def _completed(self, config: Mapping[str, Any], position: int) -> dict[str, Any]:
        row = by_column_name(config)
        if self.encoder.is_ck and is_kernel_name(row.get("kernel_name")):
            row = {**parse_kernel_name(row["kernel_name"]), **row}
        for column in self.encoder.config:
            if column.name in row:
                continue
            if not column.is_constant and "none" not in column.values:
                raise InputError(
                    f"Configuration {row.get('kernel_name', position)} has no {column.name!r}. "
                    f"This model needs: {_needed(self.encoder.config)}."
                )
            row[column.name] = column.values[0] if column.is_constant else None
        return row

    def save(self, folder: Path, report: dict[str, Any]) -> None:
        arrays: dict[str, Any] = {
            f"{name}.{at}": array for name, net in self.networks.items() for at, array in enumerate(net.arrays())
        }
        np.savez(folder / WEIGHTS_FILE, **arrays)
        document = {
            "format": FORMAT,
            "version": VERSION,
            "weights_sha256": hashlib.sha256((folder / WEIGHTS_FILE).read_bytes()).hexdigest(),
            "report": report,
            "problem": [dataclasses.asdict(column) for column in self.encoder.problem],
            "config": [dataclasses.asdict(column) for column in self.encoder.config],
            "compute_units": self.encoder.compute_units,
            "composable_kernel": self.encoder.is_ck,
            "own_feature_engine": self.engine is not None,
            "features": self.feature_names,
            "level_targets": self.level_targets,
            "has_unit": self.has_unit,
            "never_ran": self.never_ran,
            "layers": sorted(self.layers or ()),
        }
        write_json(folder / MODEL_FILE, document)

    @classmethod
    def load(cls, folder: Path, engine: FeatureEngine | None = None) -> "LearnedModel":
        path = folder / MODEL_FILE
        document = read_object(path)
        if document.get("format") != FORMAT:
            raise InputError(f"{path} does not describe a hotlap kernel model.")
        if document.get("version") != VERSION:
            raise InputError(
                f"{path} has format version {document.get('version')}, and this hotlap reads version {VERSION}. "
                "Upgrade hotlap, or train the model again."
            )
        try:
            problem, config = ([Column(**column) for column in document[key]] for key in ("problem", "config"))
            model = cls(
                Encoder(problem, config, float(document["compute_units"]), document["composable_kernel"]),
                document["features"],
                _read_networks(folder / WEIGHTS_FILE, document["weights_sha256"]),
                document["level_targets"],
                [list(row) for row in document["never_ran"]],
                set(map(tuple, document["layers"])),
                engine,
                document.get("has_unit", True),
            )
            if document["own_feature_engine"] and not engine:
                raise InputError(f"{folder} was trained with a feature_engine. Pass the same one to Predictor.")
            model._check(engine)
        except InputError:
            raise
        except KeyError as error:
            raise damaged(path, f"the entry {error} is missing") from error
        except (TypeError, ValueError, IndexError, AttributeError) as error:
            raise damaged(path, brief(error)) from error
        return model

    def _check(self, engine: FeatureEngine | None) -> None:
        """Whether the description still fits the weights."""
        encoder = self.encoder
        example = {c.name: c.low if c.numeric else c.values[0] for c in encoder.problem + encoder.config}
        shape = encoder.problem_features(example)
        if engine:
            require_features(self.feature_names, engine.get_feature_names())
        else:
            computed = [*shape, *encoder.config_features(example), *encoder.joint_features(example)]
            if computed != self.feature_names:
                raise ValueError("its columns do not give the features that it lists")
        standing, level = self.networks["standing"], self.networks["level"]
        widths = (standing.scaling.shape[1], level.scaling.shape[1], level.layers[-1].shape[-1])
        if widths != (len(self.feature_names), len(shape), len(self.level_targets)) or not encoder.compute_units >= 1:
            raise ValueError(f"it does not fit {WEIGHTS_FILE}")
        if not {"tflops", "latency"} & set(self.level_targets):
            raise ValueError("it names no target")


def _read_networks(path: Path, sha256: str) -> dict[str, Ensemble]:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if hashlib.sha256(content).hexdigest() != sha256:
        raise damaged(path, f"its checksum is not the one in {MODEL_FILE}")
    parts: dict[str, list[np.ndarray]] = {}
    with np.load(io.BytesIO(content)) as arrays:
        for key in arrays.files:
            parts.setdefault(key.partition(".")[0], []).append(arrays[key])
    return {name: Ensemble(scaling, layers) for name, (scaling, *layers) in parts.items()}


def _word(column: Column, value: Any) -> str:
    """As the model's own file spells it, which may be with odd spaces."""
    word = category(value)
    return word if word in column.values else next((own for own in column.values if category(own) == word), word)


def _needed(columns: list[Column]) -> str:
    return ", ".join(column.name for column in columns if not column.is_constant)


def _range_doubts(column: Column, least: float, greatest: float) -> list[str]:
    if column.is_size and least <= 0:
        raise InputError(f"{column.name} must be above 0, and is {least:g}.")
    if column.low <= least and greatest <= column.high:
        return []
    value = plain(least if least < column.low else greatest)
    return [f"{column.name} = {value} is outside the training range {plain(column.low)} to {plain(column.high)}"]
