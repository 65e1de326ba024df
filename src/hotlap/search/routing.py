"""The shapes that a recipe is built for, and the calls that it is timed with."""

from hotlap.backends.recipe import Recipe
from hotlap.backends.registry import backend_of
from hotlap.model.reshaped import stacked
from hotlap.model.signature import Feed
from hotlap.plans.route import Route
from hotlap.search.split import SampleSplit

_MOST_BUCKETS = 4  # each is a build of its own, with its own copy of the weights
_LEAST_BUCKET_SHARE = 0.1


def common_shapes(split: SampleSplit) -> list[dict[str, list[int]]]:
    """The shapes worth a build of their own; none unless they cover most calls."""
    total = sum(count for _, count in split.shape_counts)
    common = [pair for pair in split.shape_counts[:_MOST_BUCKETS] if pair[1] >= _LEAST_BUCKET_SHARE * total]
    if sum(count for _, count in common) < total / 2:
        return []
    return [{name: list(shape) for name, shape in shapes.items()} for shapes, _ in common]


def under_load(feeds: list[Feed], recipe: Recipe) -> list[Feed]:
    """The calls as a recipe's batch joins them."""
    if recipe.batch == 1:
        return feeds
    return [stacked(feeds, start, recipe.batch) for start in range(0, len(feeds), min(recipe.batch, len(feeds)))]


def route_for(recipe: Recipe, model: str, split: SampleSplit) -> Route:
    """The recipe's route, open to every call until the confirmation sets its limits."""
    buckets = common_shapes(split) if recipe.fixed_shapes else []
    if recipe.batch > 1:
        buckets = [{name: [s[0] * recipe.batch, *s[1:]] for name, s in bucket.items()} for bucket in buckets] + buckets
    checks = {"name": "checks"} in recipe.rewrites or backend_of(recipe).has_own_checks
    return Route(recipe, model, buckets, checks=checks)
