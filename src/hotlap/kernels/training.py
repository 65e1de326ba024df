"""Training a kernel model from tables, and validating it on layers that it has not seen."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hotlap.errors import InputError
from hotlap.kernels.ck import export
from hotlap.kernels.ck.model import SPEC_FILE, TARGETS
from hotlap.kernels.learned import fit
from hotlap.kernels.learned.model import MODEL_FILE, WEIGHTS_FILE
from hotlap.kernels.model import CANDIDATES_FILE, FeatureEngine
from hotlap.kernels.scoring import score
from hotlap.kernels.tables.candidates import distinct_configs
from hotlap.kernels.tables.read import Tables, Told, read_timings, table_paths
from hotlap.kernels.tables.timings import Timings
from hotlap.system.files import replacing_folder, write_json
from hotlap.system.permissions import readers_of
from hotlap.system.settings import StrPath

Progress = Callable[[str], None]

FOLDS = 5
_OWN_FILES = {MODEL_FILE, WEIGHTS_FILE, SPEC_FILE, export.MANIFEST_FILE, CANDIDATES_FILE}
_OWN_FILES |= {f"model_{target}.lgbm{ending}" for target in TARGETS for ending in ("", ".gz")}


def train(
    tables: Tables,
    model_dir: StrPath,
    *,
    format: str = "hotlap",
    problem: Sequence[str] = (),
    config: Sequence[str] = (),
    ignore: Sequence[str] = (),
    time: str | None = None,
    folds: int = FOLDS,
    compute_units: int | None = None,
    feature_engine: FeatureEngine | None = None,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Train on timing tables, write a folder for `Predictor`, and return the report.

    `problem`, `config`, `ignore` and `time` name columns whose role their names do not tell.
    `folds=0` skips validation.
    """
    folder = Path(model_dir).expanduser().resolve()
    if format not in ("hotlap", "ck"):
        raise InputError(f"Unknown format {format!r}. Use hotlap or ck.")
    if format == "ck" and (feature_engine or compute_units):
        raise InputError("CK's format has fixed features, and takes its compute units from a hw_num_cus column.")
    if compute_units is not None and compute_units < 1:
        raise InputError("The number of compute units must be at least 1.")
    _check_replaceable(folder)
    paths = table_paths(tables)
    timings = read_timings(paths, Told(problem, config, ignore, time))
    if format == "ck":
        export.check_is_ck(timings)
    if timings.counts.max() < 2:
        raise InputError("No shape was timed with two configurations, so there is no order to learn.")
    # First, so that an unwritable place is found before the work.
    with replacing_folder(folder, readers_of(*paths)) as scratch:
        validation = cross_validate(timings, folds, format, feature_engine, compute_units, progress)
        report = {**describe(timings), "validation": validation}
        if progress:
            progress("Training on every layer")
        if format == "ck":
            export.write_ck_model(timings, scratch)
        else:
            fit.fit_model(timings, feature_engine, compute_units).save(scratch, report)
        candidates = distinct_configs({name: timings.columns[name] for name in timings.config}, timings.names)
        write_json(scratch / CANDIDATES_FILE, {"version": 1, "candidates": candidates})
        _check_replaceable(folder)
    return {"model_dir": str(folder), "format": format, **report}


def describe(timings: Timings) -> dict[str, Any]:
    return {
        "rows": len(timings),
        "failed_rows": int((timings.efficiency == 0).sum()),
        "shapes": len(timings.starts),
        "configurations": int(timings.config_ids.max()) + 1,
        "problem_columns": timings.problem,
        "config_columns": timings.config,
    }


def cross_validate(
    timings: Timings,
    folds: int,
    format: str = "hotlap",
    engine: FeatureEngine | None = None,
    compute_units: int | None = None,
    progress: Progress | None = None,
) -> dict[str, Any] | None:
    """Score every layer by a model that never saw it. None with no folds, or with one layer only."""
    if folds < 0 or folds == 1:
        raise InputError("Validation needs at least 2 folds; 0 skips it.")
    layers = timings.layers()
    distinct = sorted(set(layers))
    folds = min(folds, len(distinct))
    if folds < 2:
        return None
    fold_of = dict(zip(distinct, np.random.default_rng(0).permutation(len(distinct)) % folds, strict=True))
    shape_fold = np.array([fold_of[layer] for layer in layers])
    scores, leads = np.zeros(len(timings)), None
    for fold in range(folds):
        if progress:
            progress(f"Validating on held-out layers: fold {fold + 1} of {folds}")
        held = shape_fold == fold
        training, held_out, rows = timings.of_shapes(~held), timings.of_shapes(held), held[timings.shape]
        if format == "ck":
            scores[rows] = export.held_out_scores(training, held_out)
            continue
        scores[rows], lead = fit.held_out_scores(training, held_out, engine, compute_units)
        if lead is not None:
            leads = np.zeros(len(timings)) if leads is None else leads
            leads[rows] = lead
    return {"folds": folds, **score(timings, scores, leads)}


def _check_replaceable(folder: Path) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise InputError(f"{folder} is a file. Give a folder for the model.")
    names = {path.name for path in folder.iterdir()}
    others = names - _OWN_FILES if names & {WEIGHTS_FILE, SPEC_FILE} else names
    if others:
        raise InputError(f"{folder} holds {min(others)}, which training would replace. Choose a new or empty folder.")
