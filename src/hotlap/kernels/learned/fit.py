"""Training hotlap's own model on a table of timings."""

import numpy as np

from hotlap.errors import InputError
from hotlap.kernels.ck.features import HARDWARE
from hotlap.kernels.learned.features import DEFAULT_COMPUTE_UNITS, Column, Encoder, stack
from hotlap.kernels.learned.model import LearnedModel
from hotlap.kernels.learned.network import Batch, Ensemble, fit_ensemble, fit_regression
from hotlap.kernels.model import FeatureEngine, checked_features
from hotlap.kernels.tables.timings import Timings

MEMBERS = 2  # a third gains nothing measurable, and every ranking pays for it
_SHAPES_PER_STEP, _ROWS_PER_SHAPE = 16, 48
_CLOSE = 0.03  # differences of this many log units, about 3%, are what a pick turns on
_LIST_LOSS_WEIGHT = 0.3
_ANCHOR_WEIGHT = 0.02
_FAILED_BELOW_WORST = 0.7  # a failure counts as half as fast as the slowest that ran
_LEAD_ROWS, _LEAD_MEMBERS = 5, 4


def fit_model(
    timings: Timings, engine: FeatureEngine | None = None, compute_units: int | None = None, members: int = MEMBERS
) -> LearnedModel:
    encoder = _encoder(timings, compute_units)
    names, features = _features(timings, encoder, engine)
    networks = {"standing": _fit_standing(timings, features, members)}
    standing = networks["standing"](features)[:, 0]
    targets = [t for t in timings.measured if t != "latency" or not timings.is_plain_gemm]
    shapes = stack(encoder.problem_features(timings.columns), len(timings))[timings.starts]
    levels = np.stack([_level(timings, standing, target) for target in targets], axis=1)
    networks["level"] = fit_regression(shapes, levels, members=1, steps=_steps(len(timings)))
    if timings.vendor_ms is not None:
        networks["lead"] = _fit_lead(timings, features, standing)
    layers = set(timings.layers())
    return LearnedModel(encoder, names, networks, targets, timings.never_ran(), layers, engine, timings.has_unit)


def held_out_scores(
    training: Timings, held_out: Timings, engine: FeatureEngine | None, compute_units: int | None
) -> tuple[np.ndarray, np.ndarray | None]:
    """Standing and lead for `held_out`, from one network: the ensemble would double the time, for little."""
    encoder = _encoder(training, compute_units)
    seen, unseen = _features(training, encoder, engine)[1], _features(held_out, encoder, engine)[1]
    standing = _fit_standing(training, seen, 1)
    if training.vendor_ms is None:
        return standing(unseen)[:, 0], None
    lead = _fit_lead(training, seen, standing(seen)[:, 0])
    return standing(unseen)[:, 0], np.exp(lead(unseen)[:, 0])


def _encoder(timings: Timings, compute_units: int | None) -> Encoder:
    problem = [Column.of(name, timings.columns[name]) for name in timings.problem]
    config = [Column.of(name, timings.columns[name]) for name in timings.config]
    units = compute_units or (HARDWARE["num_cus"] if timings.is_ck else DEFAULT_COMPUTE_UNITS)
    return Encoder(problem, config, units, timings.is_ck)


def _features(timings: Timings, encoder: Encoder, engine: FeatureEngine | None) -> tuple[list[str], np.ndarray]:
    if engine:
        matrix = checked_features(engine, engine.extract_batch(timings.frame()), len(timings))
        return list(engine.get_feature_names()), np.nan_to_num(matrix.astype(np.float32))
    rows = timings.columns
    features = encoder.problem_features(rows) | encoder.config_features(rows) | encoder.joint_features(rows)
    if not features:
        raise InputError("Every row has the same problem and configuration, so there is nothing to learn.")
    return list(features), np.ascontiguousarray(stack(features, len(timings)))


def _steps(rows: int) -> int:
    return int(np.clip(10 * np.sqrt(rows), 500, 12_000))


