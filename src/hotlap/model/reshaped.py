"""Samples at other sizes, made from the real ones, for checking a model beyond the shapes that it was tuned for."""

from collections import defaultdict

import numpy as np

from hotlap.model.samples import batch_axis, has_batch_axis
from hotlap.model.signature import Feed, Signature, shapes_of

_Place = tuple[str, int]  # an input's name and one of its axes


def can_stack(signature: Signature) -> bool:
    return all(spec.shape and has_batch_axis(spec) and not isinstance(spec.shape[0], int) for spec in signature.inputs)


def stacked(feeds: list[Feed], start: int, count: int) -> Feed:
    """One call made of `count` calls of the shape of `feeds[start]`, joined along axis 0."""
    alike = [feed for feed in feeds[start:] + feeds[:start] if shapes_of(feed) == shapes_of(feeds[start])]
    return {name: np.concatenate([alike[at % len(alike)][name] for at in range(count)]) for name in feeds[start]}


def is_batch(signature: Signature, places: list[_Place]) -> bool:
    specs = {spec.name: spec for spec in signature.inputs}
    for name, axis in places:
        if len(specs[name].shape or "..") > 1:  # a vector's one axis could be anything
            return axis == batch_axis(specs[name]) and bool(axis or has_batch_axis(specs[name]))
    return False


def at_size(signature: Signature, feeds: list[Feed], axis: str, size: int, count: int) -> list[list[Feed]]:
    """Ways to give a dynamic axis this size, each as up to `count` calls.

    The signature does not say which sizes a model accepts, so the caller keeps a way that the source can run.
    """
    feeds = [feed for feed in feeds if _ranks(feed) == _ranks(feeds[0])]
    groups = linked_axes(signature, feeds[0])
    places, starts = groups[axis], range(min(count, len(feeds)))
    name, position = places[0]
    if can_stack(signature) and {at for _, at in places} == {0} and len(places) == len(feeds[0]):
        joined = [stacked(feeds, start, -(-size // max(1, len(feeds[start][name])))) for start in starts]
        return [[{each: array[:size] for each, array in feed.items()} for feed in joined]]
    # An axis such as "past + current" moves with its terms.
    sums = [place for other, more in groups.items() if other != axis and _is_sum(other) for place in more]
    return [
        [_resized(feeds[start], moved, size - feeds[start][name].shape[position]) for start in starts]
        for moved in ([places, places + sums] if sums else [places])
    ]


def _ranks(feed: Feed) -> dict[str, int]:
    return {name: len(shape) for name, shape in shapes_of(feed).items()}


def _is_sum(label: str) -> bool:
    return "+" in label or "total" in label.lower()


def linked_axes(signature: Signature, feed: Feed) -> dict[str, list[_Place]]:
    """Axes that must change together: those of one name, and unnamed ones of one position and size."""
    groups: dict[str, list[_Place]] = defaultdict(list)
    for spec in signature.inputs:
        shape = shapes_of(feed).get(spec.name, ())
        for position, (axis, size) in enumerate(zip(spec.shape or [None] * len(shape), shape, strict=False)):
            if not isinstance(axis, int):
                groups[axis or f"axis {position} of size {size}"].append((spec.name, position))
    return groups


def _resized(feed: Feed, places: list[_Place], change: int) -> Feed:
    resized = dict(feed)
    for name, axis in places:
        array = resized[name]
        if size := array.shape[axis]:
            resized[name] = np.take(array, np.arange(max(1, size + change)) % size, axis)
        else:
            resized[name] = np.zeros((*array.shape[:axis], max(1, change), *array.shape[axis + 1 :]), array.dtype)
    return resized
