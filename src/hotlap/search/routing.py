"""The limits within which a recipe is trusted, drawn from the samples."""

import numpy as np

from hotlap.backends.recipe import Recipe
from hotlap.model.reshaped import stacked
from hotlap.model.signature import Feed, is_float, shapes_of
from hotlap.plans.route import Route
from hotlap.search.evidence import Evidence
from hotlap.search.subject import Subject

_MOST_BUCKETS = 4  # each is a build of its own, with its own copy of the weights
_LEAST_BUCKET_SHARE = 0.1
_HEADROOM = 0.15
_QUIETEST = 0.25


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


def route_for(recipe: Recipe, model: str, subject: Subject, evidence: Evidence) -> Route:
    """The recipe's route, open to any size of any axis until the confirmation narrows it."""
    buckets = common_shapes(evidence) if recipe.fixed_shapes else []
    if recipe.batch > 1:
        buckets = [{name: [s[0] * recipe.batch, *s[1:]] for name, s in bucket.items()} for bucket in buckets] + buckets
    return Route(recipe, model, buckets, bounds=_bounds(recipe, subject, evidence.searchable.feeds))


def _bounds(recipe: Recipe, subject: Subject, feeds: list[Feed]) -> dict[str, list[float]]:
    bounds = {}
    for spec in subject.signature.inputs:
        arrays = [feed[spec.name] for feed in feeds if spec.name in shapes_of(feed) and feed[spec.name].size]
        if not arrays or spec.dtype.kind not in "fiu":
            continue
        finite = [array[np.isfinite(array)] for array in arrays]
        ranges = np.array([(array.min(), array.max()) for array in finite if array.size] or [(0, 0)], float)
        low, high = float(ranges.min()), float(ranges.max())
        if is_float(spec.dtype):
            if recipe.calibrated:
                room = _HEADROOM * (high - low)
                bounds[spec.name] = [low - room, high + room, _QUIETEST * float(np.abs(ranges).max(1).min())]
        elif recipe.backend not in (subject.baseline.backend, "onnxruntime") and spec.dtype.itemsize > 2:
            # Other runtimes answer a bad index with zeros, and do 64-bit arithmetic in 32 bits or in floats.
            if rows := subject.table_sizes.get(spec.name):
                bounds[spec.name] = [min(0, low), rows - 1, 0]
            else:
                limit = 2 ** int(max(-low, high, 1)).bit_length()
                bounds[spec.name] = [-limit, limit, 0]
    return bounds