def _fit_standing(timings: Timings, features: np.ndarray, members: int) -> Ensemble:
    """Fit log efficiency up to a constant for each shape, with most care among the fastest configurations."""
    efficiency, shape, starts = timings.efficiency, timings.shape, timings.starts
    failed = efficiency == 0
    wanted = np.log(np.where(failed, 1, efficiency))
    wanted = np.where(failed, np.minimum.reduceat(wanted, starts)[shape] - _FAILED_BELOW_WORST, wanted)
    care = np.where(failed, 0.3, efficiency**2 + 0.05)

    def share(weight: np.ndarray) -> np.ndarray:
        return weight / np.add.reduceat(weight, starts)[shape]

    # Each shape's chances add up to 1, so shape s owns the stretch from s to s + 1.
    chance = 0.9 * share(np.where(failed, 0.15, efficiency**3 + 0.05)) + 0.1 * share(
        1 / (timings.places(efficiency) + 5)
    )
    ladder, last = np.cumsum(chance), starts + timings.counts - 1

    def draw(random: np.random.Generator) -> Batch:
        shapes = random.integers(len(starts), size=(_SHAPES_PER_STEP, 1))
        rungs = shapes + (np.arange(_ROWS_PER_SHAPE) + random.random(shapes.shape)) / _ROWS_PER_SHAPE
        rows = np.clip(np.searchsorted(ladder, rungs), starts[shapes], last[shapes])

        def gradient(outputs: np.ndarray) -> np.ndarray:
            score, target = outputs[..., 0], wanted[rows]
            weight = care[rows] / care[rows].sum(axis=1, keepdims=True)
            anchoring = weight * ~failed[rows]
            anchoring /= np.maximum(anchoring.sum(axis=1, keepdims=True), 1e-9)
            offset = (anchoring * (score - target)).sum(axis=1, keepdims=True)
            miss = np.clip((score - target - offset) / _CLOSE, -1, 1)
            pull = weight * np.where(failed[rows], np.maximum(miss, 0), miss)  # a failure cannot be ranked too low
            pull += anchoring * (_ANCHOR_WEIGHT * np.clip(offset / 0.3, -1, 1) - pull.sum(axis=1, keepdims=True))
            pull += _LIST_LOSS_WEIGHT * (_softmax(score) - _softmax(target))
            return pull[..., None] / _SHAPES_PER_STEP

        return rows, gradient

    return fit_ensemble(features, draw, hidden=(64, 64, 64), steps=_steps(len(timings)), members=members)


def _softmax(scores: np.ndarray) -> np.ndarray:
    # The floor keeps denormal numbers, which are slow, out of the gradients.
    odds = np.exp(np.maximum((scores - scores.max(axis=1, keepdims=True)) / _CLOSE, -30))
    return odds / odds.sum(axis=1, keepdims=True)


def _level(timings: Timings, standing: np.ndarray, target: str) -> np.ndarray:
    """For each shape, what must be added to the standings to give the logarithm of `target`."""
    values = timings.measured[target]
    weight = timings.efficiency**2
    rest = np.log(np.where(weight > 0, values, 1)) + (standing if target == "latency" else -standing)
    return np.add.reduceat(weight * rest, timings.starts) / np.add.reduceat(weight, timings.starts)


def _fit_lead(timings: Timings, features: np.ndarray, standing: np.ndarray) -> Ensemble:
    """How much faster than the vendor's library the likely picks are. The ratio is easier to learn than either time."""
    assert timings.vendor_ms is not None
    ran = timings.efficiency > 0
    rows = (timings.places(np.where(ran, standing, -np.inf)) < _LEAD_ROWS) & ran
    lead = np.log(timings.vendor_ms[rows] / timings.measured["latency"][rows])
    return fit_regression(features[rows], lead[:, None], members=_LEAD_MEMBERS, steps=_steps(len(timings)) // 2)
