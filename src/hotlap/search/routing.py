"""The limits within which a recipe is trusted, drawn from the samples."""

import numpy as np

from hotlap.backends.recipe import Recipe
from hotlap.model.reshaped import stacked
from hotlap.model.samples import has_batch_axis
from hotlap.model.signature import Feed, ValueSpec, is_float, shapes_of
from hotlap.plans.route import Route
from hotlap.search.evidence import Evidence
from hotlap.search.subject import Subject

_MOST_BUCKETS = 4  # each is a build of its own, with its own copy of the weights
_LEAST_BUCKET_SHARE = 0.1
_HEADROOM, _COLUMN_HEADROOM, _WIDE_HEADROOM = 0.15, 0.75, 1.0  # as shares of the range seen
_POSITION_OFFSET = 2  # RoBERTa counts positions from 2
_QUIETEST = 0.25
ANY_FINITE = float(np.finfo(np.float32).max)


def common_shapes(evidence: Evidence) -> list[dict[str, list[int]]]:
    """The shapes worth a build of their own; none unless they cover most calls."""
    total = sum(count for _, count in evidence.shape_counts)
    common = [pair for pair in evidence.shape_counts[:_MOST_BUCKETS] if pair[1] >= _LEAST_BUCKET_SHARE * total]
    if sum(count for _, count in common) < total / 2:
        return []
    return [{name: list(shape) for name, shape in shapes.items()} for shapes, _ in common]


def under_load(feeds: list[Feed], recipe: Recipe) -> list[Feed]:
    """The calls as a recipe's batch joins them."""
    if recipe.batch == 1:
        return feeds
    return [stacked(feeds, start, recipe.batch) for start in range(0, len(feeds), min(recipe.batch, len(feeds)))]


def route_for(recipe: Recipe, model: str, subject: Subject, evidence: Evidence, positions: int | None) -> Route:
    """The recipe's route, open to any size of any axis until the confirmation narrows it.

    `positions` is the smallest constant table that the graph looks up with an index of its own making.
    """
    buckets = common_shapes(evidence) if recipe.fixed_shapes else []
    if recipe.batch > 1:
        buckets = [{name: [s[0] * recipe.batch, *s[1:]] for name, s in bucket.items()} for bucket in buckets] + buckets
    route = Route(recipe, model, buckets)
    # Other runtimes answer a bad index with zeros, and do 64-bit arithmetic in 32 bits or in floats.
    lenient = recipe.backend not in (subject.baseline.backend, "onnxruntime")
    for spec in subject.signature.inputs:
        feeds = evidence.searchable.feeds
        arrays = [feed[spec.name] for feed in feeds if spec.name in shapes_of(feed) and feed[spec.name].size]
        if not arrays:
            continue
        table_rows = subject.table_sizes.get(spec.name)
        if is_float(spec.dtype) and (recipe.calibrated or (recipe.lossy and recipe.rewrites)):
            _bound_floats(route, spec, arrays)
        elif is_float(spec.dtype) and recipe.backend == "openvino" and all(np.isfinite(a).all() for a in arrays):
            route.bounds[spec.name] = [-ANY_FINITE, ANY_FINITE, 0]  # its ReLU turns NaN into 0
        elif spec.dtype.kind in "iu" and recipe.calibrated and not table_rows:  # counts, sound or pixels
            _bound_quantities(route, spec, arrays)
        elif spec.dtype.kind in "iu" and spec.dtype.itemsize > 2 and lenient:
            route.bounds[spec.name] = _integer_bounds(arrays, table_rows)
        if lenient and positions and spec.shape:
            route.longest[spec.name] = [_longest(spec, axis, arrays, positions) for axis in range(len(spec.shape))]
    return route


def _bound_floats(route: Route, spec: ValueSpec, arrays: list[np.ndarray]) -> None:
    """Calibrated steps clip just outside the samples' range. Steps set at run time only suffer from a wild value."""
    finite = [array[np.isfinite(array)] for array in arrays]
    ranges = np.array([(array.min(), array.max()) for array in finite if array.size] or [(0, 0)], float)
    low, high, calibrated = float(ranges.min()), float(ranges.max()), route.recipe.calibrated
    room = (_HEADROOM if calibrated else _WIDE_HEADROOM) * (high - low)
    route.bounds[spec.name] = [low - room, high + room, calibrated * _QUIETEST * float(np.abs(ranges).max(1).min())]
    if any(np.isnan(array).any() for array in arrays):
        route.with_nan.append(spec.name)
    if calibrated and spec.shape and len(spec.shape) in (2, 3) and isinstance(spec.shape[-1], int):
        rows = np.concatenate([array.reshape(-1, array.shape[-1]) for array in arrays]).astype(float)
        rows = np.where(np.isfinite(rows), rows, np.nan)
        lows, highs = (np.nan_to_num(extreme.reduce(rows, 0)) for extreme in (np.fmin, np.fmax))
        # One column shows far less of its range than all of them together, so it gets more room.
        rooms = _COLUMN_HEADROOM * np.maximum(highs - lows, np.median(highs - lows))
        if (highs - lows + 2 * rooms).min() < (high - low) / 2:
            route.columns[spec.name] = [(lows - rooms).tolist(), (highs + rooms).tolist()]


def _bound_quantities(route: Route, spec: ValueSpec, arrays: list[np.ndarray]) -> None:
    """Integers that become floats are clipped as floats are. Samples that fill their type leave nothing to check."""
    low, high = min(0, *(int(array.min()) for array in arrays)), max(1, *(int(array.max()) for array in arrays))
    room = _HEADROOM * (high - low)
    if low - room > np.iinfo(spec.dtype).min or high + room < np.iinfo(spec.dtype).max:
        route.bounds[spec.name] = [low - room, high + room, 0]


def _integer_bounds(arrays: list[np.ndarray], table_rows: int | None) -> list[float]:
    low, high = min(int(array.min()) for array in arrays), max(int(array.max()) for array in arrays)
    limit = 2 ** max(-low, high, 1).bit_length()
    return [min(0, low), table_rows - 1, 0] if table_rows else [-limit, limit, 0]


def _longest(spec: ValueSpec, axis: int, arrays: list[np.ndarray], positions: int) -> int | None:
    assert spec.shape
    seen = max(array.shape[axis] for array in arrays)
    if isinstance(spec.shape[axis], int) or (axis == 0 and len(spec.shape) > 1 and has_batch_axis(spec)):
        return None
    return max(seen, positions - _POSITION_OFFSET) if seen <= positions else None
