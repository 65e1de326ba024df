"""Scoring a model's picks against a table of timings."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hotlap.errors import InputError
from hotlap.kernels.learned.model import CK_DEFAULTS, LearnedModel
from hotlap.kernels.model import Configs, FeatureEngine, Model
from hotlap.kernels.predictor import open_model, speeds
from hotlap.kernels.scoring import score
from hotlap.kernels.tables.read import Tables, Told, read_timings
from hotlap.kernels.tables.timings import Timings
from hotlap.kernels.training import FOLDS, Progress, cross_validate, describe
from hotlap.system.settings import StrPath


def evaluate(
    tables: Tables,
    model_dir: StrPath | None = None,
    *,
    problem: Sequence[str] = (),
    config: Sequence[str] = (),
    ignore: Sequence[str] = (),
    time: str | None = None,
    feature_engine: FeatureEngine | None = None,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """How close a model's picks come to the best timings in `tables`. Without a model, cross-validate a new one."""
    model = None if model_dir is None else open_model(Path(model_dir).expanduser(), feature_engine)
    if isinstance(model, LearnedModel):  # the roles that were given in training still hold
        implied = CK_DEFAULTS if model.encoder.is_ck else {}
        trained = [c.name for c in model.encoder.problem if not c.is_constant and c.name not in implied]
        problem = [*Told(problem).names("problem"), *trained]
        config = [*Told(config=config).names("config"), *(c.name for c in model.encoder.config if not c.is_constant)]
    timings = read_timings(tables, Told(problem, config, ignore, time))
    if model is None:
        validation = cross_validate(timings, FOLDS, engine=feature_engine, progress=progress)
        if validation is None:
            raise InputError("The tables hold one layer, so none can be held out. Give a model to score.")
        return {**describe(timings), "validation": validation, "trained_on_shapes": 0, "extrapolated_shapes": None}
    scores, leads, extrapolated = _replay(model, timings)
    seen = None if model.layers is None else sum(layer in model.layers for layer in timings.layers())
    validation = score(timings, scores, leads)
    return {
        **describe(timings),
        "validation": validation,
        "trained_on_shapes": seen,
        "extrapolated_shapes": extrapolated,
    }


def _replay(model: Model, timings: Timings) -> tuple[np.ndarray, np.ndarray | None, int]:
    """Ask the model about each shape, the way that `Predictor` does."""
    scores = np.empty(len(timings))
    leads = np.empty(len(timings)) if isinstance(model, LearnedModel) and "lead" in model.networks else None
    read: dict[bytes, Configs] = {}
    extrapolated = 0
    for start, count in zip(timings.starts, timings.counts, strict=True):
        rows = slice(start, start + count)
        key = timings.config_ids[rows].tobytes()
        if key not in read:
            read = {key: model.read_configs([timings.row(at, timings.config) for at in range(start, start + count)])}
        problem = model.read_problem(timings.row(start, timings.problem))
        scores[rows] = speeds(model, problem, read[key])
        extrapolated += bool(problem.doubts)
        if leads is not None and isinstance(model, LearnedModel):
            leads[rows] = model.best_and_lead(problem, read[key])[1]
    return scores, leads, extrapolated
