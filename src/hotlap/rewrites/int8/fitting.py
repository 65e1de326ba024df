"""Fitting int8 parameters to every layer, once for each model and set of samples."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hotlap.rewrites import graphs
from hotlap.rewrites.int8 import statistics
from hotlap.rewrites.int8.rounding import neighbours, round_weights
from hotlap.rewrites.int8.scales import Grid, Scorer, is_sparse, row_grid, static_grid
from hotlap.rewrites.job import Job
from hotlap.rewrites.layers import Layer, Unit
from hotlap.system.files import json_digest, replacing_file

_SPARSE_PRIOR, _THIN_PRIOR = 0.5, 0.1
"""Shares of the usual variance: for a sparse tensor, and for each channel to a row seen."""
_SHIFT_MUST_SAVE = 0.8
"""A shift for each channel costs one more pass over the tensor, so it must cut the noise to this share."""


@dataclass(frozen=True)
class Fit:
    step: np.ndarray
    origin: np.ndarray
    zero_point: int
    least_stretch: float
    codes: list[np.ndarray]
    """For each layer: int8 weights that multiply (input - origin) / step, laid out as `Layer.weights`."""
    scales: list[np.ndarray]
    biases: list[np.ndarray]


def fits_for(job: Job, units: list[Unit], narrow: bool, variants: dict[str, str]) -> dict[str, Fit]:
    """For each named unit, its "static", "level" (one step for all channels) or "rows" fit.

    A unit that the samples never reached with finite values has none.
    """

    def path(unit: Unit, variant: str) -> Path:
        return job.store / f"int8-{json_digest([unit.name, narrow, variant])[:12]}.npz"

    def stored() -> dict[str, Fit]:
        fits = {unit.name: _read(path(unit, variants[unit.name])) for unit in units if unit.name in variants}
        return {name: fit for name, fit in fits.items() if fit}

    fits = stored()
    if len(fits) == len(variants):
        return fits
    # Gathering is the slow part, so every variant is fitted while its results are at hand.
    missing = [unit for unit in units if unit.name not in fits]
    job.store.mkdir(parents=True, exist_ok=True)
    layers = [layer for unit in missing for layer in unit.layers]
    ranges, moments = statistics.gather(job.model, layers, job.calibration(statistics.MOST_SAMPLES))
    for unit in missing:
        seen = ranges.pop(str(unit.layers[0].source.name))
        keys = sorted({statistics.geometry(layer) for layer in unit.layers} & moments.keys())
        found = {key: (moments[key].blocks, *moments.pop(key).finish()) for key in keys}
        fitted: dict[int, Fit] = {}  # variants may share a grid
        for variant, grid in _grids(unit, seen, found, narrow).items() if seen.rows else ():
            if id(grid) not in fitted:
                parts = [
                    _fit_layer(layer, grid, found.get(statistics.geometry(layer)), narrow) for layer in unit.layers
                ]
                lists = (list(column) for column in zip(*parts, strict=True))
                fitted[id(grid)] = Fit(grid.step, grid.origin, grid.zero_point, grid.least_stretch, *lists)
            _write(path(unit, variant), fitted[id(grid)])
    return stored()


def static_variant(unit: Unit, residuals: bool) -> str:
    return "level" if residuals and unit.feeds_a_sum else "static"


def _by_channel(layer: Layer) -> np.ndarray:
    """The weights as [input channels, everything that one of them feeds]."""
    weights = layer.weights
    if layer.kind == "linear":
        return weights
    groups = graphs.attribute(layer.node, "group", 1)
    grouped = weights.reshape(groups, len(weights) // groups, weights.shape[1], -1)
    return grouped.transpose(0, 2, 1, 3).reshape(groups * weights.shape[1], -1)


def _grids(unit: Unit, ranges: statistics.Ranges, moments: dict[str, Any], narrow: bool) -> dict[str, Grid]:
    weights = np.concatenate([_by_channel(layer) for layer in unit.layers], axis=1)
    sparse = unit.kind == "linear" and is_sparse(ranges)
    if moments:
        _, _, covariances = next(iter(moments.values()))
        for block in covariances if unit.kind == "linear" else ():
            _allow_for_the_unseen(block, sparse * _SPARSE_PRIOR + _THIN_PRIOR * len(block) / ranges.rows)
        variance = np.concatenate([np.diag(block) for block in covariances]).reshape(len(weights), -1).mean(1)
    else:  # grouped convolutions only: a quarter of the range is a fair deviation
        variance = (np.mean(np.subtract(ranges.highs, ranges.lows), axis=0) / 4) ** 2
    scorer = Scorer(weights, np.maximum(variance, 0).astype(np.float64), 95 if narrow else 127)
    if sparse:
        # Its channels answer to single concepts, and one that the samples lack can be many times any range seen.
        return dict.fromkeys(("static", "rows"), row_grid(ranges, scorer, sparse))
    grids = {"static": static_grid(ranges, scorer, shift=False, per_channel=True)}
    if unit.kind == "linear":  # a convolution's zero padding would be shifted too
        shifted = static_grid(ranges, scorer, shift=True, per_channel=True)
        if shifted.noise < _SHIFT_MUST_SAVE * grids["static"].noise:
            grids["static"] = shifted
        grids["rows"] = row_grid(ranges, scorer, sparse)
    if unit.feeds_a_sum:
        grids["level"] = static_grid(ranges, scorer, shift=False, per_channel=False)
    return grids


def _allow_for_the_unseen(covariance: np.ndarray, share: float) -> None:
    """Give every channel some of the usual variance, or rounding errors pile up in those that samples left quiet."""
    variances = np.diag(covariance)
    usual = np.minimum(variances, np.quantile(variances, 0.99)).mean()
    covariance[np.diag_indices_from(covariance)] += share * usual


def _fit_layer(layer: Layer, grid: Grid, moments: Any, narrow: bool) -> tuple[np.ndarray, ...]:
    stored = layer.weights
    groups, taps = graphs.attribute(layer.node, "group", 1), math.prod(stored.shape[2:])
    matrix = stored if layer.kind == "linear" else stored.reshape(len(stored), -1).T
    steps = np.repeat(grid.step.reshape(groups, -1), taps, axis=1).T  # [rows, groups]
    if groups > 1:
        steps = np.repeat(steps, matrix.shape[1] // groups, axis=1)
    partners = neighbours(len(matrix), taps)
    blocks, mean, covariances = moments if moments and groups == 1 else ([], None, [])
    in_steps = [block / np.outer(steps[part], steps[part]) for part, block in zip(blocks, covariances, strict=True)]
    codes, scale = round_weights(matrix * steps, blocks, in_steps, partners if narrow else None)
    bias = np.zeros(matrix.shape[1]) if layer.bias is None else layer.bias.astype(np.float64)
    if mean is not None:  # bias correction: the mean output stays what it was
        mean_in_steps = (mean - np.repeat(grid.origin, taps)).astype(np.float64) / steps[:, 0]
        bias = bias + mean.astype(np.float64) @ matrix - (mean_in_steps @ codes) * scale
    return codes if layer.kind == "linear" else codes.T.reshape(stored.shape), scale, bias.astype(np.float32)


def _write(path: Path, fit: Fit) -> None:
    lists = {
        f"{part}{at}": array for part in ("codes", "scales", "biases") for at, array in enumerate(getattr(fit, part))
    }
    numbers = [fit.zero_point, fit.least_stretch, len(fit.codes)]
    with replacing_file(path) as scratch, scratch.open("wb") as file:
        np.savez(file, step=fit.step, origin=fit.origin, numbers=numbers, **lists)


def _read(path: Path) -> Fit | None:
    try:
        with np.load(path) as stored:
            zero_point, least, count = stored["numbers"]
            lists = ([stored[f"{part}{at}"] for at in range(int(count))] for part in ("codes", "scales", "biases"))
            return Fit(stored["step"], stored["origin"], int(zero_point), float(least), *lists)
    except Exception:  # a damaged file is fitted again
        return None
