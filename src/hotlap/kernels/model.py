"""What the predictor needs from a model, whichever folder format it came from."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from hotlap.errors import InputError, brief, import_extra
from hotlap.kernels.values import Columns

CANDIDATES_FILE = "candidates.json"


class FeatureEngine(Protocol):
    def get_feature_names(self) -> Sequence[str]: ...
    def extract(self, problem: dict[str, Any], config: dict[str, Any]) -> Any: ...
    def extract_batch(self, frame: Any) -> Any: ...


@dataclass(frozen=True)
class Problem:
    given: dict[str, Any]
    values: Columns  # checked and completed
    doubts: list[str]  # the ways in which it is unlike the training data


@dataclass(frozen=True)
class Configs:
    given: Sequence[Mapping[str, Any]]
    values: Columns
    doubts: list[str]
    features: Any = field(default=None)  # those that do not depend on the problem


class Model(Protocol):
    layers: set[tuple[Any, ...]] | None  # the (n, k) pairs that it was trained on, if the folder says
    has_unit: bool  # its latencies are milliseconds

    def read_problem(self, problem: Mapping[str, Any]) -> Problem: ...
    def read_configs(self, configs: Sequence[Mapping[str, Any]]) -> Configs: ...
    def targets(self, problem: Problem) -> list[str]: ...
    def predict(self, target: str, problem: Problem, configs: Configs) -> np.ndarray: ...
    def runnable(self, problem: Problem, configs: Configs) -> np.ndarray: ...


def damaged(path: Path, cause: str) -> InputError:
    return InputError(f"{path} is damaged: {cause}. Copy it again, or train a new model.")


def read_object(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"it is not JSON ({brief(error)})") from error
    if not isinstance(document, dict):
        raise damaged(path, "it holds no JSON object")
    return document


def require_features(wanted: Sequence[str], offered: Sequence[str]) -> list[int]:
    """Where each of a model's features lies among an engine's."""
    positions = {name: at for at, name in enumerate(offered)}
    if missing := [name for name in wanted if name not in positions]:
        listed = ", ".join(missing[:6]) + (f" and {len(missing) - 6} more" if len(missing) > 6 else "")
        raise InputError(
            f"The model needs features that the feature engine does not compute: {listed}. "
            "Pass the feature_engine that it was trained with."
        )
    return [positions[name] for name in wanted]


def engine_features(engine: FeatureEngine, problem: dict[str, Any], configs: Sequence[Mapping[str, Any]]) -> np.ndarray:
    """One row a configuration from a user's engine. It never sees a configuration's own copy of a problem key."""
    taken = {str(key).lower() for key in problem}
    rows = [{key: value for key, value in config.items() if str(key).lower() not in taken} for config in configs]
    if len(rows) == 1:
        return checked_features(engine, [engine.extract(dict(problem), rows[0])], 1)
    frame = import_extra("pandas", "kernels").DataFrame([{**row, **problem} for row in rows])
    return checked_features(engine, engine.extract_batch(frame), len(rows))


def checked_features(engine: FeatureEngine, features: Any, rows: int) -> np.ndarray:
    matrix = np.asarray(features, dtype=np.float64)
    expected = (rows, len(engine.get_feature_names()))
    if matrix.shape != expected:
        raise InputError(
            f"The feature engine returned an array of shape {matrix.shape}; its names call for {expected}."
        )
    return matrix
